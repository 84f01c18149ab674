"""The certification procedure: CERTIFY of Cohen et al. (2019) as a group sequential test over several noise levels.

1. The selection sample fixes one hypothesis per input (`selection`).
2. New samples give a Clopper-Pearson bound (`bounds`) at each analysis of the alpha-spending schedule
   (`alpha_spending`).
3. With target radii, an input stops early once it has certified every target radius that futility stopping
   (`futility`) has not given up.

The procedure reads only class counts, so it is independent of models, batches and devices.
"""

from typing import NamedTuple

import numpy as np

from qstrong.smoothing.alpha_spending import AlphaSpendingSchedule
from qstrong.smoothing.bounds import (
    BoundType,
    FloatArray,
    IntArray,
    compute_radius_bound,
    convert_to_level_radius,
    get_top_and_runner_up_counts,
)
from qstrong.smoothing.futility import PROBABILITY_GRID, FutilityBudget, project_final_bound
from qstrong.smoothing.schedule import GapSchedule
from qstrong.smoothing.selection import CountSampler, select_hypotheses


class CertificationResult(NamedTuple):
    """Per input: the selected class, a lower bound on the radius, the selected noise level, and the samples drawn.

    The caller must abstain unless `radius` is positive.
    """

    class_index: IntArray
    radius: FloatArray
    level_index: IntArray
    sample_count: IntArray


def certify_from_counts(
    draw_class_counts: CountSampler,
    input_count: int,
    schedule: GapSchedule,
    spending: AlphaSpendingSchedule,
    target_radii: tuple[float, ...] | None,
) -> CertificationResult:
    """Return for each input a radius that exceeds the true one with probability at most α.

    The radius is the minimum of the selected bound at the selected level and the runner-up bounds at earlier levels.
    It is too large only if the bound on the smallest true term is, so α is not divided among the levels.
    """
    hypotheses = select_hypotheses(draw_class_counts, input_count, schedule, spending)
    sample_count, n = hypotheses.sample_count.copy(), spending.sample_sizes[-1]

    # These arrays have one entry per input and noise level.
    levels, selected_level = np.arange(len(schedule.levels)), hypotheses.level_index[:, None]
    bound_types = np.where(levels == selected_level, hypotheses.bound_type[:, None], BoundType.RUNNER_UP)
    is_active = levels <= selected_level
    # A bound is −∞ until it is sampled. Levels after the selected one are +∞, which excludes them from the minimum.
    certified_radius = np.where(is_active, -np.inf, np.inf)
    class_counts = np.zeros((input_count, len(levels), hypotheses.class_count), dtype=np.int64)

    futility, previous_size = FutilityBudget(input_count, target_radii or ()), 0
    for sample_size, alpha in zip(spending.sample_sizes, spending.alphas, strict=True):
        for level in np.flatnonzero(is_active.any(0)).tolist():
            active_inputs = np.flatnonzero(is_active[:, level])
            class_counts[active_inputs, level] += draw_class_counts(active_inputs, level, sample_size - previous_size)
            sample_count[active_inputs] += sample_size - previous_size
        previous_size = sample_size

        active = input_indices, level_indices = np.nonzero(is_active)
        counts = get_top_and_runner_up_counts(class_counts[active], hypotheses.class_index[input_indices])
        bound_type = bound_types[active]
        standardized_bound = compute_radius_bound(bound_type, *counts, sample_size, alpha)
        radius_bound = convert_to_level_radius(standardized_bound, bound_type, schedule, level_indices)
        certified_radius[active] = np.maximum(certified_radius[active], radius_bound)
        if target_radii is None or sample_size == n:
            break

        # A level that has stopped keeps its certified radius.
        projected_radii = np.repeat(certified_radius[None], len(PROBABILITY_GRID), axis=0)
        standardized_projection = project_final_bound(bound_type, *counts, sample_size, spending)
        projected_bound = convert_to_level_radius(standardized_projection, bound_type, schedule, level_indices)
        projected_radii[:, input_indices, level_indices] = np.maximum(certified_radius[active], projected_bound)
        futility.abandon_targets(certified_radius.min(1), projected_radii.min(2), sample_size / n)
        # A level stops permanently once its bound exceeds the largest target radius that its input still pursues.
        is_active &= np.searchsorted(target_radii, certified_radius) < futility.target_counts[:, None]
        if not is_active.any():
            break
    return CertificationResult(hypotheses.class_index, certified_radius.min(1), hypotheses.level_index, sample_count)
