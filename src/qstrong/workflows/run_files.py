"""The result of `qstrong run` as files: CSV tables, the certified-accuracy plot and the HTML pages."""

from typing import Any

import pandas as pd

from qstrong.data import Dataset, format_csv
from qstrong.data.parsing.text import format_cell
from qstrong.estimators import QStrongClassifier
from qstrong.reporting import RunReport, encode_png, format_radius, plot_accuracy_curves, render_run_page
from qstrong.workflows import run_summary
from qstrong.workflows.issue_list import IssueList, ScoredSplit, get_input_cells
from qstrong.workflows.outputs.formats import RUN_TITLE_PREFIX
from qstrong.workflows.review_page import build_review_page
from qstrong.workflows.run_result import RunResult
from qstrong.workflows.run_settings import select_applied_settings
from qstrong.workflows.sample_analysis import SampleAnalysis

_MAX_DISPLAYED_ISSUE_COUNT = 12
_MAX_DISPLAYED_CELL_COUNT = 4
_MAX_DISPLAYED_CELL_LENGTH = 80


def build_run_files(
    result: RunResult, data_name: str, settings: dict[str, Any], verified_labels: dict[Any, Any]
) -> dict[str, str | bytes]:
    """Return the content of each result file by name. `settings` are those of settings.json."""
    issue_list = IssueList.from_splits(
        ScoredSplit(result.train_set, result.classifier.label_issues_, "train"),
        ScoredSplit(result.test_set, result.test_issues, "test", is_predefined_test=result.train_set.test is not None),
    )
    issue_summary = " ".join(run_summary.describe_label_issues(result))
    return {
        "certificates.csv": format_csv(result.certificate_table),
        "label-issues.csv": format_csv(issue_list.table),
        "curve.png": encode_png(plot_accuracy_curves(result.curves)),
        "report.html": render_run_page(_build_report(result, issue_list, data_name, settings)),
        "review.html": build_review_page(issue_list, data_name, issue_summary, verified_labels),
    }


def _build_report(result: RunResult, issue_list: IssueList, data_name: str, settings: dict[str, Any]) -> RunReport:
    classifier, metrics, analysis = result.classifier, result.metrics, result.sample_analysis
    return RunReport(
        title=RUN_TITLE_PREFIX + data_name,
        headline_metrics=metrics.format_headline_metrics(),
        prediction_notes=[
            metrics.describe_baseline(run_summary.describe_test_rows(result)),
            *metrics.format_warnings(),
        ],
        confusion_matrix=metrics.format_confusion_matrix(),
        frequent_errors=metrics.format_frequent_errors(),
        certification_notes=run_summary.describe_certification(result),
        data_notes=run_summary.describe_data(result),
        curves=result.curves,
        radii=result.radii,
        alpha=result.config.alpha,
        threat_model=classifier.coverage_,
        class_table=run_summary.build_class_table(result),
        file_radius_table=run_summary.build_file_radius_table(result),
        fixed_sample_certificates=analysis.table,
        is_recertified=analysis.is_recertified,
        has_gap_gate=len(result.certificates.schedule.levels) > 1 and classifier.gate == "spectral",
        smallest_radius_rows=_add_images(_build_smallest_radius_table(analysis), classifier, analysis.dataset),
        label_issues=_build_top_issue_table(issue_list),
        label_issue_summary=run_summary.describe_label_issues(result),
        history=classifier.history_,
        settings=select_applied_settings(settings, classifier),
        evaluation=result.evaluation,
    )


def _build_top_issue_table(issue_list: IssueList) -> pd.DataFrame:
    """Return the flagged rows with the highest scores, with their images or their first cells."""
    rows = issue_list.table[issue_list.table["is_issue"]].head(_MAX_DISPLAYED_ISSUE_COUNT)
    table = rows[["row", "split", "score", "given", "suggested"]].assign(score=rows["score"].map("{:.3f}".format))
    if issue_list.has_images:
        return table.assign(image=list(issue_list.iter_images(rows)))
    cells = get_input_cells(rows).iloc[:, :_MAX_DISPLAYED_CELL_COUNT]
    return pd.concat([table, cells.map(lambda cell: format_cell(cell)[:_MAX_DISPLAYED_CELL_LENGTH])], axis=1)


def _build_smallest_radius_table(analysis: SampleAnalysis) -> pd.DataFrame:
    """Return the least robust correct predictions, with their radii and per-feature bounds rounded down as text."""
    table = analysis.smallest_radius_rows
    radii = table.filter(["radius", "file_radius"]).join(run_summary.build_feature_bound_table(analysis))
    return table[["row", "prediction"]].join(radii.map(format_radius))


def _add_images(table: pd.DataFrame, classifier: QStrongClassifier, dataset: Dataset) -> pd.DataFrame:
    """Add an `image` column to `table`, which is indexed by position in `dataset`, if the inputs are images."""
    if len(classifier.preprocessor_.shape) != 3 or table.empty:
        return table
    return table.assign(image=list(classifier.preprocessor_.transform(dataset.take(table.index.to_numpy()).x)))
