"""Default noise levels and target radii for a table, from its columns' spread and its classes' distances."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from qstrong.models.tabular import estimate_column_scales, get_table_scale
from qstrong.smoothing.input_validation import compute_min_sigma

# In multiples of the table's scale. Below the smallest level, smoothing changes hardly any prediction.
_MIN_SIGMA, _TOP_SIGMA_RANGE = 1 / 32, (1, 4)
# The smallest level rises until float32 resolves its noise, but no further than this: a larger one would blur the other
# columns. A column that is still too large is then reported as an error.
_MAX_SMALLEST_SIGMA = 1 / 8
_RADII = (0, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)
# Two normal classes whose means are this many σ apart overlap by 2% under the noise.
_CLASS_DISTANCE_PER_SIGMA = 4


class NoiseLevels(NamedTuple):
    """Powers of two in decreasing order, and 0 with about one target radius per doubling."""

    sigmas: tuple[float, ...]
    radii: tuple[float, ...]


def select_noise_levels(rows: np.ndarray, labels: np.ndarray, is_perturbed: np.ndarray) -> NoiseLevels:
    """Select the levels for a sample of encoded `rows` and their class indices."""
    scale = get_table_scale(estimate_column_scales(rows), is_perturbed)
    rows = rows[:, is_perturbed]
    class_centers = [np.median(rows[labels == label], axis=0) for label in np.unique(labels)]
    distances = squareform(pdist(class_centers)) + np.diag(np.full(len(class_centers), np.inf))
    top_sigma = scale * np.clip(np.median(distances.min(1)) / scale / _CLASS_DISTANCE_PER_SIGMA, *_TOP_SIGMA_RANGE)
    resolved_sigma = min(compute_min_sigma(float(np.abs(rows).max(initial=0))), max(scale, 1) * _MAX_SMALLEST_SIGMA)
    min_exponent = int(np.ceil(np.log2(max(scale * _MIN_SIGMA, resolved_sigma))))
    max_exponent = max(round(np.log2(top_sigma)), min_exponent + 1)
    return NoiseLevels(
        tuple(2.0**exponent for exponent in range(max_exponent, min_exponent - 1, -1)),
        tuple(float(radius * scale) for radius in _RADII if radius * scale <= 2 * 2.0**max_exponent),
    )
