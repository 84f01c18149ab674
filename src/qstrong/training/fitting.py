"""Fitting a `QStrongNetwork`: connects augmentation and the label-noise pipeline to the training loop."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from qstrong.config import PRESETS, FitConfig, TrainingConfig
from qstrong.label_noise import LabelNoisePipeline, NetworkPipeline, OutOfSamplePipeline
from qstrong.models import QStrongNetwork, TabularBackbone, is_small_input
from qstrong.smoothing.input_validation import check_float32_resolution, convert_to_batch
from qstrong.training.augmentation import (
    MAX_JITTERED_CLASS_SIZE,
    Augmenter,
    add_rare_class_jitter,
    build_feature_augmenter,
    build_noise_augmenter,
)
from qstrong.training.checkpoint import Checkpoint
from qstrong.training.distillation import add_synthetic_rows, compute_teacher_probs, generate_synthetic_rows
from qstrong.training.loop import train_network
from qstrong.training.validation_split import ValidationSplit, split_proportionally, split_with_oversampling
from qstrong.training.weights import TrainingWeights
from qstrong.utils.subsampling import sample_row_indices

_MAX_EMBEDDING_FIT_ROW_COUNT = 10_000
# Training rows at σ = 0, as in `predict`, per row with noise.
_NOISELESS_RATIO = 2


class TrainingData(NamedTuple):
    """Encoded `inputs` and their class indices. Noise is added where `perturbation_mask` is true or None."""

    inputs: Any
    labels: np.ndarray
    verified_mask: np.ndarray
    weights: TrainingWeights
    perturbation_mask: np.ndarray | None


class FitResult(NamedTuple):
    """`label_noise` covers all the rows, including the validation rows."""

    history: pd.DataFrame
    label_noise: LabelNoisePipeline
    split: ValidationSplit


class _TrainingPlan(NamedTuple):
    augmenter: Augmenter
    label_noise: LabelNoisePipeline
    split: ValidationSplit


def fit_network(
    network: QStrongNetwork,
    data: TrainingData,
    sigmas: tuple[float, ...],
    config: TrainingConfig,
    checkpoint: Checkpoint,
    *,
    needs_validation: bool,
    progress: bool | None,
) -> FitResult:
    """Train `network` in place at the noise levels `sigmas`, the largest first."""
    max_validation_fraction = PRESETS[config.effort].max_validation_rows / len(data.labels)
    validation_fraction = needs_validation * min(FitConfig.validation_fraction, max_validation_fraction)
    build_plan = _plan_tabular_training if isinstance(network.backbone, TabularBackbone) else _plan_training
    plan = build_plan(network, data, sigmas, config, validation_fraction, checkpoint.seed, progress)
    encoder, trainable_network = network.split_frozen_encoder()
    is_adversarial = encoder is None and not is_small_input(data.inputs.shape[1:])
    history = train_network(
        trainable_network,
        plan.augmenter,
        plan.label_noise,
        plan.split.train_indices,
        config,
        checkpoint,
        weights=data.weights,
        progress=progress,
        adversarial_epsilon=is_adversarial * PRESETS[config.effort].adversarial_epsilon_ratio * sigmas[0],
    )
    network.eval()
    return FitResult(history, plan.label_noise, plan.split)


def _plan_training(
    network: QStrongNetwork,
    data: TrainingData,
    sigmas: tuple[float, ...],
    config: TrainingConfig,
    validation_fraction: float,
    seed: int,
    progress: bool | None,
) -> _TrainingPlan:
    """Plan the training of a network that does not read σ."""
    inputs, labels, verified_mask, _, perturbation_mask = data
    device = next(network.parameters()).device
    split = split_proportionally(labels, validation_fraction, np.random.default_rng(seed))
    _check_validation_rows(data, split.validation_indices, sigmas)

    encoder, _ = network.split_frozen_encoder()
    is_table = inputs.ndim == 2
    if encoder is None:
        augmenter = build_noise_augmenter(inputs, sigmas, perturbation_mask, config.augmentation, device)
    else:
        augmenter, inputs = build_feature_augmenter(encoder, inputs, sigmas, progress)
    if is_table:
        augmenter = add_rare_class_jitter(augmenter, labels, perturbation_mask, device)
    label_noise: LabelNoisePipeline
    if is_small_input(inputs.shape[1:]):
        matrix = np.asarray(inputs).reshape(len(labels), -1)
        table, embeddings = (matrix, []) if is_table else (None, [matrix])
        label_noise = _check_labels(data, table, embeddings, device, seed, progress)
    else:
        label_noise = NetworkPipeline(inputs, labels, device, verified_mask)
    return _TrainingPlan(augmenter, label_noise, split)


def _plan_tabular_training(
    network: QStrongNetwork,
    data: TrainingData,
    sigmas: tuple[float, ...],
    config: TrainingConfig,
    validation_fraction: float,
    seed: int,
    progress: bool | None,
) -> _TrainingPlan:
    """Fit the embedding of the tabular backbone, and plan its training."""
    table, perturbation_mask = np.asarray(data.inputs), data.perturbation_mask
    device, rng = next(network.parameters()).device, np.random.default_rng([seed, 1])
    row_count, column_count = table.shape
    variants = generate_synthetic_rows(table, rng) if config.loss == "adaptive" else table[None][:0]
    rows = np.concatenate([table, *variants]) if len(variants) else table
    label_noise = _check_labels(data, table, [], device, seed, progress, unlabeled_rows=rows[row_count:])
    # Under label noise, most of the rows with a rare class's label can belong to other classes.
    true_labels = label_noise.estimate_true_labels()
    assert isinstance(network.backbone, TabularBackbone) and label_noise.predictions.feature_weights is not None
    network.backbone.embedding.fit(
        table[sample_row_indices(row_count, _MAX_EMBEDDING_FIT_ROW_COUNT, rng)],
        label_noise.predictions.feature_weights,
        np.ones(column_count, dtype=bool) if perturbation_mask is None else perturbation_mask,
    )

    split = split_with_oversampling(true_labels, validation_fraction, rng)
    _check_validation_rows(data, split.validation_indices, sigmas)

    training_sigmas = (*sigmas, *[0.0] * _NOISELESS_RATIO * len(sigmas))
    augmenter = build_noise_augmenter(rows, training_sigmas, perturbation_mask, "none", device)
    # Trees draw the boundary of a very small class too tightly. Its rows are jittered instead.
    is_class_large = torch.from_numpy(np.bincount(true_labels)[true_labels] >= MAX_JITTERED_CLASS_SIZE).to(device)
    is_distilled = label_noise.is_row_uncertain & is_class_large
    if len(variants) and is_distilled.any():
        row_weights = data.weights.get_row_weights(row_count)
        teacher_probs = compute_teacher_probs(rows, label_noise, true_labels, row_weights, rng)
        augmenter = add_synthetic_rows(augmenter, teacher_probs, is_distilled)
    augmenter = add_rare_class_jitter(augmenter, true_labels, perturbation_mask, device)
    return _TrainingPlan(augmenter, label_noise, split)


def _check_labels(
    data: TrainingData,
    table: np.ndarray | None,
    embeddings: list[np.ndarray],
    device: torch.device,
    seed: int,
    progress: bool | None,
    unlabeled_rows: np.ndarray | None = None,
) -> OutOfSamplePipeline:
    return OutOfSamplePipeline(
        data.labels,
        table,
        embeddings,
        device,
        verified_mask=data.verified_mask,
        seed=seed,
        progress=progress,
        unlabeled_rows=unlabeled_rows,
        train_mask=data.weights.sample_train_mask(data.labels, seed),
    )


def _check_validation_rows(data: TrainingData, validation_indices: np.ndarray, sigmas: tuple[float, ...]) -> None:
    """Raise before training the error that calibration would raise after it."""
    if len(validation_indices):
        mask = None if data.perturbation_mask is None else torch.tensor(data.perturbation_mask)
        check_float32_resolution(convert_to_batch(data.inputs[validation_indices]), sigmas[-1], mask)
