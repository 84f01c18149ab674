"""Choosing a schedule from the predictions on noise samples of the validation inputs."""

import numpy as np

from qstrong.config import SamplingConfig
from qstrong.smoothing.bounds import FloatArray
from qstrong.smoothing.calibration.forecast import THRESHOLDS, Forecaster, LevelProbits
from qstrong.smoothing.calibration.gates import Gate, LevelCounts, count_gated_samples, list_candidate_gates
from qstrong.smoothing.calibration.objective import CalibrationTarget, Objective, normalize_within_groups
from qstrong.smoothing.calibration.probits import ProbitEstimator
from qstrong.smoothing.calibration.result import Calibration
from qstrong.smoothing.calibration.search import Cascade, compute_cascade_ranks, search_cascades
from qstrong.smoothing.outputs import SamplePredictions
from qstrong.smoothing.schedule import GapSchedule

# Several levels need more samples to certify, so they must exceed the best single σ by this many standard errors.
_MIN_IMPROVEMENT_Z_SCORE = 1.5
# A class with few inputs has unobserved ones closer to the decision boundary. So the search lowers each input's probits
# by this multiple of the square root of its class-balanced weight: by 0.4 for 12 inputs of one of two classes, and by
# 0.06 for 500. On imbalanced Gaussian mixtures, this more than halves the held-out loss of accuracy at radius 0.
_SHRINKAGE_FACTOR = 2.0


def choose_schedule(
    predictions_by_sigma: dict[float, SamplePredictions],
    class_count: int,
    target: CalibrationTarget,
    sampling: SamplingConfig,
) -> Calibration:
    """Return the schedule with the highest estimated certified accuracy that meets the constraints of `target`."""
    sigmas, gates = sorted(predictions_by_sigma, reverse=True), list_candidate_gates(predictions_by_sigma)
    counts = [
        count_gated_samples(predictions_by_sigma[sigma], target.labels, class_count, sigma, gates) for sigma in sigmas
    ]
    probits = _estimate_level_probits(counts, predictions_by_sigma[sigmas[0]].gaps.shape[1])
    forecaster = Forecaster(sampling, target.radius_grid)
    forecasts = list(map(forecaster.forecast_level, sigmas, probits, strict=True))
    objective = Objective(target, reference_ranks=forecasts[-1].last_level)

    shrinkage = _SHRINKAGE_FACTOR * np.sqrt(target.compute_weights("balanced"), dtype=np.float32)
    pessimistic_probits = [
        LevelProbits(level.top_class - shrinkage, level.runner_up - shrinkage) for level in probits[:-1]
    ]
    # The smallest level is the reference of the constraints. It is not shrunk, so that it always meets them.
    pessimistic_forecasts = [
        *map(forecaster.forecast_level, sigmas[:-1], pessimistic_probits, strict=True),
        forecasts[-1],
    ]
    cascade = search_cascades(pessimistic_forecasts, objective)

    weights = target.compute_weights(target.class_weight)
    fixed_scores = target.compute_input_scores(np.stack([level.last_level for level in forecasts]))
    fixed_accuracies = fixed_scores @ weights
    is_feasible = np.isfinite(objective.compute_scores(np.stack([level.last_level for level in pessimistic_forecasts])))
    fixed_index = int(np.where(is_feasible, fixed_accuracies, -np.inf).argmax())
    scores = target.compute_input_scores(compute_cascade_ranks(forecasts, cascade))
    improvements = scores - fixed_scores[fixed_index]
    if improvements @ weights <= _MIN_IMPROVEMENT_Z_SCORE * _compute_standard_error(improvements, target):
        cascade, scores = Cascade(0, (0,) * fixed_index), fixed_scores[fixed_index]
    return Calibration(
        schedule=_build_schedule(cascade, sigmas, gates),
        accuracy=float(scores @ weights),
        best_fixed_sigma=sigmas[fixed_accuracies.argmax()],
        best_fixed_accuracy=float(fixed_scores[fixed_accuracies.argmax()] @ weights),
        radii=target.radii,
    )


def _estimate_level_probits(counts: list[LevelCounts], sample_count: int) -> list[LevelProbits]:
    # An input that is correct more often over all levels is farther from the decision boundary. The remaining ties are
    # broken by a fixed shuffle, because the inputs may be sorted by class.
    total_counts = np.sum([level.label_counts[0] for level in counts], axis=0)
    tie_ranks = np.lexsort((np.random.default_rng(0).permutation(len(total_counts)), total_counts)).argsort()
    estimator = ProbitEstimator(sample_count)
    probits = []
    for level in counts:
        top_class = estimator.estimate_probits(level.label_counts, tie_ranks)
        runner_up = estimator.estimate_probits(sample_count - level.runner_up_counts, tie_ranks)
        probits.append(LevelProbits(top_class, np.maximum(top_class, runner_up)))  # p_A ≤ 1 − p_B.
    return probits


def _compute_standard_error(values: FloatArray, target: CalibrationTarget) -> float:
    """Return the standard error of the weighted mean of `values`, stratified by class if the classes are balanced.

    Each stratum gets one pseudo-observation of the overall variance, because a few equal values do not show its own.
    """
    weights = target.compute_weights(target.class_weight)
    strata = target.labels if target.class_weight == "balanced" else np.zeros_like(target.labels)
    stratum_weights = normalize_within_groups(weights, strata)
    deviations = values - np.bincount(strata, stratum_weights * values)[strata]
    overall_variance = (values - values @ weights) ** 2 @ weights
    return float(np.sqrt(weights**2 @ (deviations**2 + stratum_weights * overall_variance)))


def _build_schedule(cascade: Cascade, sigmas: list[float], gates: list[Gate]) -> GapSchedule:
    thresholds = {
        sigma: THRESHOLDS[option - 1] for sigma, option in zip(sigmas, cascade.options, strict=False) if option
    }
    levels = (*thresholds, sigmas[len(cascade.options)])
    if not thresholds:
        return GapSchedule(levels)
    kappa, beta = gates[cascade.gate_index]
    return GapSchedule(levels, kappa if beta else levels[0], beta, tuple(thresholds.values()))
