"""The selection sample (n0 in Cohen et al.), which fixes one hypothesis per input before any bound is computed.

A hypothesis is a class, a noise level and a bound type. Choosing it from the samples that also give the bound would be
a multiple comparison: the best of three noise levels is false with probability almost 3α. So the counts of the
selection sample are discarded, and its choice is final. A poor choice reduces the radius but cannot make it false.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qstrong.smoothing.alpha_spending import AlphaSpendingSchedule
from qstrong.smoothing.bounds import (
    BoundType,
    FloatArray,
    IntArray,
    compute_max_level_radii,
    convert_to_level_radius,
    estimate_radius_from_proportions,
    get_top_and_runner_up_counts,
)
from qstrong.smoothing.schedule import GapSchedule

# draw_class_counts(input_indices, level_index, sample_count) returns the class counts, of shape (inputs, classes),
# of `sample_count` noise samples per input that no earlier call has used.
type CountSampler = Callable[[IntArray, int, int], IntArray]

# Two counts are tied if they differ by less than this many standard deviations.
_TIE_Z_SCORE = 3
# Selecting a level whose threshold is not met causes an abstention, so the estimate must exceed a threshold above ½ by
# this many standard errors.
_MIN_THRESHOLD_Z_SCORE = 1.5


class Hypotheses(NamedTuple):
    """The hypothesis selected for each input, the samples drawn to select it, and the number of classes."""

    class_index: IntArray
    level_index: IntArray
    bound_type: IntArray
    sample_count: IntArray
    class_count: int


class _LevelSample(NamedTuple):
    """The selection sample of one noise level. `class_counts` is rescaled to `denominator` samples per input."""

    level_index: int
    class_counts: IntArray
    denominator: int


def select_hypotheses(
    draw_class_counts: CountSampler, input_count: int, schedule: GapSchedule, spending: AlphaSpendingSchedule
) -> Hypotheses:
    """Draw a selection sample at each noise level, and return the hypotheses with the largest estimated radius."""
    n, alpha = spending.sample_sizes[-1], spending.alphas[-1]
    max_radii = compute_max_level_radii(schedule, n, alpha)

    def estimate_radius(bound_type: BoundType, sample: _LevelSample, top_class: IntArray) -> FloatArray:
        bound = estimate_radius_from_proportions(
            bound_type, sample.class_counts, top_class, sample.denominator, n, alpha
        )
        return convert_to_level_radius(bound, bound_type, schedule, sample.level_index)

    class_index, level_index, total_sample_count = np.zeros((3, input_count), dtype=np.int64)
    bound_type, best_radius = np.full(input_count, BoundType.TOP_CLASS), np.full(input_count, -np.inf)
    earlier_samples: list[_LevelSample] = []
    active_indices = np.arange(input_count)
    for level in range(len(schedule.levels)):
        # Skip the inputs whose best estimate already exceeds the maximum certifiable radius of the remaining levels.
        can_improve = best_radius[active_indices] < max_radii[level:].max()
        active_indices = active_indices[can_improve]
        earlier_samples = [item._replace(class_counts=item.class_counts[can_improve]) for item in earlier_samples]
        if not len(active_indices):
            break
        class_counts, sample_count = _draw_selection_sample(
            draw_class_counts, active_indices, schedule, level, spending
        )
        total_sample_count[active_indices] += sample_count
        top_class, is_last_level = class_counts.argmax(1), not schedule.is_gated(level)
        denominator = spending.selection_sample_count if is_last_level else int(sample_count.max())
        rescaled_counts = np.rint(class_counts * (denominator / sample_count[:, None])).astype(np.int64)
        sample = _LevelSample(level, rescaled_counts, denominator)

        candidate_types = [BoundType.TOP_CLASS, BoundType.MARGIN] if is_last_level else [BoundType.TOP_CLASS]
        candidate_radii = np.stack([estimate_radius(item, sample, top_class) for item in candidate_types])
        radius = candidate_radii.max(0)
        for earlier_sample in earlier_samples:
            radius = np.minimum(radius, estimate_radius(BoundType.RUNNER_UP, earlier_sample, top_class))
        if _has_raised_threshold(schedule, level):
            # If the top class may be below the threshold, prefer any later level with a positive estimate.
            z_score = _compute_threshold_z_score(class_counts, sample_count, schedule.thresholds[level])
            radius = np.where(z_score < _MIN_THRESHOLD_Z_SCORE, np.minimum(radius, 0), radius)
        is_better = radius > best_radius[active_indices]
        improved_indices = active_indices[is_better]
        class_index[improved_indices] = top_class[is_better]
        level_index[improved_indices] = level
        bound_type[improved_indices] = np.take(candidate_types, candidate_radii.argmax(0))[is_better]
        best_radius[improved_indices] = radius[is_better]
        earlier_samples.append(sample)
    return Hypotheses(class_index, level_index, bound_type, total_sample_count, class_counts.shape[1])


def _draw_selection_sample(
    draw_class_counts: CountSampler,
    input_indices: IntArray,
    schedule: GapSchedule,
    level_index: int,
    spending: AlphaSpendingSchedule,
) -> tuple[IntArray, IntArray]:
    """Return the class counts and the number of samples drawn for each input.

    An input's sample is quadrupled while its top class is tied, up to a tenth of n.
    """
    sample_size = spending.selection_sample_count
    class_counts = draw_class_counts(input_indices, level_index, sample_size)
    sample_count, tied_indices = np.full(len(input_indices), sample_size), np.arange(len(input_indices))
    while 4 * sample_size <= spending.sample_sizes[-1] // 10:
        tied_indices = tied_indices[_find_ties(class_counts[tied_indices], sample_size, schedule, level_index)]
        if not len(tied_indices):
            break
        class_counts[tied_indices] += draw_class_counts(input_indices[tied_indices], level_index, 3 * sample_size)
        sample_count[tied_indices] = sample_size = 4 * sample_size
    return class_counts, sample_count


def _find_ties(class_counts: IntArray, sample_count: int, schedule: GapSchedule, level_index: int) -> NDArray[np.bool_]:
    """Return where the top class is tied: with the runner-up at the last level, or with a threshold above ½."""
    if not schedule.is_gated(level_index):
        top_class_count, runner_up_count = get_top_and_runner_up_counts(class_counts, class_counts.argmax(1))
        return top_class_count - runner_up_count < _TIE_Z_SCORE * np.sqrt(top_class_count + runner_up_count)
    z_score = _compute_threshold_z_score(class_counts, sample_count, schedule.thresholds[level_index])
    return (np.abs(z_score) < _TIE_Z_SCORE) & _has_raised_threshold(schedule, level_index)


def _has_raised_threshold(schedule: GapSchedule, level_index: int) -> bool:
    return schedule.threshold_quantiles[level_index] > 0


def _compute_threshold_z_score(class_counts: IntArray, sample_count: int | IntArray, threshold: float) -> FloatArray:
    """Return the number of standard errors by which the top class's proportion exceeds `threshold`."""
    return (class_counts.max(1) - threshold * sample_count) / np.sqrt(threshold * (1 - threshold) * sample_count)
