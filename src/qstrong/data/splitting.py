"""Stratified train/test splits."""

from dataclasses import replace
from typing import Any

import numpy as np

from qstrong.config import RunConfig
from qstrong.data.dataset import Dataset
from qstrong.data.labels import check_row_fraction, encode_labels, find_missing_labels, match_labels_to_classes
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items


def split_stratified(
    labels: np.ndarray, test_fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split rows at random, holding out the same fraction of each class. Every class keeps a training row.

    Args:
        labels: Each row's label or class index.
        test_fraction: The fraction of the rows to hold out, from 0 to 1.
        rng: The random number generator.

    Returns:
        The sorted indices of the training rows, and those of the test rows.

    Raises:
        InvalidParameterError: `test_fraction` is outside [0, 1].

    Examples:
        >>> import numpy as np
        >>> labels = np.repeat([0, 1], [80, 20])
        >>> train_indices, test_indices = split_stratified(labels, 0.25, np.random.default_rng(0))
        >>> np.bincount(labels[test_indices]).tolist()
        [20, 5]
    """
    check_row_fraction(test_fraction)
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    row_count = len(class_indices)
    test_counts = np.minimum(np.floor(test_fraction * class_sizes).astype(int), class_sizes - 1)
    # Rounding each class down could leave the test set empty, so the largest remainder method completes the total.
    remainder_order = np.lexsort((rng.random(len(class_sizes)), test_counts - test_fraction * class_sizes))
    eligible_classes = remainder_order[(test_counts < class_sizes - 1)[remainder_order]]
    test_counts[eligible_classes[: max(0, round(test_fraction * row_count) - test_counts.sum())]] += 1

    permutation = rng.permutation(row_count)
    class_order = permutation[np.argsort(class_indices[permutation], kind="stable")]
    is_test = np.arange(row_count) < np.repeat(np.cumsum(class_sizes) - class_sizes + test_counts, class_sizes)
    return np.sort(class_order[~is_test]), np.sort(class_order[is_test])


def split_train_test(dataset: Dataset, rng: np.random.Generator, strata: Any = None) -> tuple[Dataset, Dataset]:
    """Return the dataset's predefined splits, or else a stratified split.

    The stratified test set has 30% of the rows, and at most 10,000. In a predefined test set, a label that matches a
    training class takes its spelling and type.

    Args:
        dataset: Labeled data.
        rng: The random number generator. It is not used if `dataset.test` is set.
        strata: The labels to stratify by, instead of `dataset.y`.

    Returns:
        The training set and the test set.

    Raises:
        InvalidDataError: The labels are invalid, no test label is a training class, or there are too few rows to hold
            any out.

    Examples:
        >>> import numpy as np
        >>> from qstrong.data import load_training_data
        >>> train, test = split_train_test(load_training_data("digits"), np.random.default_rng(0))
        >>> len(train), len(test)
        (1258, 539)
    """
    if dataset.test is not None:
        return dataset, _match_test_labels(dataset.test, encode_labels(dataset.y)[0])
    test_fraction = min(RunConfig.test_fraction, RunConfig.max_test_rows / len(dataset))
    class_indices = encode_labels(dataset.y if strata is None else strata)[1]
    train_indices, test_indices = split_stratified(class_indices, test_fraction, rng)
    if not len(test_indices):
        raise InvalidDataError(f"{len(dataset)} rows leave none to test on. Provide at least two examples of a class.")
    return dataset.take(train_indices), dataset.take(test_indices)


def _match_test_labels(test_set: Dataset, classes: np.ndarray) -> Dataset:
    labels = match_labels_to_classes(test_set.y, classes)
    if labels is None:
        return test_set
    if len(missing_indices := find_missing_labels(labels)):
        raise InvalidDataError(
            f"The label is missing (empty or NaN) in row {test_set.rows[missing_indices[0]]} of the test split. "
            "Fill it in or remove the row."
        )
    unique_labels = dict.fromkeys(labels.tolist())
    if unique_labels.keys().isdisjoint(classes.tolist()):
        raise InvalidDataError(
            f"The test split has the labels {format_items(unique_labels, 5)}, and none is among the training classes "
            f"{format_items(classes, 5)}. Use the same class names in both splits."
        )
    return replace(test_set, y=labels)
