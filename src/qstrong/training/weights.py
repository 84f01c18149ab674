"""Class and sample weights.

Weighting a class by w multiplies its odds by w at the optimum of the loss. `ClassBalance` obtains the same optimum with
less variance by logit adjustment, which also applies to synthetic rows. So the part of the sample weights that is
common to a class is moved to the class's weight.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from qstrong.exceptions import InvalidParameterError
from qstrong.utils.messages import format_items

# Relative to the largest class weight. It keeps the logarithm of a weight of 0 finite.
_MIN_CLASS_WEIGHT = 1e-6


class TrainingWeights(NamedTuple):
    """`class_weights` has a weight per class, and `sample_weights` a positive weight per row. None is uniform."""

    class_weights: np.ndarray | Literal["balanced"] | None = None
    sample_weights: np.ndarray | None = None

    def get_row_weights(self, row_count: int) -> np.ndarray:
        return np.ones(row_count) if self.sample_weights is None else self.sample_weights

    def sample_train_mask(self, labels: np.ndarray, seed: int) -> np.ndarray | None:
        """Select the rows from which the label check learns, with probabilities in proportion to their weights.

        The heaviest rows of a class, which hold half of its weight, are always selected.
        """
        if self.sample_weights is None:
            return None
        thresholds = np.random.default_rng(seed).random(len(labels))
        for label in np.unique(labels):
            weights = self.sample_weights[labels == label]
            thresholds[labels == label] *= np.quantile(weights, 0.5, weights=weights, method="inverted_cdf")
        return self.sample_weights > thresholds

    def factorize_weights(self, true_labels: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a weight per class, and a weight per row that averages 1 in each class of `true_labels`."""
        row_weights = self.get_row_weights(len(true_labels))
        class_sizes = np.bincount(true_labels, minlength=class_count)
        mean_weights = np.bincount(true_labels, row_weights, class_count) / class_sizes.clip(1)
        mean_weights[class_sizes == 0] = row_weights.mean()
        if isinstance(self.class_weights, str):
            class_weights = 1 / np.where(class_sizes > 0, class_sizes, class_sizes.max())
        else:
            class_weights = mean_weights * (1 if self.class_weights is None else self.class_weights)
        return (class_weights / class_weights.max()).clip(_MIN_CLASS_WEIGHT), row_weights / mean_weights[true_labels]


def convert_class_weight(class_weight: Any, classes: np.ndarray) -> np.ndarray | Literal["balanced"] | None:
    """Validate the estimator's `class_weight`, and convert a mapping to an array in the order of `classes`."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return None if class_weight is None else "balanced"
    if not isinstance(class_weight, Mapping):
        raise InvalidParameterError(
            f"class_weight must be 'balanced', a dict from labels to weights, or None, not {class_weight!r}."
        )
    labels = classes.tolist()
    unknown_labels = [label for label in class_weight if label not in labels]
    # A fold of cross-validation can lack a class, so an unknown label is an error only if a class has no weight.
    if unknown_labels and not all(label in class_weight for label in labels):
        raise InvalidParameterError(
            f"class_weight has {format_items(unknown_labels, 5)}, but the classes are {format_items(labels, 10)}."
        )
    weights = [class_weight.get(label, 1) for label in labels]
    if not (all(isinstance(weight, Real) and 0 <= float(weight) < np.inf for weight in weights) and any(weights)):
        raise InvalidParameterError(
            f"class_weight must hold finite numbers of at least 0, not all 0, not {class_weight!r}."
        )
    return np.array(weights, dtype=float)
