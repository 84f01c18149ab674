"""Matplotlib figures for the reports."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qstrong.reporting.curves import AccuracyCurve
lazy from qstrong.evaluation.device_noise import DRIFT_NOISE

_PRIMARY_COLOR, _ERROR_COLOR = "tab:blue", "tab:red"
_HISTORY_TITLES = {
    "loss": "loss",
    "agreement": "training accuracy",
    "gap": "spectral gap Δ",
    "threshold": "clipping threshold",
}


def plot_accuracy_curves(curves: Sequence[AccuracyCurve]) -> Figure:
    """Plot certified accuracy against the radius, and mark each maximum certifiable radius."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    lines = []
    for index, curve in enumerate(curves):
        style = "--" if index % 2 else "-"
        if curve.target_radii is None:
            radii = np.linspace(0, max(curve.largest_correct_radius, 1e-9) * 1.02, 500)
            lines += axes.plot(radii, 100 * curve.compute_accuracy(radii), style)
        else:
            # Between two target radii, only the accuracy at the larger one is certified: draw a step function.
            radii = np.array([radius for radius in curve.target_radii if radius <= curve.max_radius])
            percentages = 100 * curve.compute_accuracy(radii)
            lines += axes.plot(radii, percentages, f"o{style}", drawstyle="steps-pre", clip_on=False)
    for max_radius in {curve.max_radius for curve in curves} - {np.inf}:
        axes.axvline(max_radius, color="gray", linestyle=":")
        label_style: dict[str, Any] = {
            "color": "dimgray",
            "fontsize": "small",
            "ha": "right",
            "textcoords": "offset points",
        }
        axes.annotate("sampling limit", (max_radius, 2), (-2, 0), rotation=90, **label_style)
    distinct_units = {curve.units for curve in curves}
    units = distinct_units.pop() if len(distinct_units) == 1 else "each run in its own units"
    _style_axes(axes, f"radius ({units})", "certified accuracy (%)")
    axes.set(xlim=(0, None), ylim=(0, 102))
    for text in axes.legend(lines, [curve.name for curve in curves], frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def plot_radius_against_gap(gap: np.ndarray, radius: np.ndarray, is_correct: np.ndarray, units: str) -> Figure:
    """Plot each input's certified radius against its spectral gap."""
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(gap[is_correct], radius[is_correct], 16, _PRIMARY_COLOR, alpha=0.6, linewidths=0, label="correct")
    axes.scatter(gap[~is_correct], radius[~is_correct], 28, _ERROR_COLOR, marker="x", label="incorrect or abstained")
    _style_axes(axes, "spectral gap Δ of the input without noise", f"radius\n({units})")
    axes.legend(frameon=False)
    return figure


def plot_training_history(history: pd.DataFrame) -> Figure:
    """Plot the columns of `QStrongClassifier.history_` against the epoch, and the threshold only if it clipped."""
    titles = {
        column: title
        for column, title in _HISTORY_TITLES.items()
        if column != "threshold" or (history["quantile"] < 1).any()
    }
    figure = Figure((9, 2.3), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        axes.plot(history["epoch"], history[column], ".-", color=_PRIMARY_COLOR, markersize=3)
        _style_axes(axes, "epoch", "")
        axes.set_title(title, fontsize="medium")
    return figure


def plot_logit_drift(drift: pd.DataFrame) -> Figure:
    """Plot `Evaluation.drift`: each input's logit drift under parameter noise against its spectral gap."""
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(drift["gap"], drift["drift"], 16, _PRIMARY_COLOR, alpha=0.6, linewidths=0)
    y_label = f"drift of the logits under\n{DRIFT_NOISE:.0%} parameter noise"
    _style_axes(axes, "spectral gap Δ of the input without noise", y_label)
    return figure


def plot_panels(panels: dict[str, pd.DataFrame], x_label: str) -> Figure:
    """Plot four `panels` in a 2 × 2 grid. Each key is a y-axis label, and each column of its frame is a line."""
    figure = Figure((9, 6.4), layout="constrained")
    for axes, (y_label, frame) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        for name, marker in zip(frame, "osD^v*", strict=False):
            axes.plot(frame.index, frame[name], marker=marker, markersize=4, label=name)
        axes.set_xticks(frame.index)
        _style_axes(axes, x_label, y_label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG. `is_run_curve` recognizes earlier output by this resolution."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # If the font lacks a glyph of a name, the table beside the figure still shows that name.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
