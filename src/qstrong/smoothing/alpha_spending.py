"""Alpha spending: the sample sizes of the interim analyses, and the part of α that each one spends.

Computing a confidence bound repeatedly as samples arrive multiplies its error probability. The schedule is therefore
fixed before sampling, and its significance levels sum to α. By the union bound, the bounds of all analyses hold
simultaneously with probability at least 1 − α, so any stopping rule is valid and the largest bound may be reported.

This module does not import PyTorch.
"""

import math
from dataclasses import dataclass

from scipy.special import log_ndtr

from qstrong.config import SamplingConfig
from qstrong.smoothing.bounds import compute_required_bound, compute_required_sample_count
from qstrong.smoothing.schedule import GapSchedule

# The ratio between the sample sizes of consecutive interim analyses.
_GROWTH_FACTOR = 1.2
_MIN_SAMPLE_SIZE = 24
# The final analysis keeps the rest of α, so its bound is almost that of fixed-sample certification.
_MAX_INTERIM_ALPHA_FRACTION = 0.3
# Every input whose samples all agree stops at the aligned analysis, so that one gets this part of the interim α.
_ALIGNED_ALPHA_FRACTION = 0.5


@dataclass(frozen=True)
class AlphaSpendingSchedule:
    """The sampling plan of one certification call.

    Attributes:
        selection_sample_count: The size of the selection sample (n0 in Cohen et al.), which enters no bound.
        sample_sizes: The cumulative sample size at each analysis. The last is n.
        alphas: The significance level of each analysis. They sum to α.
    """

    selection_sample_count: int
    sample_sizes: tuple[int, ...]
    alphas: tuple[float, ...]


def build_spending_schedule(
    sampling: SamplingConfig, schedule: GapSchedule, target_radii: tuple[float, ...] | None
) -> AlphaSpendingSchedule:
    """Return one analysis at n if `target_radii` is None, and otherwise analyses at geometrically growing sizes.

    One size is aligned so that it just certifies the largest target radius if all samples have one class.
    `target_radii` must be sorted and certifiable.
    """
    n, alpha = sampling.n, sampling.alpha
    fixed_sample_schedule = AlphaSpendingSchedule(_choose_selection_sample_count(n, n), (n,), (alpha,))
    if target_radii is None:
        return fixed_sample_schedule

    max_target = compute_required_bound(target_radii[-1], schedule)
    # The final analysis needs at least this level to certify the largest target radius.
    min_final_alpha = math.exp(n * log_ndtr(max_target))
    interim_alpha_budget = min(_MAX_INTERIM_ALPHA_FRACTION * alpha, 0.9 * (alpha - min_final_alpha))
    if n < 2 * _MIN_SAMPLE_SIZE or interim_alpha_budget <= 0:
        return fixed_sample_schedule

    aligned_alpha = _ALIGNED_ALPHA_FRACTION * interim_alpha_budget
    aligned_size = compute_required_sample_count(max_target, aligned_alpha)
    min_exponent = math.ceil(math.log(_MIN_SAMPLE_SIZE / aligned_size, _GROWTH_FACTOR))
    max_exponent = math.floor(math.log(n / aligned_size, _GROWTH_FACTOR) - 0.5)
    exponents = range(min_exponent, max_exponent + 1)
    interim_sizes = [aligned_size * _GROWTH_FACTOR**exponent for exponent in exponents]
    # The rest is spent in proportion to √size, because larger analyses cost more. That series sums to less than 1.
    remaining_budget = interim_alpha_budget - aligned_alpha * (0 in exponents)
    interim_alphas = [
        remaining_budget * (1 - _GROWTH_FACTOR**-0.5) * math.sqrt(size / n) + aligned_alpha * (exponent == 0)
        for exponent, size in zip(exponents, interim_sizes, strict=True)
    ]
    return AlphaSpendingSchedule(
        _choose_selection_sample_count(n, min(n, int(aligned_size)) if len(schedule.levels) > 1 else 0),
        (*map(math.ceil, interim_sizes), n),
        (*interim_alphas, alpha - sum(interim_alphas)),
    )


def _choose_selection_sample_count(n: int, estimation_sample_count: int) -> int:
    """Return the size of the selection sample.

    Selecting the class needs 10 to 100 samples. Selecting the noise level and bound type accurately is worth 2% of
    `estimation_sample_count`, up to 1,000 samples.
    """
    return max(min(max(n // 4, 10), 100), min(estimation_sample_count // 50, 1_000))
