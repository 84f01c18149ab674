"""The candidate gates, and the class counts of the calibration samples under each."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qstrong.smoothing.bounds import IntArray
from qstrong.smoothing.outputs import SamplePredictions

# With β = −8 the limit on the gap is almost the same at every level. With β = −1 it is proportional to σ.
_BETAS = (-8.0, -2.0, -1.0, 1.0)
# The fractions of one level's noise samples that the candidate gates reject.
_REJECTION_RATES = np.array([0.03, 0.1, 0.2, 0.35, 0.5, 0.7])
# Keeps a limit off the sampled gaps, where rounding would decide whether they pass.
_LIMIT_FACTOR = 1 + 1e-5
_MAX_QUANTILE_SAMPLE_COUNT = 20_000


class Gate(NamedTuple):
    """The parameters κ and β of a `GapSchedule`."""

    kappa: float
    beta: float


class LevelCounts(NamedTuple):
    """The counts of each input's label and runner-up class at one noise level, both of shape (1 + gates, inputs).

    The first row counts every sample, as a last level does. The runner-up is the most frequent other class in that row.
    """

    label_counts: IntArray
    runner_up_counts: IntArray


def list_candidate_gates(predictions_by_sigma: dict[float, SamplePredictions]) -> list[Gate]:
    """Return the gate that passes every valid gap, then gates at quantiles of the gaps of each level but the last."""
    sigmas = sorted(predictions_by_sigma, reverse=True)
    gates = [Gate(sigmas[0], 0.0)]
    for sigma in sigmas[:-1]:
        gaps = predictions_by_sigma[sigma].gaps
        gaps = gaps[:, : math.ceil(_MAX_QUANTILE_SAMPLE_COUNT / len(gaps))]
        positive_gaps = gaps[gaps.isfinite() & (gaps > 0)].double().numpy()
        for beta in _BETAS if len(positive_gaps) else ():
            quantiles = np.quantile(positive_gaps, _REJECTION_RATES if beta < 0 else 1 - _REJECTION_RATES)
            with np.errstate(over="ignore", under="ignore"):
                kappas = sigma * (np.unique(quantiles) * _LIMIT_FACTOR) ** beta
            gates += [Gate(kappa, beta) for kappa in kappas.tolist() if 0 < kappa < math.inf]
    return gates


def count_gated_samples(
    predictions: SamplePredictions, labels: IntArray, class_count: int, sigma: float, gates: list[Gate]
) -> LevelCounts:
    """Count the samples of the level `sigma` that pass each of `gates`, as `GapSchedule.passes_gate` would."""
    class_indices, label_indices = predictions.class_indices, torch.from_numpy(labels)[:, None]
    class_counts = class_indices.new_zeros(len(labels), class_count + 1)
    class_counts.scatter_add_(1, class_indices, class_indices.new_ones(1).expand_as(class_indices))
    runner_up_indices = class_counts.scatter(1, label_indices, -1)[:, :class_count].argmax(1, keepdim=True)
    return LevelCounts(
        _count_passing_samples(class_indices == label_indices, predictions.gaps, sigma, gates),
        _count_passing_samples(class_indices == runner_up_indices, predictions.gaps, sigma, gates),
    )


def _count_passing_samples(is_class: Tensor, gaps: Tensor, sigma: float, gates: list[Gate]) -> IntArray:
    """Return the count of `is_class` without a gate and under each gate, by binary search in each input's gaps."""
    kappas, betas = np.array(gates).T
    # κ·Δ^(−β) ≥ σ is a lower limit on Δ if β < 0, and an upper limit if β > 0. The gate with β = 0 has neither.
    limits = np.where(betas == 0, 0, (kappas / sigma) ** (1 / np.where(betas == 0, 1, betas)))
    is_valid = is_class & gaps.isfinite() & (gaps >= 0)
    sorted_gaps = np.sort(gaps.where(is_valid, torch.inf).numpy(), axis=1)
    below_counts = np.stack([np.searchsorted(input_gaps, limits) for input_gaps in sorted_gaps], axis=1)
    passing_counts = np.where(betas[:, None] > 0, below_counts, is_valid.sum(1).numpy() - below_counts)
    return np.vstack([is_class.sum(1).numpy(), passing_counts])
