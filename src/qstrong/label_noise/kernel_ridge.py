"""Out-of-sample predicted probabilities by leave-one-out kernel ridge regression, which has a closed form."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The γ of each RBF kernel exp(−γ·d²), in units of 1 / (mean squared distance between rows).
_RBF_GAMMAS = (0.25, 1.0, 4.0)
_LINEAR_KERNEL_SCALE = 0.04
_RIDGE_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Added to the diagonal of a kernel matrix, relative to its trace, to cover float32 rounding.
_JITTER = 1e-6
_PENALTY_SELECTION_ROW_COUNT = 10_000


class _FeatureMap(NamedTuple):
    """Features whose inner products approximate a kernel. `predict_unlabeled` applies coefficients on them."""

    labeled_features: Tensor
    predict_unlabeled: Callable[[Tensor], Tensor]


def predict_with_kernel_ridge(
    features: Tensor, targets: Tensor, landmark_count: int, fold_indices: np.ndarray
) -> list[Tensor]:
    """Return three sets of (rows, classes) probabilities for one-hot `targets`, on rows in random order.

    The first is the leave-one-out regression with the least squared error, among a linear and several RBF kernels.
    The other two apply linear discriminant analysis to the outputs of the linear and of the best kernel, which needs
    far fewer rows (flexible discriminant analysis, Hastie et al. 1994). Each kernel is a Nyström approximation on the
    first `landmark_count` rows. The rows of `features` after the first `len(targets)` are unlabeled.
    """
    row_count, class_priors = len(targets), targets.mean(0)
    centered_targets = targets - class_priors
    candidates = [
        _predict_leave_one_out(feature_map, centered_targets)
        for feature_map in _iter_feature_maps(features, row_count, landmark_count)
    ]
    best_predictions = min(candidates, key=lambda values: float((values[:row_count] - centered_targets).square().sum()))
    return [
        (best_predictions + class_priors).clamp_min(0),
        _predict_lda_probabilities(candidates[0], targets, fold_indices),
        _predict_lda_probabilities(best_predictions, targets, fold_indices),
    ]


def _iter_feature_maps(features: Tensor, labeled_count: int, landmark_count: int) -> Iterator[_FeatureMap]:
    """Yield the feature map of each kernel, the linear one first."""
    features = features - features[:labeled_count].mean(0)
    inner_products, squared_norms = features @ features[:landmark_count].T, features.square().sum(1)
    mean_squared_distance = 2 * squared_norms[:labeled_count].mean().clamp_min(1e-30)
    linear_scale = _LINEAR_KERNEL_SCALE / mean_squared_distance
    if features.shape[1] <= landmark_count:
        labeled_features, unlabeled_features = (features * linear_scale.sqrt()).tensor_split([labeled_count])
        yield _FeatureMap(labeled_features, unlabeled_features.matmul)
    else:
        yield _compute_nystrom_map(linear_scale * inner_products, labeled_count)
    squared_distances = inner_products.mul_(-2).add_(squared_norms[:, None]).add_(squared_norms[:landmark_count])
    for gamma in _RBF_GAMMAS:
        # The lower limit keeps the products of kernel values from being subnormal, which is slow.
        kernel = (-gamma / mean_squared_distance * squared_distances).clamp_(-30, 0).exp_()
        yield _compute_nystrom_map(kernel, labeled_count)


def _compute_nystrom_map(kernel: Tensor, labeled_count: int) -> _FeatureMap:
    """Return the feature map of a (rows, landmarks) `kernel` whose first rows are the landmarks."""
    landmark_kernel = kernel[: kernel.shape[1]].cpu().double()
    landmark_kernel.diagonal().add_(_JITTER * landmark_kernel.trace() + 1e-12)
    factor, failure_index = torch.linalg.cholesky_ex(landmark_kernel, upper=True)
    if failure_index:
        # Outliers have large norms, whose rounding errors can make the matrix indefinite.
        landmark_kernel.diagonal().sub_(2 * torch.linalg.eigvalsh(landmark_kernel, "U")[0].clamp_max(-1e-6))
        factor = torch.linalg.cholesky(landmark_kernel, upper=True)
    solve = partial(torch.linalg.solve_triangular, factor.to(kernel), upper=True)
    # The unlabeled rows can be many, so their features are never formed.
    return _FeatureMap(
        solve(kernel[:labeled_count], left=False), lambda coefficients: kernel[labeled_count:] @ solve(coefficients)
    )


def _predict_leave_one_out(kernel_map: _FeatureMap, targets: Tensor) -> Tensor:
    """Return the leave-one-out ridge predictions at the penalty with the least squared error."""
    feature_map, predict_unlabeled = kernel_map
    # The decompositions are in float64, on the CPU because MPS lacks that type.
    squared_norms, principal_axes = torch.linalg.eigh((feature_map.T @ feature_map).cpu().double())
    squared_norms, principal_axes = squared_norms.to(feature_map), principal_axes.to(feature_map)
    feature_map = feature_map @ principal_axes
    projections = feature_map.T @ targets
    shrinkages = 1 / (squared_norms.clamp_min(0)[:, None] + squared_norms.new_tensor(_RIDGE_PENALTIES))

    def predict_rows(rows: slice, shrinkages: Tensor) -> Tensor:
        """Return (rows, penalties, classes) predictions."""
        leverages = (feature_map[rows].square() @ shrinkages)[..., None]
        fitted_values = torch.tensordot(feature_map[rows], shrinkages[..., None] * projections[:, None], 1)
        return (fitted_values - leverages * targets[rows, None]) / (1 - leverages)

    rows = slice(_PENALTY_SELECTION_ROW_COUNT)
    squared_errors = (predict_rows(rows, shrinkages) - targets[rows, None]).square().sum((0, 2))
    best_shrinkages = shrinkages[:, squared_errors.argmin(), None]
    coefficients = principal_axes @ (best_shrinkages * projections)
    return torch.cat([predict_rows(slice(None), best_shrinkages)[:, 0], predict_unlabeled(coefficients)])


def _predict_lda_probabilities(points: Tensor, targets: Tensor, fold_indices: np.ndarray) -> Tensor:
    """Return the cross-validated class probabilities of linear discriminant analysis on `points`."""
    row_count = len(targets)
    points, logits = points - points[:row_count].mean(0), torch.empty_like(points)
    # The second term hides the shift of 1 / rows by which leaving a row out of a mean reveals its label.
    ridge_penalty = 0.01 * points[:row_count].square().mean() + 30 / row_count**2
    for fold_index in np.unique(fold_indices):
        is_held_out = torch.from_numpy(fold_indices == fold_index).to(points.device)
        is_train = ~is_held_out[:row_count]
        train_points, train_targets = points[:row_count][is_train], targets[is_train]
        class_sizes = train_targets.sum(0) + 1e-3
        class_means = train_points.T @ train_targets / class_sizes
        covariance = (train_points.T @ train_points - (class_means * class_sizes) @ class_means.T) / len(train_points)
        covariance.diagonal().add_(ridge_penalty)
        coefficients = torch.linalg.solve(covariance, class_means)
        intercepts = class_sizes.log() - (class_means * coefficients).sum(0) / 2
        logits[is_held_out] = points[is_held_out] @ coefficients + intercepts
    return logits.softmax(1)
