"""The tables of `qstrong report`: certified accuracy and the average certified radius of each run, and the best."""

from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from qstrong.reporting.curve_statistics import Estimate, estimate_accuracy, estimate_average_radius
from qstrong.reporting.curves import AccuracyCurve, build_accuracy_table
from qstrong.reporting.rounding import format_radius
from qstrong.utils.markup import Cell, Table, TableFormat, format_latex_table, format_markdown_table

_AVERAGE_RADIUS_HEADING = "average radius"
# A mean of radii that are all 0.3 is a binary fraction below 0.3, and must not be rounded down to 0.299.
_AVERAGE_RADIUS_DIGIT_COUNT = 12


def format_comparison_tables(
    curves: Sequence[AccuracyCurve], radii: Sequence[float], table_format: TableFormat, has_intervals: bool
) -> str:
    """Return the tables of `curves` at `radii`, followed by a description of each curve."""
    caption = _build_caption(curves, has_intervals, "An asterisk" if table_format == "text" else "Bold")
    descriptions = list(map(_describe_curve, curves))
    if table_format == "text":
        accuracy_text = build_accuracy_table(curves, radii).to_string(index=False)
        summary_text = build_summary_table(curves, radii, has_intervals).to_string(index=False)
        return "\n\n".join([accuracy_text, f"{caption}\n{summary_text}", "\n".join(descriptions)])
    columns = [[Cell(curve.name) for curve in curves], *_build_cell_groups(curves, radii, has_intervals)]
    table = Table(
        header=["run", *(f"r = {radius:g}" for radius in radii), _AVERAGE_RADIUS_HEADING],
        rows=list(zip(*columns, strict=True)),
        notes=[caption, *(f"Run {description}" for description in descriptions)],
    )
    return format_markdown_table(table) if table_format == "markdown" else format_latex_table(table)


def build_summary_table(
    curves: Sequence[AccuracyCurve], radii: Sequence[float], has_intervals: bool = True
) -> pd.DataFrame:
    """Return text with one row per radius, a last row for the average radius, and one column per curve."""
    headings = [*(f"{radius:g}" for radius in radii), _AVERAGE_RADIUS_HEADING]
    rows = [
        [heading, *(f"{'*' * cell.is_best}{cell.text} {cell.detail}".rstrip() for cell in cells)]
        for heading, cells in zip(headings, _build_cell_groups(curves, radii, has_intervals), strict=True)
    ]
    return pd.DataFrame(rows, columns=["radius", *(curve.name for curve in curves)])


def _build_cell_groups(
    curves: Sequence[AccuracyCurve], radii: Sequence[float], has_intervals: bool
) -> list[list[Cell]]:
    """Return the cell of each curve for each of `radii`, and then for the average radius."""
    marks_best = len(curves) > 1 and _have_comparable_units(curves)

    def build_cells(estimates: list[Estimate | str], format_value: Callable[[float], str]) -> list[Cell]:
        best_value = max((estimate.value for estimate in estimates if isinstance(estimate, Estimate)), default=0)
        cells = []
        for estimate in estimates:
            if isinstance(estimate, str):
                cells.append(Cell(estimate))
                continue
            bounds = estimate.interval if has_intervals else None
            detail = "" if bounds is None else f"({' to '.join(map(format_value, bounds))})"
            is_best = marks_best and best_value > 0 and bool(np.isclose(estimate.value, best_value, 1e-9, 0))
            cells.append(Cell(format_value(estimate.value), detail, is_best))
        return cells

    accuracies = [
        [curve.describe_unknown_accuracy(radius) or estimate_accuracy(curve, radius) for curve in curves]
        for radius in radii
    ]
    # An early-stopped radius is a loose lower bound, so its mean would understate the run.
    averages = ["stopped early" if curve.target_radii else estimate_average_radius(curve) for curve in curves]
    accuracy_groups = [build_cells(estimates, lambda value: f"{100 * value:.1f}") for estimates in accuracies]
    return [*accuracy_groups, build_cells(averages, _format_average_radius)]


def _format_average_radius(radius: float) -> str:
    return format_radius(Decimal(f"{radius:.{_AVERAGE_RADIUS_DIGIT_COUNT}g}"))


def _have_comparable_units(curves: Sequence[AccuracyCurve]) -> bool:
    """Return whether at most one unit is named. A log names none, and is taken to have that of the other curves."""
    return len({curve.units for curve in curves} - {AccuracyCurve.units}) <= 1


def _build_caption(curves: Sequence[AccuracyCurve], has_intervals: bool, best_marker: str) -> str:
    interval_clause = ", with 95% confidence intervals" if has_intervals else ""
    caption = f"Certified accuracy (%) and the average certified radius{interval_clause}."
    if len(curves) == 1:
        return caption
    is_comparable = _have_comparable_units(curves)
    return f"{caption} " + (f"{best_marker} marks the best." if is_comparable else "The units differ, so none is best.")


def _describe_curve(curve: AccuracyCurve) -> str:
    weighting = "" if curve.weights is None else ", weighted by the column 'weight'"
    baseline = "" if curve.majority_baseline is None else f". Majority baseline: {curve.majority_baseline:.2%}"
    return f"{curve.name}: {len(curve.radius):,} inputs, radii in {curve.units}{weighting}{baseline}"
