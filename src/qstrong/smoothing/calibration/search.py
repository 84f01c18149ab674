"""Coordinate ascent over the levels and thresholds of a cascade, for every candidate gate at once."""

from typing import NamedTuple

import numpy as np

from qstrong.smoothing.bounds import IntArray
from qstrong.smoothing.calibration.forecast import LevelForecast
from qstrong.smoothing.calibration.objective import Objective, RadiusRanks

_SWEEP_COUNT = 3
# The certified accuracy that a level or a gate must add. A level costs samples, and a gate can fit noise.
_LEVEL_PENALTY = 0.002
_GATE_PENALTY = 0.005


class Cascade(NamedTuple):
    """A schedule, as indices into the candidates.

    `options` has an entry for each candidate level before the last one, which is at index `len(options)`. The entry
    is 0 if the level is omitted, and otherwise 1 plus the index of its threshold.
    """

    gate_index: int
    options: tuple[int, ...]


def compute_cascade_ranks(forecasts: list[LevelForecast], cascade: Cascade) -> RadiusRanks:
    """Return the radius rank of each input under `cascade`."""
    ranks = forecasts[len(cascade.options)].last_level
    for forecast, option in reversed(list(zip(forecasts, cascade.options, strict=False))):
        index = cascade.gate_index, option
        ranks = _prepend_level(forecast.top_class[index], forecast.runner_up[index], ranks)
    return ranks


def search_cascades(forecasts: list[LevelForecast], objective: Objective) -> Cascade:
    """Return the cascade with the highest penalized score. `forecasts` is in order of decreasing σ."""
    results = [_optimize_options(forecasts[: last_index + 1], objective) for last_index in range(len(forecasts))]
    return max(results, key=lambda result: result[0])[1]


def _optimize_options(forecasts: list[LevelForecast], objective: Objective) -> tuple[float, Cascade]:
    """Return the best score and cascade that end at the last of `forecasts`, starting from that level alone."""
    *levels, last_level = forecasts
    gate_count, option_count, _ = last_level.top_class.shape
    gate_indices, option_penalties = np.arange(gate_count), _LEVEL_PENALTY * (np.arange(option_count) > 0)
    options: IntArray = np.zeros((len(levels), gate_count), dtype=np.int64)
    ranks = last_level.last_level[None, None]
    for _ in range(_SWEEP_COUNT):
        # For each level, the levels before it act as a single one, whose bounds these are.
        earlier_bounds = [(last_level.top_class[:, :1], last_level.runner_up[:, :1])]
        for level, option in zip(levels, options, strict=True):
            (top_class, runner_up), index = earlier_bounds[-1], (gate_indices, option, None)
            earlier_bounds.append(
                (
                    _prepend_level(top_class, runner_up, level.top_class[index]),
                    np.minimum(runner_up, level.runner_up[index]),
                )
            )
        ranks = last_level.last_level[None, None]
        for level_index, level in reversed(list(enumerate(levels))):
            option_ranks = _prepend_level(level.top_class, level.runner_up, ranks)
            scores = objective.compute_scores(_prepend_level(*earlier_bounds[level_index], option_ranks))
            options[level_index] = (scores - option_penalties).argmax(1)
            ranks = option_ranks[gate_indices, options[level_index], None]
    scores = (
        objective.compute_scores(ranks[:, 0]) - option_penalties[options].sum(0) - _GATE_PENALTY * (gate_indices > 0)
    )
    gate_index = int(scores.argmax())
    return scores[gate_index], Cascade(gate_index, tuple(options[:, gate_index].tolist()))


def _prepend_level(top_class: RadiusRanks, runner_up: RadiusRanks, later_ranks: RadiusRanks) -> RadiusRanks:
    """Return max over l of min(T_l, U_1, …, U_{l−1}), given the first level's bounds and that value for the others."""
    return np.maximum(top_class, np.minimum(runner_up, later_ranks))
