"""Estimates from a certified-accuracy curve, with 95% confidence intervals for the random choice of its inputs.

The intervals do not allow for the fraction α of certificates that may be false.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from qstrong.reporting.curves import AccuracyCurve

_TAIL_PROBABILITY = 0.025


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def estimate_accuracy(curve: AccuracyCurve, radius: float) -> Estimate:
    """Return the certified accuracy at `radius`, with its Clopper-Pearson interval.

    With weights, the counts are scaled to Kish's effective sample size, and the interval is approximate.
    """
    accuracy, weights = float(curve.compute_accuracy([radius])[0]), _get_weights(curve)
    sample_size = weights.sum() ** 2 / np.square(weights).sum()
    success_count, failure_count = accuracy * sample_size, (1 - accuracy) * sample_size
    lower = betaincinv(success_count, failure_count + 1, _TAIL_PROBABILITY) if success_count > 0 else 0
    upper = betaincinv(success_count + 1, failure_count, 1 - _TAIL_PROBABILITY) if failure_count > 0 else 1
    return Estimate(accuracy, (float(lower), float(upper)))


def estimate_average_radius(curve: AccuracyCurve) -> Estimate:
    """Return the mean radius, in which an incorrect prediction counts as 0, with its Student's t interval."""
    radii, weights = np.where(curve.is_correct, curve.radius, 0), _get_weights(curve)
    mean, count = float(np.average(radii, weights=weights)), len(radii)
    if count < 2:
        return Estimate(mean, None)
    standard_error = np.sqrt(count / (count - 1) * np.square(weights * (radii - mean)).sum()) / weights.sum()
    half_width = float(stdtrit(count - 1, 1 - _TAIL_PROBABILITY) * standard_error)
    return Estimate(mean, (max(mean - half_width, 0), mean + half_width))


def _get_weights(curve: AccuracyCurve) -> np.ndarray:
    return np.ones(len(curve.radius)) if curve.weights is None else curve.weights
