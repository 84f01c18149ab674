"""The estimator's choice of noise levels and target radii before training, and of its schedule after training."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from qstrong.config import PRESETS, Effort, FitConfig, RunConfig, SamplingConfig
from qstrong.data import sample_by_class
from qstrong.estimators.inference import replace_device_noise
from qstrong.exceptions import UncertifiableRadiusWarning
from qstrong.models import TABULAR_BACKBONE, is_pretrained, is_small_input
from qstrong.quantum import DeviceNoise
from qstrong.smoothing import GapSchedule, Smoothed, build_radius_grid
from qstrong.smoothing.target_radii import check_radii, filter_certifiable_radii
from qstrong.training import FitResult, TrainingData, select_noise_levels

_MAX_LEVEL_SELECTION_ROW_COUNT = 10_000
# The presets' calibration sample counts are per level, for this many levels. More levels share that total.
_PRESET_LEVEL_COUNT = 2
_MAX_DEVICE_VALIDATION_ROW_COUNT = 1_000


class SchedulePlan(NamedTuple):
    """`schedule` has the noise levels to train at. It is final unless `needs_calibration`."""

    schedule: GapSchedule
    radii: tuple[float, ...]
    needs_calibration: bool


def plan_schedule(
    sigma: Any, radii: Iterable[float] | None, backbone: str | nn.Module, effort: Effort, data: TrainingData
) -> SchedulePlan:
    """Resolve the estimator's parameters `sigma` and `radii`."""
    default_radii = None
    if isinstance(sigma, GapSchedule):
        schedule = sigma
    else:
        if sigma is None:
            levels, default_radii = _select_default_levels(backbone, effort, data)
        else:
            levels = tuple(np.unique(sigma)[::-1].tolist())
        schedule = GapSchedule(levels, kappa=max(levels, default=1), beta=0)
    if radii is None:
        radii = default_radii or build_radius_grid(schedule.levels[0], SamplingConfig(RunConfig.default_n))
    has_perturbed_features = data.perturbation_mask is None or bool(data.perturbation_mask.any())
    return SchedulePlan(
        schedule,
        filter_certifiable_radii(check_radii(radii), schedule.levels[0], SamplingConfig()),
        needs_calibration=schedule is not sigma and len(schedule.levels) > 1 and has_perturbed_features,
    )


def calibrate_schedule(
    smoothed: Smoothed,
    data: TrainingData,
    result: FitResult,
    radii: tuple[float, ...],
    effort: Effort,
    seed: int,
    progress: bool | None,
) -> Smoothed:
    """Calibrate on the validation rows of `result`, with their most probable true classes."""
    indices = result.split.validation_indices
    labels = result.label_noise.compute_posterior(indices).argmax(1)
    weights = result.split.validation_weights * data.weights.get_row_weights(len(data.labels))[indices]
    return _calibrate(smoothed, data.inputs[indices], labels, weights, radii, effort, seed, progress)


def calibrate_on_device(
    smoothed: Smoothed,
    noise: DeviceNoise,
    inputs: Any,
    labels: np.ndarray,
    radii: tuple[float, ...],
    effort: Effort,
    seed: int,
    progress: bool | None,
) -> Smoothed:
    """Return `smoothed` on the device with `noise`, calibrated on a sample of `inputs` with class indices `labels`."""
    indices, weights = sample_by_class(labels, _MAX_DEVICE_VALIDATION_ROW_COUNT, np.random.default_rng(seed))
    # The fit's radii can exceed the maximum of the levels that it kept.
    with warnings.catch_warnings(action="ignore", category=UncertifiableRadiusWarning):
        on_device = replace_device_noise(smoothed, noise)
        return _calibrate(on_device, inputs[indices], labels[indices], weights, radii, effort, seed, progress)


def _calibrate(
    smoothed: Smoothed,
    inputs: Any,
    labels: Any,
    weights: np.ndarray,
    radii: tuple[float, ...],
    effort: Effort,
    seed: int,
    progress: bool | None,
) -> Smoothed:
    sample_count, level_count = PRESETS[effort].calibration_sample_count, len(smoothed.schedule.levels)
    return smoothed.calibrate(
        inputs,
        labels,
        radii,
        sample_weight=weights,
        max_accuracy_loss=FitConfig.max_table_accuracy_loss if smoothed.pass_sigma else None,
        sample_count=min(sample_count, sample_count * _PRESET_LEVEL_COUNT // level_count),
        seed=seed,
        progress=progress,
    )


def _select_default_levels(
    backbone: str | nn.Module, effort: Effort, data: TrainingData
) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """Return the noise levels, and their target radii unless those are an even grid."""
    input_shape = data.inputs.shape[1:]
    if backbone == TABULAR_BACKBONE:
        indices, _ = sample_by_class(data.labels, _MAX_LEVEL_SELECTION_ROW_COUNT, np.random.default_rng(0))
        is_perturbed = np.ones(input_shape, dtype=bool) if data.perturbation_mask is None else data.perturbation_mask
        return select_noise_levels(data.inputs[indices], data.labels[indices], is_perturbed)
    if is_pretrained(backbone):
        return FitConfig.pretrained_sigmas, None
    return FitConfig.small_input_sigmas if is_small_input(input_shape) else PRESETS[effort].image_sigmas, None
