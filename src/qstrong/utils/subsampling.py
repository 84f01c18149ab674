"""Uniform subsampling of rows."""

import numpy as np


def sample_row_indices(
    row_count: int, max_count: int | None, rng: np.random.Generator | np.random.RandomState, sort: bool = True
) -> np.ndarray:
    """Return at most `max_count` distinct random indices below `row_count`; all of them if `max_count` is None."""
    indices = rng.permutation(row_count)[:max_count]
    return np.sort(indices) if sort else indices
