"""The radii that certification would give at one noise level, for every candidate gate and threshold."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from qstrong.config import SamplingConfig
from qstrong.smoothing.bounds import BoundType, FloatArray, compute_radius_bound, convert_to_level_radius
from qstrong.smoothing.calibration.objective import RadiusRanks
from qstrong.smoothing.calibration.probits import MAX_PROBIT
from qstrong.smoothing.schedule import GapSchedule

# About evenly spaced in Φ⁻¹(τ). The first is above ½, so that the selection sample resolves ties with it.
THRESHOLDS = (0.55, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997)
_PROBIT_STEP = 0.01


class LevelProbits(NamedTuple):
    """Φ⁻¹(p_A) and −Φ⁻¹(p_B) at one level, where A is the label. Their shape is that of `LevelCounts`."""

    top_class: NDArray[np.float32]
    runner_up: NDArray[np.float32]


class LevelForecast(NamedTuple):
    """The radius ranks of one level's bounds.

    `last_level` has shape (inputs,). The others have shape (gates, 1 + thresholds, inputs), where index 0 of the second
    axis omits the level: it predicts nothing and limits no radius.
    """

    last_level: RadiusRanks
    top_class: RadiusRanks
    runner_up: RadiusRanks


class Forecaster:
    """Converts probits to the ranks, in `radius_grid`, of the bounds that `sampling.n` samples would give."""

    def __init__(self, sampling: SamplingConfig, radius_grid: FloatArray) -> None:
        self._radius_grid, n = radius_grid, sampling.n
        counts = n * ndtr(np.arange(-MAX_PROBIT, MAX_PROBIT + _PROBIT_STEP / 2, _PROBIT_STEP))
        # Lookup tables by probit. The runner-up bound is the same function of its probit as the top-class bound, and
        # the margin bound is the mean of its values at the two probits.
        self._single_bounds = compute_radius_bound(BoundType.TOP_CLASS, counts, n - counts, n, sampling.alpha)
        self._margin_bounds = compute_radius_bound(BoundType.MARGIN, counts, n - counts, n, sampling.alpha)

    def forecast_level(self, sigma: float, probits: LevelProbits) -> LevelForecast:
        """Return the ranks at the noise level `sigma`."""
        top_class, runner_up = (
            np.rint((values.clip(-MAX_PROBIT, MAX_PROBIT) + MAX_PROBIT) / _PROBIT_STEP).astype(np.intp)
            for values in probits
        )
        margin_bound = (self._margin_bounds[top_class[0]] + self._margin_bounds[runner_up[0]]) / 2
        return LevelForecast(
            self._compute_ranks(sigma * np.maximum(self._single_bounds[top_class[0]], margin_bound)),
            self._forecast_bound(BoundType.TOP_CLASS, sigma, top_class[1:], omitted_radius=-np.inf),
            self._forecast_bound(BoundType.RUNNER_UP, sigma, runner_up[1:], omitted_radius=np.inf),
        )

    def _forecast_bound(
        self, bound_type: BoundType, sigma: float, probit_indices: NDArray[np.intp], omitted_radius: float
    ) -> RadiusRanks:
        tables = [np.full_like(self._single_bounds, omitted_radius)]
        for threshold in THRESHOLDS:
            schedule = GapSchedule((sigma, sigma / 2), thresholds=(threshold,))
            tables.append(convert_to_level_radius(self._single_bounds, bound_type, schedule, 0))
        return np.stack([self._compute_ranks(table)[probit_indices] for table in tables], axis=1)

    def _compute_ranks(self, radius: FloatArray) -> RadiusRanks:
        return np.searchsorted(self._radius_grid, radius).astype(np.min_scalar_type(len(self._radius_grid)))
