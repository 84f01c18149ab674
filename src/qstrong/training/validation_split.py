"""The rows that are held out for calibration."""

from typing import NamedTuple

import numpy as np

from qstrong.data import split_stratified
from qstrong.data.class_sampling import draw_class_ranks

# Calibration needs about 25 rows of a class. Many classes share this total, as each then matters less.
_TARGET_ROWS_PER_CLASS, _MAX_TARGET_ROW_COUNT = 50, 400
_MAX_CLASS_FRACTION = 0.2


class ValidationSplit(NamedTuple):
    """A validation row's weight is proportional to the number of rows that it stands for."""

    train_indices: np.ndarray
    validation_indices: np.ndarray
    validation_weights: np.ndarray


def split_proportionally(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> ValidationSplit:
    """Hold out `fraction` of each class."""
    train_indices, validation_indices = split_stratified(labels, fraction, rng)
    return ValidationSplit(train_indices, validation_indices, np.ones(len(validation_indices)))


def split_with_oversampling(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> ValidationSplit:
    """Hold out `fraction` of each class, but up to a fifth of a small one. A `fraction` of 0 holds out nothing.

    Calibrating on training rows instead gives smaller radii, because the smallest noise level reproduces their labels.
    A class that is too small to hold out a row is in both splits, or else calibration could erase it unnoticed.
    """
    class_sizes = np.bincount(labels)
    min_count = min(_TARGET_ROWS_PER_CLASS, _MAX_TARGET_ROW_COUNT // len(class_sizes))
    if not (fraction and min_count):
        return split_proportionally(labels, fraction, rng)
    counts = np.maximum(np.round(fraction * class_sizes), min_count).clip(max=_MAX_CLASS_FRACTION * class_sizes)
    held_out_counts = counts.astype(int)
    validation_counts = np.where(held_out_counts, held_out_counts, class_sizes)
    ranks = draw_class_ranks(labels, rng)
    validation_indices = np.flatnonzero(ranks < validation_counts[labels])
    weights = (class_sizes / validation_counts.clip(1))[labels[validation_indices]]
    return ValidationSplit(np.flatnonzero(ranks >= held_out_counts[labels]), validation_indices, weights)
