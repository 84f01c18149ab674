"""What calibration maximizes: weighted certified accuracy, subject to limits on the loss of accuracy at radius 0."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qstrong.exceptions import InvalidParameterError
from qstrong.smoothing.bounds import FloatArray, IntArray

ClassWeight = Literal["balanced"] | None
# For each input, the number of `CalibrationTarget.radius_grid` values below its radius. 0 is an incorrect prediction.
type RadiusRanks = NDArray[np.unsignedinteger]

# The fraction of its recall at radius 0 that a class may lose. Balanced accuracy alone does not protect a class: a
# large σ that predicts one of two classes everywhere scores 50% at every radius.
_MAX_RECALL_LOSS_FRACTION = 0.5
# A class may always lose this much balanced accuracy, so that chance losses among many small classes reject nothing.
_NEGLIGIBLE_ACCURACY_LOSS = 0.02
_ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class CalibrationTarget:
    """The validated arguments of `Smoothed.calibrate` that define a good schedule."""

    labels: IntArray
    radii: tuple[float, ...]
    sample_weight: FloatArray
    class_weight: ClassWeight
    max_accuracy_loss: float | None

    def __post_init__(self) -> None:
        if not (self.class_weight is None or (isinstance(self.class_weight, str) and self.class_weight == "balanced")):
            raise InvalidParameterError(f"class_weight must be 'balanced' or None, not {self.class_weight!r}.")
        max_loss = self.max_accuracy_loss
        if not (max_loss is None or (isinstance(max_loss, Real) and 0 <= max_loss <= 1)):
            raise InvalidParameterError(f"max_accuracy_loss must be None or a fraction from 0 to 1, not {max_loss!r}.")

    @property
    def radius_grid(self) -> FloatArray:
        """The target radii and 0, in increasing order."""
        return np.unique([0, *self.radii])

    def compute_weights(self, class_weight: ClassWeight) -> FloatArray:
        """Return the inputs' weights, which sum to 1. If `class_weight` is "balanced", each class has an equal sum."""
        weights = self.sample_weight
        if class_weight == "balanced":
            weights = normalize_within_groups(weights, self.labels)
        return weights / weights.sum()

    def compute_input_scores(self, ranks: RadiusRanks) -> FloatArray:
        """Return the fraction of the target radii at which each input is certified."""
        return (ranks - (ranks > 0) * (self.radii[0] > 0)) / len(self.radii)


def normalize_within_groups(weights: FloatArray, groups: IntArray) -> FloatArray:
    """Scale `weights` to a sum of 1 in each group. A group whose weights are all 0 keeps them."""
    totals = np.bincount(groups, weights)[groups]
    return np.divide(weights, totals, out=np.zeros(len(weights)), where=totals > 0)


class Objective:
    """Scores the radius ranks of many schedules at once. `reference_ranks` are those of the smallest noise level."""

    def __init__(self, target: CalibrationTarget, reference_ranks: RadiusRanks) -> None:
        self._target = target
        self._weights = target.compute_weights(target.class_weight).astype(np.float32)
        is_correct, balanced_weights = reference_ranks > 0, target.compute_weights("balanced")

        # Each constraint is a weighted accuracy at radius 0, and the largest loss that it allows.
        constraints = []
        for label in np.flatnonzero(np.bincount(target.labels, balanced_weights) > _NEGLIGIBLE_ACCURACY_LOSS):
            weights = balanced_weights * (target.labels == label)
            max_loss = max(_MAX_RECALL_LOSS_FRACTION * is_correct @ weights, _NEGLIGIBLE_ACCURACY_LOSS)
            constraints.append((weights, max_loss))
        if target.max_accuracy_loss is not None:
            constraints += [
                (weights, target.max_accuracy_loss) for weights in (balanced_weights, target.compute_weights(None))
            ]
        self._accuracy_weights = np.column_stack([self._weights, *(weights for weights, _ in constraints)]).astype(
            np.float32
        )
        self._min_accuracies = np.array(
            [is_correct @ weights - max_loss - _ROUNDING_TOLERANCE for weights, max_loss in constraints]
        )

    def compute_scores(self, ranks: RadiusRanks) -> FloatArray:
        """Return the mean certified accuracy over the last axis of `ranks`, or −∞ where a constraint is violated."""
        rows = ranks.reshape(-1, ranks.shape[-1])
        accuracies = (rows > 0).astype(np.float32) @ self._accuracy_weights
        scores = rows.astype(np.float32) @ self._weights - accuracies[:, 0] * (self._target.radii[0] > 0)
        is_feasible = (accuracies[:, 1:] >= self._min_accuracies).all(1)
        return np.where(is_feasible, scores / len(self._target.radii), -np.inf).reshape(ranks.shape[:-1])
