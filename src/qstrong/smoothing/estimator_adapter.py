"""Base classifiers with scikit-learn's interface: `predict` and `classes_`."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy import pandas as pd

from qstrong.exceptions import InvalidDataError, InvalidParameterError, UnsupportedModelError
from qstrong.utils.messages import format_items


class Estimator(Protocol):
    """A fitted classifier whose `predict` maps a batch to labels from `classes_`."""

    classes_: Any

    def predict(self, X: Any, /) -> Any: ...


def is_estimator(model: Any) -> bool:
    """Return whether `model` is run through `predict`. A callable is called instead, even if it has that method."""
    return not callable(model) and callable(getattr(model, "predict", None))


def check_estimator(estimator: Estimator, pass_sigma: bool, precision: str) -> None:
    """Raise unless `estimator` is a fitted classifier, and the options of `Smoothed` apply to one."""
    _get_classes(estimator)
    if pass_sigma or precision != "float32":
        raise InvalidParameterError(
            "An estimator is run through predict(x), so pass_sigma must be False and precision 'float32', not "
            f"{pass_sigma} and {precision!r}."
        )


def check_feature_names(estimator: Estimator, x: Any) -> None:
    """Raise if `x` has column names other than those of `fit`, or in another order. Sampling drops the names."""
    expected, actual = getattr(estimator, "feature_names_in_", None), getattr(x, "columns", None)
    if expected is not None and actual is not None and list(expected) != list(actual):
        raise InvalidDataError(
            f"x has the columns {format_items(actual)}, but the model was fitted on {format_items(expected)}. "
            "Select those columns, in that order."
        )


class EstimatorAdapter:
    """A function from a batch to the one-hot encoding of `estimator.predict`.

    It never uses `predict_proba`, whose argmax can differ from the prediction, as in a classifier with a threshold.
    """

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.classes = estimator, _get_classes(estimator)

    def __call__(self, batch: Tensor) -> Tensor:
        label_dtype = object if self.classes.dtype == object else None
        predictions = np.asarray(self.estimator.predict(self._convert_batch(batch)), label_dtype)
        if predictions.shape not in ((len(batch),), (len(batch), 1)):
            raise UnsupportedModelError(
                f"For {len(batch)} inputs, predict must return {len(batch)} labels, not shape {predictions.shape}."
            )
        class_indices = pd.Index(self.classes).get_indexer(predictions.ravel())
        if (class_indices < 0).any():
            raise UnsupportedModelError(
                f"predict returned {predictions.ravel().tolist()[class_indices.argmin()]!r}, which is not in classes_: "
                f"{format_items(self.classes)}."
            )
        return torch.nn.functional.one_hot(torch.from_numpy(class_indices), len(self.classes)).float().to(batch.device)

    def is_current(self) -> bool:
        """Return whether the estimator still has `classes`, which fitting it again can change."""
        return list(getattr(self.estimator, "classes_", ())) == list(self.classes)

    def _convert_batch(self, batch: Tensor) -> Any:
        """Return the exact values of `batch` in float64, with the column names of `fit` if it had any."""
        values, columns = batch.cpu().double().numpy(), getattr(self.estimator, "feature_names_in_", None)
        return values if columns is None else pd.DataFrame(values, columns=columns, copy=False)


def _get_classes(estimator: Estimator) -> NDArray[Any]:
    """Return a validated copy of `estimator.classes_`."""
    name, classes = type(estimator).__name__, getattr(estimator, "classes_", None)
    if classes is None:
        raise UnsupportedModelError(f"The {name} has no classes_. It must be a classifier, and be fitted first.")
    if any(np.ndim(label) for label in classes) or not 2 <= len(classes) == len(set(classes)):
        raise UnsupportedModelError(
            f"The classes_ of the {name} must be 2 or more distinct labels of one output, not {format_items(classes)}."
        )
    # Without dtype=object, NumPy converts the list ["a", 1] to the strings "a" and "1".
    return np.array(classes, dtype=object if len(set(map(type, classes))) > 1 else None)
