"""The result of certifying a batch of inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from qstrong.config import FEATURE_BOUND_SUFFIX, SamplingConfig
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.smoothing.bounds import compute_max_level_radii
from qstrong.smoothing.certified_accuracy import compute_certified_accuracy
from qstrong.smoothing.input_validation import convert_to_labels
from qstrong.smoothing.schedule import GapSchedule
from qstrong.smoothing.target_radii import check_radii, convert_to_radii, filter_certifiable_radii

ABSTAIN = -1
# `to_frame` omits the per-feature bounds of a table with more numeric columns.
_MAX_FEATURE_BOUND_COLUMNS = 100


@dataclass(frozen=True, eq=False)
class Certificates:
    """The predictions of a smoothed classifier and their certified radii, as `certify` returns them.

    For each input, with probability at least 1 − α, either the result is an abstention or the smoothed classifier
    predicts `prediction` at every point whose ℓ₂ distance from the input is less than `radius`.

    Attributes:
        label: The predicted class index, or −1 on abstention. In a certificates file, the column `label` holds the
            ground truth instead.
        radius: The certified radius in `units`, or 0 on abstention.
        sigma: The noise level that the selection sample chose.
        samples: The number of noise samples drawn, over all levels and including the selection sample.
        classes: The class label of each class index.
        schedule: The noise levels, thresholds and gate of the smoothed classifier.
        sampling: The `n` and `alpha` of the call.
        radii: The target radii of early stopping, or None for fixed-sample certification. An early-stopped radius is
            a valid but loose lower bound, so do not average it or rank by it.
        units: A description of the units of `radius`.
        held_fixed: The table columns whose category, or whose missing-value indicator, the radius does not cover.
        column_scales: For a table, the change in each numeric column, in its original units, per unit of radius.
        index: The row index of the input, if it had one. For a `Dataset`, each input's index in it.
        y: The ground-truth label of each input, if `certify` read them from a `Dataset` or `DataLoader`.
        device_noise: A description of the modeled quantum device that is part of the certified classifier, or None.

    Examples:
        >>> import torch
        >>> from qstrong import Smoothed
        >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
        >>> certificates = smoothed.certify(torch.tensor([[0.8], [-0.3], [0.0]]), seed=0)
        >>> certificates.prediction.tolist()
        [1, 0, None]
        >>> certificates.radius.round(1).tolist()
        [0.8, 0.3, 0.0]
    """

    label: NDArray[np.int64]
    radius: NDArray[np.float64]
    sigma: NDArray[np.float64]
    samples: NDArray[np.int64]
    classes: NDArray[Any] = field(repr=False)
    schedule: GapSchedule
    sampling: SamplingConfig
    radii: tuple[float, ...] | None
    units: str = "the input's own units"
    held_fixed: tuple[str, ...] = ()
    column_scales: dict[str, float] = field(default_factory=dict, repr=False)
    index: Any = field(default=None, repr=False)
    y: NDArray[Any] | None = field(default=None, repr=False)
    device_noise: str | None = None

    def __len__(self) -> int:
        return len(self.label)

    @property
    def abstained(self) -> NDArray[np.bool_]:
        """Whether each input has no certificate, because its radius bound was not positive."""
        return self.label == ABSTAIN

    @property
    def prediction(self) -> NDArray[np.object_]:
        """The predicted label from `classes`, or None on abstention."""
        prediction = _convert_to_object_array(self.classes)[self.label]
        prediction[self.abstained] = None
        return prediction

    @property
    def reach(self) -> float:
        """The maximum certifiable radius, the largest σ·(Φ⁻¹(α^(1/n)) − Φ⁻¹(τ)) of any noise level."""
        return float(compute_max_level_radii(self.schedule, self.sampling.n, self.sampling.alpha).max())

    def correct(self, y: Any = None) -> NDArray[np.bool_]:
        """Compare the predictions with the ground truth.

        Args:
            y: One label per input, of the same type as `classes`. The default is `self.y`.

        Returns:
            Whether each prediction equals its label. An abstention is incorrect.

        Raises:
            InvalidDataError: If there are no labels, `y` has the wrong shape, or only one of `y` and `classes` holds
                strings.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> smoothed.certify([[0.8], [-0.3]], seed=0).correct([1, 1]).tolist()
            [True, False]
        """
        if y is None and self.y is None:
            raise InvalidDataError("The certified inputs had no labels, so y must give one for each input.")
        labels = convert_to_labels(self.y if y is None else y, len(self))
        check_label_type(labels.tolist(), self.classes)
        return self._compare_predictions(labels)

    def accuracy(self, y: Any = None, radii: Iterable[float] | None = None) -> NDArray[np.float64]:
        """Compute the certified accuracy.

        Args:
            y: One label per input. The default is `self.y`.
            radii: The radii at which to compute it. The default is `self.radii`, or 0 without early stopping.

        Returns:
            For each radius, the fraction of all inputs that are predicted correctly with at least that radius.

        Raises:
            InvalidParameterError: If sampling stopped early and a radius is not in `self.radii`, or if no radius is
                certifiable.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> smoothed.certify([[0.8], [-0.3]], seed=0).accuracy([1, 0], radii=[0, 0.5, 1]).tolist()
            [1.0, 0.5, 0.0]
        """
        requested_radii = convert_to_radii((self.radii or (0.0,)) if radii is None else radii)
        filter_certifiable_radii(check_radii(requested_radii), self.schedule, self.sampling)
        if self.radii is not None and not np.isclose(requested_radii[..., None], self.radii).any(-1).all():
            raise InvalidParameterError(
                f"Sampling stopped early for the target radii {list(self.radii)}, so the certified accuracy at other "
                "radii would be underestimated. Include them in certify(radii=), or omit that argument."
            )
        return compute_certified_accuracy(self.radius, self.correct(y), requested_radii)

    def get_feature_bounds(self) -> dict[str, NDArray[np.float64]]:
        """Return, for each numeric column, the certified change of that column alone, in its original units."""
        return {name: self.radius * scale for name, scale in self.column_scales.items()}

    def to_frame(self) -> pd.DataFrame:
        """Convert the certificates to a table.

        Returns:
            One row per input, with its result and the settings of the call, and `label` and `correct` if `y` is set.
            For tabular inputs with at most 100 numeric columns, the per-feature bounds follow.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> frame = smoothed.certify([[0.8], [-0.3]], seed=0).to_frame()
            >>> frame[["prediction", "radius", "abstained"]].round(1)
              prediction  radius  abstained
            0          1     0.8      False
            1          0     0.3      False
        """
        columns = {name: getattr(self, name) for name in ("prediction", "radius", "abstained", "sigma", "samples")}
        columns |= {"units": self.units, "n": self.sampling.n, "alpha": self.sampling.alpha, "reach": self.reach}
        columns["stopped_early_for"] = " ".join(map(repr, self.radii or ()))
        if self.device_noise is not None:
            columns["device_noise"] = self.device_noise
        if self.held_fixed:
            columns["held_fixed"] = ", ".join(
                f"whether {name} is empty" if name in self.column_scales else name for name in self.held_fixed
            )
        if len(self.column_scales) <= _MAX_FEATURE_BOUND_COLUMNS:
            columns |= {name + FEATURE_BOUND_SUFFIX: bound for name, bound in self.get_feature_bounds().items()}
        frame = pd.DataFrame({**columns, "prediction": pd.array(self.prediction, dtype=object)}, index=self.index)
        if self.y is not None:
            frame.insert(0, "label", self.y)
            frame.insert(2, "correct", self._compare_predictions(self.y))
        return frame

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which must come from one classifier with the same settings. Drops `index` and `y`."""
        names = ("label", "radius", "sigma", "samples")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **arrays, index=None, y=None)

    def _compare_predictions(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        return (self.prediction == _convert_to_object_array(labels)) & ~self.abstained


def check_label_type(labels: list[Any], classes: NDArray[Any]) -> None:
    """Raise if no label can equal a class, because only one of `labels` and `classes` holds strings."""
    class_values = classes.tolist()
    if {isinstance(label, str) for label in labels}.isdisjoint(isinstance(label, str) for label in class_values):
        raise InvalidDataError(
            f"y holds labels such as {labels[0]!r}, but the classes have another type: {class_values[0]!r}."
        )


def _convert_to_object_array(labels: NDArray[Any]) -> NDArray[np.object_]:
    # astype(object) would convert nanosecond datetimes to integers.
    return np.array(list(labels), dtype=object) if labels.dtype.kind in "mM" else labels.astype(object)
