"""Clopper-Pearson confidence bounds, and the radii that follow from them.

Let p_A be the probability of the top class A under noise, and p_B the largest probability of another class.
docs/guarantee.md proves that a prediction made at noise level l is constant within

    R = min(top-class or margin bound at level l, runner-up bounds at levels 1, …, l − 1).

A standardized bound is that of σ = 1 and the threshold τ = ½. `convert_to_level_radius` applies a level's σ and τ.
"""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, log_ndtr, ndtri

from qstrong.smoothing.schedule import GapSchedule

type IntArray = NDArray[np.int64]
type FloatArray = NDArray[np.float64]


class BoundType(IntEnum):
    """The radius that one noise level contributes, and what holds within it."""

    RUNNER_UP = 0  # σ·(Φ⁻¹(τ) − Φ⁻¹(p_B)): no class other than A has probability above τ.
    TOP_CLASS = 1  # σ·(Φ⁻¹(p_A) − Φ⁻¹(τ)): A has probability above τ.
    MARGIN = 2  # σ·(Φ⁻¹(p_A) − Φ⁻¹(p_B))/2: A is the most probable class, which suffices only at the last level.


def compute_clopper_pearson_lower(success_count: ArrayLike, trial_count: float, alpha: ArrayLike) -> FloatArray:
    """Return the one-sided Clopper-Pearson lower bound on a binomial success probability.

    The bound is the p at which P[Binomial(trial_count, p) ≥ success_count] equals `alpha`, so it exceeds the true
    probability with probability at most `alpha`. It is 0 without successes, where the beta quantile would be NaN.
    """
    success_count = np.asarray(success_count, dtype=np.float64)
    return np.where(success_count > 0, betaincinv(success_count, trial_count - success_count + 1, alpha), 0.0)


def compute_radius_bound(
    bound_type: BoundType | NDArray,
    top_class_count: NDArray,
    runner_up_count: NDArray,
    sample_count: float,
    alpha: float,
) -> FloatArray:
    """Return a lower confidence bound at level 1 − `alpha` on each standardized radius of type `bound_type`.

    The margin bound uses two Clopper-Pearson bounds, each at `alpha` / 2.
    """
    is_margin = np.equal(bound_type, BoundType.MARGIN)
    alpha_per_bound = np.where(is_margin, alpha / 2, alpha)
    # A count of 0 skips the costly beta quantile of a bound that is not used.
    is_runner_up, is_top_class = np.equal(bound_type, BoundType.RUNNER_UP), np.equal(bound_type, BoundType.TOP_CLASS)
    top_class_count = np.where(is_runner_up, 0, top_class_count)
    top_class_bound = ndtri(compute_clopper_pearson_lower(top_class_count, sample_count, alpha_per_bound))
    # −Φ⁻¹(upper bound on p_B) equals Φ⁻¹(lower bound on 1 − p_B).
    remaining_count = np.where(is_top_class, 0, np.subtract(sample_count, runner_up_count))
    runner_up_bound = ndtri(compute_clopper_pearson_lower(remaining_count, sample_count, alpha_per_bound))
    single_bound = np.where(is_runner_up, runner_up_bound, top_class_bound)
    return np.where(is_margin, (top_class_bound + runner_up_bound) / 2, single_bound)


def convert_to_level_radius(
    standardized_bound: ArrayLike, bound_type: BoundType | NDArray, schedule: GapSchedule, level_index: int | NDArray
) -> FloatArray:
    """Return the radius, in input units, that `standardized_bound` gives at level `level_index` of `schedule`."""
    sigma, quantile = np.take(schedule.levels, level_index), schedule.threshold_quantiles[level_index]
    return sigma * np.add(standardized_bound, np.where(np.equal(bound_type, BoundType.RUNNER_UP), quantile, -quantile))


def compute_required_bound(radius: float, schedule: GapSchedule) -> float:
    """Return the smallest standardized top-class bound with which some level of `schedule` certifies `radius`."""
    return float((radius / np.array(schedule.levels) + schedule.threshold_quantiles).min())


def compute_max_level_radii(schedule: GapSchedule, n: int, alpha: float) -> FloatArray:
    """Return the maximum certifiable radius of each level. With a threshold, a later level can have a larger one."""
    level_indices = np.arange(len(schedule.levels))
    return convert_to_level_radius(compute_max_radius(n, alpha), BoundType.TOP_CLASS, schedule, level_indices)


def get_top_and_runner_up_counts(class_counts: IntArray, class_index: IntArray) -> tuple[IntArray, IntArray]:
    """Return, for each row of `class_counts`, the count of class `class_index` and the largest other count."""
    is_top_class = np.arange(class_counts.shape[1]) == class_index[:, None]
    return class_counts[is_top_class], np.where(is_top_class, 0, class_counts).max(1)


def estimate_radius_from_proportions(
    bound_type: BoundType, class_counts: IntArray, class_index: IntArray, sample_count: int, n: int, alpha: float
) -> FloatArray:
    """Return the bound that `n` samples would give if their class proportions were `class_counts / sample_count`.

    This plug-in estimate guides the selection of a hypothesis. It is not a confidence bound.
    """
    top_class_count, runner_up_count = get_top_and_runner_up_counts(class_counts, class_index)
    if len(class_counts) == 1:
        scale = n / sample_count
        return compute_radius_bound(bound_type, scale * top_class_count, scale * runner_up_count, n, alpha)
    # The beta quantiles dominate the cost, so compute them once for each distinct pair of counts.
    pair_codes, inverse = np.unique(top_class_count * (sample_count + 1) + runner_up_count, return_inverse=True)
    top_class_proportion, runner_up_proportion = np.divide(np.divmod(pair_codes, sample_count + 1), sample_count)
    return compute_radius_bound(bound_type, n * top_class_proportion, n * runner_up_proportion, n, alpha)[inverse]


def compute_max_radius(n: int, alpha: float) -> float:
    """Return the maximum standardized radius Φ⁻¹(α^(1/n)), which results when all `n` samples have one class."""
    return float(-ndtri(-math.expm1(math.log(alpha) / n)))


def compute_required_sample_count(radius: float, alpha: float) -> float:
    """Return the smallest n whose maximum standardized radius exceeds `radius`, or infinity if n overflows."""
    with np.errstate(divide="ignore", over="ignore"):
        return float(np.floor(math.log(alpha) / log_ndtr(radius)) + 1)
