"""Certified-accuracy curves, plots and HTML pages. Importing this package does not import PyTorch."""

from qstrong.reporting.comparison_tables import format_comparison_tables
from qstrong.reporting.curves import AccuracyCurve, build_accuracy_table, read_curves
from qstrong.reporting.pages import (
    RunReport,
    render_comparison_page,
    render_evaluation_page,
    render_reproduction_page,
    render_run_page,
)
from qstrong.reporting.plots import encode_png, plot_accuracy_curves, plot_panels
from qstrong.reporting.review import LabelReview, render_review_page
from qstrong.reporting.rounding import format_radius, round_radius_down

__all__ = [
    "AccuracyCurve",
    "LabelReview",
    "RunReport",
    "build_accuracy_table",
    "encode_png",
    "format_comparison_tables",
    "format_radius",
    "plot_accuracy_curves",
    "plot_panels",
    "read_curves",
    "render_comparison_page",
    "render_evaluation_page",
    "render_reproduction_page",
    "render_review_page",
    "render_run_page",
    "round_radius_down",
]
