"""The metrics of one trained variant, from which the result tables and the tests of the claims are computed."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

from qstrong import losses
from qstrong.clipping import QuantileClipper
from qstrong.config import CorruptionConfig
from qstrong.data import Dataset
from qstrong.estimators import QStrongClassifier
from qstrong.evaluation.attacks import attack_base_classifier
from qstrong.evaluation.context import EvaluationContext, compute_true_fraction
from qstrong.evaluation.device_noise import measure_gap_and_drift
from qstrong.reproduction import columns
from qstrong.reproduction.paper import estimate_uncertified_radius
from qstrong.reproduction.plan import DYN_SMOOTH, DYNCLIP, NOISE_SAMPLE_COUNT, Plan
from qstrong.smoothing import GapSchedule
from qstrong.workflows.fitting import corrupt_dataset

_MAX_TRAIN_ROW_COUNT = 2_000
_BATCH_SIZE = 128
_TIMED_STEP_COUNT = 10


def compute_metrics(
    classifier: QStrongClassifier,
    variant: str,
    train_set: Dataset,
    test_set: Dataset,
    plan: Plan,
    noise_rate: float,
    seed: int,
) -> list[dict[str, Any]]:
    """Return the record of `variant`. For DynClip, a record of Dyn+Smooth on the same base classifier follows it."""

    def build_context(dataset: Dataset, max_row_count: int) -> EvaluationContext:
        rng = np.random.default_rng(seed)
        return EvaluationContext.from_model(classifier, dataset.x, dataset.y, max_row_count, rng)

    test_context = build_context(test_set, plan.max_test_row_count)
    gaps, drifts = measure_gap_and_drift(test_context)
    sigma = classifier.smoothed_.schedule.levels[0]
    record = {
        "variant": variant,
        columns.ACCURACY: float(classifier.score(test_set.x, test_set.y)),
        columns.ADVERSARIAL_ACCURACY: compute_true_fraction(
            test_context.is_base_correct(attack_base_classifier(test_context, plan.attack_radius))
        ),
        **_compute_radius_metrics(test_context, np.full(len(gaps), sigma), gaps),
    }
    if plan.experiment == "manifolds":
        return [record]

    train_context = build_context(train_set, _MAX_TRAIN_ROW_COUNT)
    # Theorem 2 compares risks on the same distribution, so these test labels have the training labels' noise rate.
    noisy_test_context = build_context(corrupt_dataset(test_set, CorruptionConfig(noise_rate), seed), len(test_set))
    record |= {
        columns.DRIFT_CORRELATION: float(spearmanr(gaps, drifts).statistic),
        columns.GENERALIZATION_GAP: abs(_compute_huber_risk(noisy_test_context) - _compute_huber_risk(train_context)),
        columns.GRADIENT_NORM: _compute_gradient_norm(copy.deepcopy(classifier.network_), train_context, sigma),
    }
    if variant != DYNCLIP:
        return [record]
    record[columns.STEP_TIME_RATIO] = _measure_step_time_ratio(copy.deepcopy(classifier.network_), train_context)
    # With this κ, the training row with the median gap has the other variants' σ, so only the adaptivity differs.
    kappa = sigma * float(np.median(classifier.gap(train_set.take(train_context.row_indices).x)))
    schedule = GapSchedule((sigma * 2**0.5, sigma, sigma / 2**0.5), kappa, beta=1)
    adaptive_context = replace(test_context, smoothed=test_context.smoothed.with_sigma(schedule))
    adaptive_metrics = _compute_radius_metrics(adaptive_context, kappa / gaps.clip(1e-3), gaps)
    return [record, {**record, "variant": DYN_SMOOTH, **adaptive_metrics}]


def _compute_radius_metrics(context: EvaluationContext, sigmas: np.ndarray, gaps: np.ndarray) -> dict[str, Any]:
    """Return the schedule and the mean radii, over all inputs and over the third with the smallest `gaps`.

    An incorrect prediction has radius 0. `sigmas` is the noise level of each input in the paper's formula.
    """
    smoothed, labels = context.smoothed, context.labels.cpu().numpy()
    certificates = smoothed.certify(context.inputs, NOISE_SAMPLE_COUNT, progress=False)
    certified_radii = certificates.radius * certificates.correct(labels)
    class_counts = smoothed.sample_class_counts(context.inputs, sigmas.tolist(), NOISE_SAMPLE_COUNT)
    uncertified_radii = estimate_uncertified_radius(class_counts, labels, sigmas)
    has_small_gap = gaps <= np.quantile(gaps, 1 / 3)
    return {
        columns.SCHEDULE: str(smoothed.schedule),
        columns.SIGMAS: list(smoothed.schedule.levels),
        columns.UNCERTIFIED_RADIUS: float(uncertified_radii.mean()),
        columns.CERTIFIED_RADIUS: float(certified_radii.mean()),
        columns.SMALL_GAP_UNCERTIFIED_RADIUS: float(uncertified_radii[has_small_gap].mean()),
        columns.SMALL_GAP_CERTIFIED_RADIUS: float(certified_radii[has_small_gap].mean()),
    }


def _compute_huber_risk(context: EvaluationContext) -> float:
    is_known = context.labels >= 0
    return float(losses.huber(context.compute_logits(context.inputs[is_known]), context.labels[is_known]).mean())


def _compute_gradient_norm(network: nn.Module, context: EvaluationContext, sigma: float) -> float:
    """Return the gradient norm of the mean Huber loss under the training noise, which by Theorem 1 converges to 0."""
    row_count = len(context.inputs)
    batches = torch.randperm(row_count).tensor_split(max(1, row_count // _BATCH_SIZE))
    for indices in batches:
        inputs = context.inputs[indices]
        logits = network.train()(inputs + sigma * torch.randn_like(inputs), sigma).logits
        (losses.huber(logits, context.labels[indices]).mean() / len(batches)).backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    return float(nn.utils.get_total_norm(gradients))


def _measure_step_time_ratio(network: nn.Module, context: EvaluationContext) -> float:
    """Return the minimum time of a forward and backward pass with per-sample clipping, divided by that without."""

    def measure_step_seconds(backward: Callable[[Tensor], Any]) -> float:
        start_time = time.perf_counter()
        backward(losses.huber(network.train()(context.inputs[:_BATCH_SIZE]).logits, context.labels[:_BATCH_SIZE]))
        next(network.parameters()).sum().item()  # Synchronizes with a GPU.
        return time.perf_counter() - start_time

    def backpropagate_mean(sample_losses: Tensor) -> None:
        sample_losses.mean().backward()

    unclipped_seconds = min(measure_step_seconds(backpropagate_mean) for _ in range(_TIMED_STEP_COUNT))
    with QuantileClipper(network) as clipper:
        return min(measure_step_seconds(clipper.backward) for _ in range(_TIMED_STEP_COUNT)) / unclipped_seconds
