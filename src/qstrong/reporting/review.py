"""The self-contained page on which a person confirms or corrects labels."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data import escape_formula
from qstrong.data.parsing.text import format_cell
from qstrong.reporting.rendering import encode_thumbnail, render_template

# The number of characters shown of a row's cells together, and the least shown of any cell.
_MAX_ROW_LENGTH = 4_000
_MIN_CELL_LENGTH = 80


@dataclass(frozen=True, eq=False)
class LabelReview:
    """The content of a review page.

    Attributes:
        issues: the rows to review, in order: `row`, `is_issue`, `score`, `given`, `suggested`, `is_checked` and,
            optionally, `split`.
        cells: the contents of those rows. It has no columns for images.
        images: the (C, H, W) image of each of those rows, or None.
        classes: the labels that a row can be given.
        unverified_count: the number of rows that `issues` are the first of.
        verified_labels: the decisions of earlier rounds by row ID, which the download includes.
    """

    title: str
    summary: str
    issues: pd.DataFrame
    cells: pd.DataFrame
    images: Iterable[np.ndarray] | None
    classes: Sequence[Any]
    unverified_count: int
    verified_labels: Mapping[Any, Any]


def render_review_page(review: LabelReview) -> str:
    """Return the page. Its script is the only one that its content security policy allows."""
    script = files("qstrong.reporting").joinpath("templates/review.js").read_text(encoding="utf-8")
    content = _serialize_review(review)
    return render_template(
        "review.html",
        title=review.title,
        review=review,
        content=content,
        # Decisions are stored in the browser under this key, so no page reads those of another.
        storage_key="qstrong-review-" + hashlib.sha256(json.dumps([review.title, content]).encode()).hexdigest(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else format_cell(value)


def _format_csv_field(value: Any) -> str:
    return escape_formula(_format_value(value))


def _format_cells(cells: Iterable[Any]) -> list[str]:
    """Return a row's `cells` as text. The long ones share `_MAX_ROW_LENGTH` equally."""
    texts = list(map(_format_value, cells))
    max_length = max(_MIN_CELL_LENGTH, _MAX_ROW_LENGTH // max(1, sum(len(text) > _MIN_CELL_LENGTH for text in texts)))
    return [text if len(text) <= max_length else text[:max_length] + "…" for text in texts]


def _serialize_review(review: LabelReview) -> dict[str, Any]:
    """Return the data of review.js. Labels are indices into `classes`, and each `field` is a value for the CSV."""
    class_indices = {label: index for index, label in enumerate(review.classes)}
    images = [None] * len(review.issues) if review.images is None else map(encode_thumbnail, review.images)
    rows = [
        {
            "id": _format_value(issue["row"]),
            "field": _format_csv_field(issue["row"]),
            "split": issue.get("split"),
            "score": round(issue["score"], 3) if issue["is_checked"] else None,
            "isIssue": issue["is_issue"],
            "given": class_indices[issue["given"]],
            "suggested": class_indices[issue["suggested"]],
            "cells": _format_cells(cells),
            "image": image,
        }
        for issue, cells, image in zip(
            review.issues.to_dict("records"), review.cells.to_numpy(object), images, strict=True
        )
    ]
    return {
        "columns": review.cells.columns.tolist(),
        "classes": [{"name": _format_value(label), "field": _format_csv_field(label)} for label in review.classes],
        "rows": rows,
        "earlierRecords": [list(map(_format_csv_field, record)) for record in review.verified_labels.items()],
    }
