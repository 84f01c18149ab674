"""The review page of a list of label issues."""

from collections.abc import Mapping
from typing import Any

from qstrong.reporting import LabelReview, render_review_page
from qstrong.workflows.issue_list import IssueList, get_input_cells
from qstrong.workflows.outputs.formats import REVIEW_TITLE_PREFIX

MAX_REVIEW_ROW_COUNT = 1_000


def build_review_page(issue_list: IssueList, data_name: str, summary: str, verified_labels: Mapping[Any, Any]) -> str:
    """Return the page for the unverified rows with the highest scores. Its download includes `verified_labels`."""
    unverified_rows = issue_list.get_unverified_rows()
    rows = unverified_rows.head(MAX_REVIEW_ROW_COUNT)
    # A classifier's suggestion for a test row may be a class that no row has any more.
    classes = {*issue_list.table["given"].unique().tolist(), *rows["suggested"].tolist()}
    review = LabelReview(
        title=REVIEW_TITLE_PREFIX + data_name,
        summary=summary,
        issues=rows,
        cells=get_input_cells(rows),
        images=issue_list.iter_images(rows) if issue_list.has_images else None,
        classes=sorted(classes, key=lambda label: (isinstance(label, str), label)),
        unverified_count=len(unverified_rows),
        verified_labels=verified_labels,
    )
    return render_review_page(review)
