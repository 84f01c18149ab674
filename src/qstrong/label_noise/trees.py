"""Predicted probabilities from tree ensembles. Their sizes vary smoothly with the row count.

The rows of `features` after the first `len(labels)` are unlabeled. They are predicted, but not trained on.
"""

import math

import numpy as np
import torch
lazy from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier

# The rows on which the forest's trees are grown, in total. It bounds the time that growing them takes.
_FOREST_ROW_BUDGET = 400_000
_MIN_TREE_COUNT, _MAX_TREE_COUNT = 24, 128
_MAX_INTERPOLATION_TREE_COUNT = 32
_MAX_SPLIT_CANDIDATE_COUNT = 16
_BOOSTING_ITERATION_COUNT = 40


def predict_with_forest(
    features: np.ndarray, labels: np.ndarray, class_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-bag probabilities of extremely randomized trees, and their feature importances.

    A row's prediction averages over the trees that were grown without it. Each contributes the label frequencies of
    all the other rows in the row's leaf, so trees that are grown on a small sample still use every label.
    """
    row_count = len(labels)
    sample_size = math.ceil(min(0.7 * row_count, 3_000 + 0.15 * row_count))
    forest = ExtraTreesClassifier(
        int(np.clip(_FOREST_ROW_BUDGET / sample_size, _MIN_TREE_COUNT, _MAX_TREE_COUNT)),
        min_samples_leaf=min(3, math.ceil(row_count / 50)),
        max_features=_compute_split_candidate_count(features.shape[1]),
        bootstrap=True,
        max_samples=sample_size,
        n_jobs=torch.get_num_threads(),
        random_state=seed,
    ).fit(features[:row_count], labels)
    one_hot_labels = np.eye(class_count, dtype=np.float32)[labels]
    frequency_sums = np.zeros((len(features), class_count), dtype=np.float32)
    for leaves, sampled_indices in zip(forest.apply(features).T, forest.estimators_samples_, strict=True):
        node_count = leaves.max() + 1
        label_counts = np.bincount(leaves[:row_count] * class_count + labels, minlength=node_count * class_count)
        other_counts = label_counts.reshape(-1, class_count).astype(np.float32).take(leaves, 0)
        other_counts[:row_count] -= one_hot_labels
        other_counts[sampled_indices] = 0
        frequency_sums += other_counts / (other_counts @ np.ones((class_count, 1), np.float32)).clip(1)
    return frequency_sums / frequency_sums.sum(1, keepdims=True).clip(1e-6), forest.feature_importances_


def predict_with_boosting(
    features: np.ndarray, labels: np.ndarray, class_count: int, fold_indices: np.ndarray, seed: int
) -> np.ndarray:
    """Return the cross-validated probabilities of gradient-boosted trees. `fold_indices` has each row's fold.

    An unlabeled row is predicted by the model of its fold.
    """
    model = HistGradientBoostingClassifier(
        learning_rate=0.15,
        max_iter=_BOOSTING_ITERATION_COUNT,
        max_leaf_nodes=int(np.clip(math.sqrt(len(labels)) / 7, 4, 63)),
        l2_regularization=5.0,
        max_features=0.5,
        early_stopping=False,
        random_state=seed,
    )
    pred_probs = np.zeros((len(features), class_count), dtype=np.float32)
    for fold_index in np.unique(fold_indices):
        is_held_out = fold_indices == fold_index
        train_indices = np.flatnonzero(~is_held_out[: len(labels)])
        model.fit(features[train_indices], labels[train_indices])
        fold_probs = model.predict_proba(features[is_held_out])
        pred_probs[np.ix_(is_held_out, model.classes_)] = fold_probs[:, : len(model.classes_)]
    return pred_probs


def interpolate_labels(
    features: np.ndarray, labels: np.ndarray, class_count: int, row_weights: np.ndarray, seed: int
) -> np.ndarray:
    """Return the unlabeled rows' probabilities from fully grown trees, which fit every one of `labels`."""
    row_count = len(labels)
    forest = ExtraTreesClassifier(
        int(np.clip(_FOREST_ROW_BUDGET / row_count, 1, _MAX_INTERPOLATION_TREE_COUNT)),
        max_features=_compute_split_candidate_count(features.shape[1]),
        n_jobs=torch.get_num_threads(),
        random_state=seed,
    ).fit(features[:row_count], labels, row_weights)
    pred_probs = np.zeros((len(features) - row_count, class_count), dtype=np.float32)
    # One thread adds the trees' probabilities in a fixed order, which makes the result reproducible.
    pred_probs[:, forest.classes_] = forest.set_params(n_jobs=1).predict_proba(features[row_count:])
    return pred_probs


def _compute_split_candidate_count(column_count: int) -> int:
    return max(min(column_count // 3 + 2, column_count, _MAX_SPLIT_CANDIDATE_COUNT), math.isqrt(column_count))
