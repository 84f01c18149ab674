"""An ensemble of predictors whose probabilities for a row do not depend on that row's label.

The same predictors run at every row count, and the time is linear in it. The constants in this module and in those of
the predictors were chosen on the development tables that docs/benchmarks.md lists.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from qstrong.label_noise.deduplication import find_unique_rows
from qstrong.label_noise.kernel_ridge import predict_with_kernel_ridge
from qstrong.label_noise.trees import predict_with_boosting, predict_with_forest
from qstrong.utils.progress import track_progress

# More rows are divided into random blocks that are predicted separately, which bounds the memory.
_MAX_BLOCK_ROW_COUNT = 200_000
_MAX_BLOCK_ELEMENT_COUNT = 10**8
_BOOSTING_FOLD_COUNT, _LDA_FOLD_COUNT = 3, 10
# Boosting grows a tree per class and iteration, from a histogram per column.
_MAX_BOOSTING_CLASS_COUNT, _MAX_BOOSTING_COLUMN_COUNT = 10, 40
_MAX_LANDMARK_COUNT = 1_000
# Limits on rows × landmarks², to which the time of kernel ridge regression is proportional.
_TABLE_KERNEL_BUDGET, _EMBEDDING_KERNEL_BUDGET = 1.5e9, 5e10
_QUANTILE_COUNT = 256
# About the scale of the other predictors' logits.
_SIMILARITY_LOGIT_STD = 2.0
# Spread evenly over the columns, so that no feature weight is 0. The importances sum to 1.
_IMPORTANCE_SMOOTHING = 0.02
# Added to probabilities before the logarithm, and divided among the classes if there are more than 4. Estimates below
# it are sampling error.
_FREQUENCY_SMOOTHING, _SOFTMAX_SMOOTHING = 0.02, 0.002


class OutOfSamplePredictions(NamedTuple):
    """Log probabilities are (predictors, rows, classes). `feature_weights` has each table column's relevance."""

    log_probs: Tensor
    unlabeled_log_probs: Tensor
    feature_weights: np.ndarray | None


