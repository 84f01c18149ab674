"""Distillation of a table's label-noise predictors into the network, on synthetic rows (Fakoor et al. 2020).

The predictors include tree ensembles, and the noise model has weighted them by their out-of-sample fit. Their
probabilities on rows that the network has not seen keep it from overfitting, with no penalty to tune.
"""

import math

import numpy as np
import torch
from torch import Tensor

from qstrong.label_noise import OutOfSamplePipeline
from qstrong.label_noise.out_of_sample import convert_to_normal_scores
from qstrong.label_noise.trees import interpolate_labels
from qstrong.training.augmentation import Augmenter, NoiseSamples

# A table of n rows gets this many synthetic rows times √n, so one of over 200,000 rows gets none. Such a table is seen
# too few times to be overfitted.
_SYNTHETIC_ROW_FACTOR = 450
_MAX_SYNTHETIC_ELEMENT_COUNT = 3 * 10**7
_MAX_SWAP_PROBABILITY = 0.3
# The fraction of a batch that is synthetic.
_SYNTHETIC_FRACTION = 0.5


def generate_synthetic_rows(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (variants, rows, columns) copies of `table`, with some cells moved toward those of another row."""
    variant_count = min(int(_SYNTHETIC_ROW_FACTOR / math.sqrt(len(table))), _MAX_SYNTHETIC_ELEMENT_COUNT // table.size)
    variants = np.empty((variant_count, *table.shape), dtype=np.float32)
    is_indicator = variant_count > 0 and np.isin(table, (0, 1)).all(0)
    for variant in variants:
        is_moved = rng.random(table.shape, np.float32) < rng.uniform(0, _MAX_SWAP_PROBABILITY, (len(table), 1))
        # A fraction of 1 swaps the cell, as an indicator needs. Half of the other moved cells are interpolated.
        fractions = np.maximum(rng.random(table.shape, np.float32) * 2, is_indicator).clip(max=1)
        variant[:] = table + is_moved * fractions * (rng.permutation(table) - table)
    return variants


def compute_teacher_probs(
    rows: np.ndarray,
    label_noise: OutOfSamplePipeline,
    true_labels: np.ndarray,
    row_weights: np.ndarray,
    rng: np.random.Generator,
) -> Tensor:
    """Return the class probabilities of the synthetic `rows`, which follow the real ones.

    The predictors are smooth, so that they withstand label noise. Fully grown trees on the corrected labels add the
    detail, with the weight that the noise model gave the forest.
    """
    assert label_noise.noise_model is not None
    log_probs, row_count = label_noise.predictions.unlabeled_log_probs, len(row_weights)
    forest_weight = label_noise.noise_model.calibration[: len(log_probs)].softmax(0)[0]
    order = rng.permutation(row_count)
    forest_probs = interpolate_labels(
        convert_to_normal_scores(np.concatenate([rows[order], rows[row_count:]]), row_count),
        true_labels[order],
        label_noise.class_count,
        row_weights[order],
        int(rng.integers(2**31)),
    )
    return label_noise.compute_class_probs(log_probs).lerp(torch.from_numpy(forest_probs).to(log_probs), forest_weight)


def add_synthetic_rows(augmenter: Augmenter, teacher_probs: Tensor, is_row_replaceable: Tensor) -> Augmenter:
    """Replace rows at random by their synthetic variants. `augmenter` indexes the real rows, then each variant's."""
    row_count = len(is_row_replaceable)
    variant_count = len(teacher_probs) // row_count

    def draw_samples(row_indices: Tensor, sample_count: int) -> NoiseSamples:
        is_synthetic = torch.rand_like(row_indices, dtype=torch.float32) < _SYNTHETIC_FRACTION
        is_synthetic &= is_row_replaceable[row_indices]
        synthetic_indices = row_count * torch.randint_like(row_indices, variant_count) + row_indices
        samples = augmenter((row_count + synthetic_indices).where(is_synthetic, row_indices), sample_count)
        return samples._replace(teacher_probs=teacher_probs[synthetic_indices] * is_synthetic[:, None])

    return draw_samples
