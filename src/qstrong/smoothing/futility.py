"""Futility stopping: giving up target radii, within a budget on the expected loss of certified accuracy.

At an interim analysis, the counts give each input a predictive probability q of certifying a target radius with all n
samples. Stopping the input forfeits q certificates at that radius in expectation. So inputs stop in increasing order
of q, while the sum of q at every radius is within `MAX_EXPECTED_LOSS` times the number of inputs. As with α, the part
of that budget that is available grows with √(sample size / n).

q assumes that the logarithm of the probability of an error has a flat prior. The rule only decides when to stop. Alpha
spending makes the bounds valid under any stopping rule, so nothing here can affect soundness.
"""

import math

import numpy as np

from qstrong.smoothing.alpha_spending import AlphaSpendingSchedule
from qstrong.smoothing.bounds import (
    BoundType,
    FloatArray,
    IntArray,
    compute_clopper_pearson_lower,
    compute_radius_bound,
)

# The expected fraction of the inputs that lose their certificate at one target radius: half a point.
MAX_EXPECTED_LOSS = 0.005
# q is located between two of these values. Below the first it is negligible, and is given up regardless of the budget.
PROBABILITY_GRID = np.array([2.0**-17, *2.0 ** np.arange(-10, 0)])
_GRID_MIDPOINTS = PROBABILITY_GRID / math.sqrt(2)


class FutilityBudget:
    """Holds `target_counts`: for each input, how many of the smallest target radii it still pursues."""

    def __init__(self, input_count: int, target_radii: tuple[float, ...]) -> None:
        self.target_counts = np.full(input_count, len(target_radii))
        self._target_radii, self._expected_losses = target_radii, np.zeros(len(target_radii))

    def abandon_targets(self, certified_radius: FloatArray, projected_radii: FloatArray, fraction: float) -> None:
        """Lower `target_counts` after the analysis at `fraction` times n samples.

        `projected_radii[g, i]` is the final radius that input i exceeds with probability `PROBABILITY_GRID[g]`.
        """
        certified_counts = np.searchsorted(self._target_radii, certified_radius)
        attainable_counts = np.searchsorted(self._target_radii, projected_radii).clip(max=self.target_counts)
        self.target_counts = attainable_counts[0].copy()
        budget = MAX_EXPECTED_LOSS * len(self.target_counts) * math.sqrt(fraction)
        is_candidate = (attainable_counts[-1] <= certified_counts) & (certified_counts < self.target_counts)
        for target in np.unique(certified_counts[is_candidate]).tolist():
            inputs = np.flatnonzero(is_candidate & (certified_counts == target))
            grid_indices = (attainable_counts[:, inputs, None] > np.arange(target, len(self._target_radii))).sum(0)
            order = grid_indices[:, 0].argsort(kind="stable")
            # Row j holds the losses at this and every larger target radius if the first j + 1 inputs stop.
            losses = self._expected_losses[target:] + _GRID_MIDPOINTS[grid_indices[order]].cumsum(0)
            if stop_count := int((losses <= budget).all(1).sum()):
                self.target_counts[inputs[order[:stop_count]]] = target
                self._expected_losses[target:] = losses[stop_count - 1]


def project_final_bound(
    bound_type: IntArray,
    top_class_count: IntArray,
    runner_up_count: IntArray,
    sample_size: int,
    spending: AlphaSpendingSchedule,
) -> FloatArray:
    """Return standardized radius bounds at the final sample size, with a row for each value of `PROBABILITY_GRID`.

    The class proportions of the remaining samples are extrapolated with Clopper-Pearson bounds at that level, so the
    final bound exceeds the result with about that probability.
    """
    n, probabilities = spending.sample_sizes[-1], PROBABILITY_GRID[:, None]
    remaining_count, remaining_fraction = n - sample_size, 1 - sample_size / n
    # Both the observed and the remaining samples add variance, which equals that of one sample of this size.
    effective_size = sample_size * remaining_fraction
    # The beta quantiles dominate the cost, so compute them once for each distinct case of the counts that are read.
    runner_up_count = np.where(bound_type == BoundType.TOP_CLASS, 0, runner_up_count)
    cases, inverse = np.unique([bound_type, top_class_count, runner_up_count], axis=1, return_inverse=True)
    bound_type, top_class_count, runner_up_count = cases
    top_class_upper = 1 - compute_clopper_pearson_lower(
        (sample_size - top_class_count) * remaining_fraction, effective_size, probabilities
    )
    runner_up_lower = compute_clopper_pearson_lower(runner_up_count * remaining_fraction, effective_size, probabilities)
    return compute_radius_bound(
        bound_type,
        top_class_count + remaining_count * top_class_upper,
        runner_up_count + remaining_count * runner_up_lower,
        n,
        spending.alphas[-1],
    )[:, inverse]
