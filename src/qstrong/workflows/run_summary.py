"""The result of `qstrong run` as text: the sentences and tables of the terminal summary and the HTML report."""

import numpy as np
import pandas as pd

from qstrong.config import FEATURE_BOUND_SUFFIX
from qstrong.exceptions import QStrongError
from qstrong.label_noise import summarize_label_issues
from qstrong.reporting import AccuracyCurve, build_accuracy_table, format_radius, round_radius_down
from qstrong.utils.messages import format_items
from qstrong.workflows.dimension import format_dimension_estimate
from qstrong.workflows.run_result import RunResult
from qstrong.workflows.sample_analysis import SampleAnalysis

_FILE_RADIUS_QUANTILES = (0, 0.25, 0.5, 0.75, 1)
_MAX_DISPLAYED_FEATURE_COUNT = 5


def format_run_summary(result: RunResult) -> str:
    """Return the text that `qstrong run` prints."""
    accuracy_table = build_accuracy_table(result.curves, result.radii)
    sections = [("Certified accuracy (abstentions count as incorrect):", accuracy_table)]
    if (file_radius_table := build_file_radius_table(result)) is not None:
        sections.append(("The images were converted. On the files' own pixels in [0, 1]:", file_radius_table))
    title, class_table = result.metrics.select_printed_classes(build_class_table(result))
    sections.append((f"{title} (recall and precision of predict, certified accuracy at radius r):", class_table))
    lines = [
        *describe_data(result),
        *describe_label_issues(result),
        *result.metrics.format_summary(describe_test_rows(result)),
        *describe_certification(result),
        "",
    ]
    for heading, table in sections:
        lines += [heading, table.to_string(index=False, col_space=[len(name) + 2 for name in table.columns]), ""]
    if result.evaluation is not None:
        lines += [str(result.evaluation), ""]
    return "\n".join([*lines, result.classifier.coverage_, *_format_median_feature_bounds(result.sample_analysis)])


def describe_data(result: RunResult) -> list[str]:
    """Return the reader's notes, the size of the training set and any estimate of its intrinsic dimension."""
    lines = [*result.train_set.notes, f"Trained on {len(result.train_set):,} rows."]
    if isinstance(result.dimension, QStrongError):
        lines.append(f"The intrinsic dimension could not be estimated. {result.dimension}")
    elif result.dimension is not None:
        lines.append(format_dimension_estimate(result.dimension))
    return lines


def describe_test_rows(result: RunResult) -> str:
    verified_count = 0 if result.test_set.verified_mask is None else result.test_set.verified_mask.sum()
    return f"all {len(result.test_set):,} test rows" + (f" ({verified_count:,} verified)" if verified_count else "")


def describe_label_issues(result: RunResult) -> list[str]:
    """Return a line on the labels of each split."""
    caveat = " Accuracy counts their labels as given." if result.test_issues["is_issue"].any() else ""
    is_checked = result.test_issues["is_checked"].any()
    test_summary = summarize_label_issues(result.test_issues) if is_checked else "The model cannot check them."
    return [
        f"Training labels: {summarize_label_issues(result.classifier.label_issues_)}",
        f"Test labels: {test_summary}{caveat}",
    ]


def describe_certification(result: RunResult) -> list[str]:
    """Return a description of the certified sample, and a warning if a class has no correct certificate."""
    lines = [_describe_certified_sample(result)]
    if labels := _find_uncertified_classes(result):
        lines.append(f"Warning: no sampled row labeled {format_items(labels, 10)} is correct and certified.")
    return lines


def build_class_table(result: RunResult) -> pd.DataFrame:
    """Return the metrics of `predict` and the certified accuracy at each radius, as text with one row per class."""
    cells_by_label = {}
    for label, class_rows in result.certificate_table.groupby("label"):
        accuracies = map(AccuracyCurve.from_table("", class_rows).format_accuracy, result.radii)
        cells_by_label[label] = [f"{len(class_rows):,}", f"{class_rows['abstained'].sum():,}", *accuracies]
    table, unsampled_cells = result.metrics.format_class_table(), ["0", "0", *["not sampled"] * len(result.radii)]
    columns = ["sampled", "abstained", *(f"r={radius:g}" for radius in result.radii)]
    cells = [cells_by_label.get(label, unsampled_cells) for label in table.index]
    return pd.concat([table, pd.DataFrame(cells, table.index, columns)], axis=1)


def build_file_radius_table(result: RunResult) -> pd.DataFrame | None:
    """Return the certified accuracy at quantiles of `file_radius` as text, or None if no image was converted."""
    table = result.certificate_table
    if "file_radius" not in table:
        return None
    curve = AccuracyCurve.from_table("", table[["correct", "weight"]].assign(radius=table["file_radius"]))
    positive_radii = curve.radius[curve.is_correct & (curve.radius > 0)]
    quantiles = np.quantile(positive_radii, _FILE_RADIUS_QUANTILES, method="lower") if len(positive_radii) else ()
    radii = dict.fromkeys(map(round_radius_down, [0, *quantiles]))
    cells = [(format_radius(radius), curve.format_accuracy(float(radius))) for radius in radii]
    return pd.DataFrame(cells, columns=["file radius", "certified accuracy"])


def build_feature_bound_table(analysis: SampleAnalysis) -> pd.DataFrame:
    """Return the per-feature certified bounds of the first numeric columns, indexed like `analysis.table`.

    It has no columns for images, or for a table so wide that its certificate table omits these bounds.
    """
    bounds = {name + FEATURE_BOUND_SUFFIX: bound for name, bound in analysis.certificates.get_feature_bounds().items()}
    headings = [heading for heading in bounds if heading in analysis.table][:_MAX_DISPLAYED_FEATURE_COUNT]
    return pd.DataFrame({heading: bounds[heading] for heading in headings}, analysis.table.index)


def _describe_certified_sample(result: RunResult) -> str:
    certified_count, config = len(result.certified_set), result.config
    is_subsample = certified_count < len(result.test_set)
    selection = f"a random {certified_count:,} of the" if is_subsample else "all"
    stopping = "" if config.full else ", with early stopping at the target radii"
    text = f"Certified {selection} {len(result.test_set):,} test rows at n = {config.n:,} and α = {config.alpha:g}"
    text += f"{stopping}."
    if len(np.unique(result.weights)) > 1:
        text += " The sample is stratified by class to include rare classes; totals are weighted to match all rows."
    if result.is_time_budgeted:
        text += " These sizes were chosen to take this backbone about ten minutes; --rows and --n override them."
    return text


def _find_uncertified_classes(result: RunResult) -> list[object]:
    """Return the classes with positive recall and no correct certificate. Smoothing can erase a small class."""
    has_correct_certificate = result.certificate_table.groupby("label")["correct"].any()
    recall = result.metrics.by_class["recall"].to_dict()
    return [label for label, is_certified in has_correct_certificate.items() if recall[label] and not is_certified]


def _format_median_feature_bounds(analysis: SampleAnalysis) -> list[str]:
    """Return a line with the per-feature bounds of the row with the median radius, or no line if there are none."""
    bounds, row = build_feature_bound_table(analysis), analysis.table.loc[analysis.median_radius_index]
    if bounds.empty:
        return []
    changes = "; ".join(f"{heading} {format_radius(bound)}" for heading, bound in bounds.loc[row.name].items())
    limit = ", the maximum that this n can certify" if row["radius"] > 0.999 * row["reach"] else ""
    return [f"Row {row['row']} has the median radius, {format_radius(row['radius'])}{limit}: {changes}."]
