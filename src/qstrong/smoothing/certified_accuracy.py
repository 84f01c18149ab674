"""Certified accuracy. This module does not import PyTorch, so `qstrong report` starts quickly."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_certified_accuracy(
    radius: ArrayLike, is_correct: ArrayLike, target_radii: ArrayLike, weights: ArrayLike | None = None
) -> NDArray[np.float64]:
    """Return the weighted fraction of inputs that are correct with a radius of at least each of `target_radii`."""
    correct_radius = np.where(is_correct, radius, -np.inf)
    order = np.argsort(-correct_radius)
    sorted_weights = np.ones(len(order)) if weights is None else np.asarray(weights)[order]
    cumulative_weights = np.concatenate([[0], sorted_weights.cumsum()])
    certified_counts = np.searchsorted(-correct_radius[order], -np.asarray(target_radii, float), side="right")
    return cumulative_weights[certified_counts] / cumulative_weights[-1]
