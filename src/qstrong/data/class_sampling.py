"""Subsampling rows so that rare classes are represented."""

import numpy as np
import pandas as pd


def sample_by_class(labels: np.ndarray, row_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a stratified sample that oversamples rare classes, with importance weights.

    Half of `row_count` is divided equally among the classes, and the remainder in proportion to their other rows. If
    `row_count` is less than the number of classes, the sample is uniform.

    Args:
        labels: Each row's label.
        row_count: The maximum size of the sample.
        rng: The random number generator.

    Returns:
        The sorted indices of the sampled rows, and their weights. A weight is the inverse of the row's sampling
        probability, so a weighted mean is an unbiased estimate of the mean over all rows.

    Examples:
        >>> import numpy as np
        >>> labels = np.repeat([0, 1], [995, 5])
        >>> indices, weights = sample_by_class(labels, 20, np.random.default_rng(0))
        >>> np.bincount(labels[indices]).tolist(), round(float(weights.sum()))
        ([15, 5], 1000)
    """
    strata = pd.factorize(labels)[0]
    if row_count <= strata.max():
        strata = np.zeros_like(strata)
    sizes = np.bincount(strata)
    quotas = np.minimum(sizes, max(1, row_count // (2 * len(sizes))))
    unsampled = sizes - quotas
    remaining_count = min(row_count, len(strata)) - int(quotas.sum())
    # Rounding the cumulative sum keeps the total exact.
    quotas += np.diff(unsampled.cumsum() * remaining_count // max(1, int(unsampled.sum())), prepend=0)
    indices = np.flatnonzero(draw_class_ranks(strata, rng) < quotas[strata])
    return indices, (sizes / quotas)[strata[indices]]


def draw_class_ranks(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each row's index in a random permutation of the rows with its label."""
    order = rng.permutation(len(labels))
    ranks = np.empty_like(order)
    ranks[order] = pd.Series(order).groupby(labels[order]).cumcount()
    return ranks
