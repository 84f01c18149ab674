"""Copied rows, as from oversampling or a join. A copy leaks a row's label into its out-of-sample prediction."""

import numpy as np
import pandas as pd

_MAX_COLLISION_RATE = 0.1
_MIN_UNIQUE_ROW_COUNT = 31
# If a larger fraction of the groups of equal rows have conflicting labels, the rows were labeled independently.
_MAX_CONFLICT_RATE = 0.05


def find_unique_rows(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `unique_indices` and `inverse_indices`, as `np.unique` does, for rows with equal features and labels.

    Equal rows stay separate where they are separate evidence: if their labels conflict, if the labels of equal rows
    often do, or if the columns have so few distinct values that independent rows collide.
    """
    all_indices = np.arange(len(labels))
    _, first_indices, group_indices = np.unique(_hash_rows(features), return_index=True, return_inverse=True)
    if not _MIN_UNIQUE_ROW_COUNT <= len(first_indices) < len(labels):
        return all_indices, all_indices
    representatives = first_indices[group_indices]
    has_conflict = np.bincount(group_indices, labels != labels[representatives]) > 0
    if has_conflict[np.bincount(group_indices) > 1].mean() > _MAX_CONFLICT_RATE:
        return all_indices, all_indices
    # Shuffling each column separately gives independent rows with the same marginal distributions.
    shuffled_features = np.random.default_rng(0).permuted(features[first_indices], axis=0)
    if 1 - len(np.unique(_hash_rows(shuffled_features))) / len(first_indices) >= _MAX_COLLISION_RATE:
        return all_indices, all_indices
    return np.unique(np.where(has_conflict[group_indices], all_indices, representatives), return_inverse=True)


def _hash_rows(features: np.ndarray) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(features, copy=False), index=False).to_numpy()