def predict_out_of_sample(
    labels: np.ndarray,
    table: np.ndarray | None,
    embeddings: Sequence[np.ndarray],
    device: torch.device,
    seed: int,
    progress: bool | None = False,
    unlabeled_rows: np.ndarray | None = None,
    train_mask: np.ndarray | None = None,
) -> OutOfSamplePredictions:
    """Predict every row's label from the other rows.

    Args:
        labels: The given labels as class indices.
        table: Encoded columns, whose scales and relevance differ. Trees and kernels run on them.
        embeddings: Feature matrices with meaningful Euclidean distances. Kernels run on each.
        device: Where the kernels run, and the device of the result.
        seed: Seeds the folds, the trees and the landmarks.
        progress: Whether to show a progress bar.
        unlabeled_rows: More rows to predict, with the columns of `table`. They require that `embeddings` is empty.
        train_mask: The rows that the predictors learn from. The default is all rows.
    """
    matrices = [*embeddings] if table is None else [table, *embeddings]
    class_count, rng = int(labels.max()) + 1, np.random.default_rng(seed)
    # The first columns of an embedding are enough to tell rows apart.
    key_columns = matrices[0] if len(matrices) == 1 else np.hstack([matrices[0], *(x[:, :8] for x in matrices[1:])])
    unique_indices, inverse_indices = find_unique_rows(key_columns, labels)
    is_excluded = np.bincount(inverse_indices, train_mask) == 0
    row_width = max(matrix.shape[1] for matrix in matrices)
    block_count = math.ceil(len(unique_indices) / min(_MAX_BLOCK_ROW_COUNT, _MAX_BLOCK_ELEMENT_COUNT // row_width))
    block_indices = _assign_folds(
        labels[unique_indices] + class_count * is_excluded, block_count, rng, len(unique_indices)
    )
    blocks = [rng.permutation(np.flatnonzero(block_indices == index)) for index in range(block_count)]
    # Each predictor learns from its first rows, for which it gets labels.
    blocks = [block[np.argsort(is_excluded[block], kind="stable")] for block in blocks]

    log_probs: Tensor | None = None
    feature_weights = None
    with track_progress("Checking labels", block_count * len(matrices), progress) as advance:
        for block in blocks:
            row_indices = unique_indices[block]
            block_log_probs: list[Tensor] = []
            block_labels = labels[row_indices[~is_excluded[block]]]
            if table is not None:
                extra_rows = [unlabeled_rows] if unlabeled_rows is not None and block is blocks[-1] else []
                block_log_probs, feature_weights = _predict_from_table(
                    np.concatenate([table[row_indices], *extra_rows]), block_labels, class_count, device, rng
                )
                advance(1)
            for embedding in embeddings:
                features = embedding[row_indices]
                block_log_probs += _predict_from_distances(
                    features, block_labels, class_count, _EMBEDDING_KERNEL_BUDGET, device, rng
                )
                block_log_probs.append(_predict_from_class_means(features, block_labels, class_count).to(device))
                advance(1)
            if log_probs is None:
                log_probs = torch.empty(len(block_log_probs), len(unique_indices), class_count, device=device)
            labeled_log_probs, unlabeled_log_probs = torch.stack(block_log_probs).tensor_split([len(block)], dim=1)
            log_probs[:, torch.from_numpy(block)] = labeled_log_probs
    assert log_probs is not None
    log_probs = log_probs if len(unique_indices) == len(labels) else log_probs[:, inverse_indices]
    return OutOfSamplePredictions(log_probs, unlabeled_log_probs.clone(), feature_weights)


def _predict_from_table(
    table: np.ndarray, labels: np.ndarray, class_count: int, device: torch.device, rng: np.random.Generator
) -> tuple[list[Tensor], np.ndarray]:
    """Return the log probabilities of each predictor, and a weight per column with a root mean square of 1."""
    seed, table = int(rng.integers(2**31)), convert_to_normal_scores(table, len(labels))
    forest_probs, importances = predict_with_forest(table, labels, class_count, seed)
    log_probs = [_compute_smoothed_log(torch.from_numpy(forest_probs).to(device), _FREQUENCY_SMOOTHING)]
    if class_count <= _MAX_BOOSTING_CLASS_COUNT:
        columns = np.argsort(-importances, kind="stable")[:_MAX_BOOSTING_COLUMN_COUNT]
        fold_indices = _assign_folds(labels, _BOOSTING_FOLD_COUNT, rng, len(table))
        boosting_probs = predict_with_boosting(table[:, columns], labels, class_count, fold_indices, seed)
        log_probs.append(_compute_smoothed_log(torch.from_numpy(boosting_probs).to(device), _SOFTMAX_SMOOTHING))
    # Irrelevant columns degrade distances, whereas trees ignore them.
    weights = np.sqrt(importances + _IMPORTANCE_SMOOTHING / len(importances))
    weights = (weights / np.sqrt(np.mean(weights**2))).astype(np.float32)
    log_probs += _predict_from_distances(table * weights, labels, class_count, _TABLE_KERNEL_BUDGET, device, rng)
    return log_probs, weights


def _predict_from_distances(
    features: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    kernel_budget: float,
    device: torch.device,
    rng: np.random.Generator,
) -> list[Tensor]:
    landmark_count = min(len(labels), _MAX_LANDMARK_COUNT, math.isqrt(int(kernel_budget / len(labels))))
    regression_probs, *lda_probs = predict_with_kernel_ridge(
        torch.from_numpy(features).to(device),
        one_hot(torch.from_numpy(labels), class_count).float().to(device),
        landmark_count,
        _assign_folds(labels, _LDA_FOLD_COUNT, rng, len(features)),
    )
    return [
        _compute_smoothed_log(regression_probs, _FREQUENCY_SMOOTHING),
        *(_compute_smoothed_log(probabilities, _SOFTMAX_SMOOTHING) for probabilities in lda_probs),
    ]


def _predict_from_class_means(features: np.ndarray, labels: np.ndarray, class_count: int) -> Tensor:
    """Return log probabilities from each row's cosine similarity to the mean of the other rows of each class.

    The other predictors give about 0 to every class but the likeliest few. This one also ranks the unlikely classes.
    """
    directions = normalize(torch.from_numpy(features - features.mean(0)))
    targets = torch.zeros(len(features), class_count)
    targets[: len(labels)] = one_hot(torch.from_numpy(labels), class_count)
    class_sums = targets.T @ directions
    self_products = targets * directions.square().sum(1, keepdim=True)
    inner_products = directions @ class_sums.T
    squared_norms = class_sums.square().sum(1) - 2 * targets * inner_products + self_products
    similarities = (inner_products - self_products) / squared_norms.clamp_min(1e-3).sqrt()
    return (_SIMILARITY_LOGIT_STD * similarities / similarities.std().clamp_min(1e-6)).log_softmax(1)


def _assign_folds(labels: np.ndarray, fold_count: int, rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Return a random fold index for each of `row_count` rows. The first `len(labels)` are stratified by label."""
    order = rng.permutation(len(labels))
    fold_indices = np.arange(row_count) % min(fold_count, len(labels))
    fold_indices[order[np.argsort(labels[order], kind="stable")]] = np.arange(len(labels)) % fold_count
    return fold_indices


def convert_to_normal_scores(table: np.ndarray, row_count: int) -> np.ndarray:
    """Transform each column to about a standard normal distribution, which removes heavy tails.

    The transform is fitted to the first `row_count` rows, which are in random order.
    """
    levels = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    result = np.array(table, dtype=np.float32, order="F")
    for column in result.T:
        minimum, maximum = column[:row_count].min(), column[:row_count].max()
        if np.isin(column[:row_count], [minimum, maximum]).all():
            # An indicator keeps its scale, so that a rare category is not an outlier.
            column[:] = 2 * (column > (minimum + maximum) / 2)
            continue
        quantiles = np.quantile(column[: min(row_count, 20 * _QUANTILE_COUNT)], levels, method="inverted_cdf")
        values, value_indices = np.unique([minimum, *quantiles, maximum], return_inverse=True)
        mean_levels = np.bincount(value_indices, [levels[0] / 4, *levels, 1 - levels[0] / 4]) / np.bincount(
            value_indices
        )
        column[:] = np.interp(column, values, ndtri(mean_levels))
        column /= column[:row_count].std()
    return np.ascontiguousarray(result)


def _compute_smoothed_log(probabilities: Tensor, smoothing: float) -> Tensor:
    return (probabilities + smoothing * min(1, 4 / probabilities.shape[1])).log()
