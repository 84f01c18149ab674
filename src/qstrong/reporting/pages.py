"""Self-contained HTML pages of results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from qstrong.reporting.comparison_tables import build_summary_table
from qstrong.reporting.curves import AccuracyCurve, build_accuracy_table
from qstrong.reporting.plots import (
    encode_png,
    plot_accuracy_curves,
    plot_logit_drift,
    plot_radius_against_gap,
    plot_training_history,
)
from qstrong.reporting.rendering import render_template
lazy from qstrong.evaluation import Evaluation, Sections

# A dataclass evaluates its annotations, which would import PyTorch for every report. A type alias is evaluated lazily.
type _OptionalEvaluation = Evaluation | None


@dataclass(frozen=True)
class RunReport:
    """The content of a run's page. For image data, the tables of inputs have an `image` column of (C, H, W) arrays.

    Attributes:
        headline_metrics: the overall metrics of `predict` as text, by name.
        prediction_notes: a description of those metrics, followed by any warnings.
        confusion_matrix: counts as text, with the label in the first column. None if there are too many classes.
        frequent_errors: the largest counts outside the diagonal of the confusion matrix.
        certification_notes: a description of the certified sample, followed by any warnings.
        data_notes: paragraphs on the training data.
        threat_model: a description of the perturbations that a radius covers.
        class_table: recall, precision and certified accuracy by class, as text.
        file_radius_table: certified accuracy on the files' own pixels, if images were converted.
        fixed_sample_certificates: `radius`, `correct` and `gap` of the inputs certified without early stopping.
        is_recertified: whether those are a subset that was certified again because the run stopped early.
        has_gap_gate: whether the schedule chooses among several noise levels by the spectral gap.
        smallest_radius_rows: the correct predictions among those with the smallest radii, as text.
        label_issues: the flagged rows with the highest label issue scores, in descending order.
    """

    title: str
    headline_metrics: dict[str, str]
    prediction_notes: Sequence[str]
    confusion_matrix: pd.DataFrame | None
    frequent_errors: pd.DataFrame
    certification_notes: Sequence[str]
    data_notes: Sequence[str]
    curves: Sequence[AccuracyCurve]
    radii: Sequence[float]
    alpha: float
    threat_model: str
    class_table: pd.DataFrame
    file_radius_table: pd.DataFrame | None
    fixed_sample_certificates: pd.DataFrame
    is_recertified: bool
    has_gap_gate: bool
    smallest_radius_rows: pd.DataFrame
    label_issues: pd.DataFrame
    label_issue_summary: Sequence[str]
    history: pd.DataFrame
    settings: dict[str, Any]
    evaluation: _OptionalEvaluation


def render_run_page(report: RunReport) -> str:
    """Return the report.html of `qstrong run`."""
    gap_plot = None
    if report.has_gap_gate:
        table = report.fixed_sample_certificates
        gap, radius, is_correct = (table[name].to_numpy() for name in ("gap", "radius", "correct"))
        gap_plot = encode_png(plot_radius_against_gap(gap, radius, is_correct, report.curves[0].units))
    return _render_page(
        "run.html",
        report.title,
        report.curves,
        report.radii,
        report=report,
        evaluation=report.evaluation,
        gap_plot=gap_plot,
        history_plot=encode_png(plot_training_history(report.history)),
        drift_plot=_encode_drift_plot(report.evaluation),
    )


def render_comparison_page(curves: Sequence[AccuracyCurve], radii: Sequence[float]) -> str:
    """Return the page of `qstrong report`, which tabulates `curves` at `radii`."""
    return _render_page(
        "comparison.html", "Certified accuracy", curves, radii, summary_table=build_summary_table(curves, radii)
    )


def render_evaluation_page(
    title: str, overview: Sequence[str], curves: Sequence[AccuracyCurve], evaluation: Evaluation
) -> str:
    """Return the evaluation.html of `qstrong evaluate`, which tabulates `curves` at the attack radii."""
    radii, drift_plot = list(evaluation.attacks.get("radius", ())), _encode_drift_plot(evaluation)
    return _render_page(
        "evaluation.html", title, curves, radii, overview=overview, evaluation=evaluation, drift_plot=drift_plot
    )


def render_reproduction_page(title: str, overview: Sequence[str], sections: Sections, figure: Figure) -> str:
    """Return the report.html of `qstrong reproduce`."""
    plot = encode_png(figure)
    return _render_page("reproduction.html", title, [], [], overview=overview, sections=sections, plot=plot)


def _encode_drift_plot(evaluation: Evaluation | None) -> bytes | None:
    return None if evaluation is None or evaluation.drift.empty else encode_png(plot_logit_drift(evaluation.drift))


def _render_page(
    template_name: str, title: str, curves: Sequence[AccuracyCurve], radii: Sequence[float], **variables: Any
) -> str:
    return render_template(
        template_name,
        title=title,
        curves=curves,
        curve_plot=encode_png(plot_accuracy_curves(curves)) if curves else None,
        has_sampling_limit=any(curve.max_radius < np.inf for curve in curves),
        accuracy_table=build_accuracy_table(curves, radii),
        **variables,
    )
