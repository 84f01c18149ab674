"""Conversion and validation of inputs, labels and masks, including the checks that the guarantee depends on."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy import pandas as pd

from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.smoothing.sigma_argument import SigmaConditionedModule
from qstrong.utils.messages import format_items

# The largest float32 spacing, relative to σ, at which the rounded x + noise is still treated as Gaussian.
_MAX_SPACING_PER_SIGMA = 2.0**-11
_FLOAT32_EPSILON = 2.0**-23
_MIN_SIGMA = 1e-30


def convert_to_batch(x: Any) -> Tensor:
    """Return `x` as a floating-point tensor of the same dtype. It may alias `x`, so callers must not modify it."""
    if not isinstance(x, Tensor):
        array = _convert_to_array("x", x)
        if array.dtype.kind not in "fiub" or array.itemsize > 8:
            raise InvalidDataError(f"x must hold floating-point numbers, not {array.dtype}.")
        x = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), requirements=["C", "W"]))
    if not x.is_floating_point():
        raise InvalidDataError(
            f"x has dtype {x.dtype}, and Gaussian noise cannot be added to integers. Convert x to the floating-point "
            "values that the model expects (for example x / 255), and give σ in the same units."
        )
    if x.ndim < 2 or not x.numel():
        raise InvalidDataError(
            f"x must be a batch of one or more inputs, but has shape {tuple(x.shape)}. For one input, pass x[None]."
        )
    return x.detach().to_dense()


def convert_to_labels(y: Any, input_count: int) -> NDArray[Any]:
    """Return `y` as an array of shape (input_count,)."""
    labels = _convert_to_array("y", y.cpu() if isinstance(y, Tensor) else y)
    if labels.shape != (input_count,):
        raise InvalidDataError(f"y must hold one label for each of the {input_count} inputs, not shape {labels.shape}.")
    return labels


def convert_to_class_indices(y: Any, input_count: int, class_count: int) -> NDArray[np.int64]:
    """Return `y` as an array of `input_count` class indices."""
    labels = convert_to_labels(y, input_count)
    if not np.isin(labels, np.arange(class_count)).all():
        raise InvalidDataError(
            f"y must hold a class index from 0 to {class_count - 1} for each of the {input_count} inputs."
        )
    return labels.astype(np.int64)


def encode_known_labels(y: Any, input_count: int, classes: NDArray[Any]) -> NDArray[np.int64]:
    """Return the index in `classes` of each of the `input_count` labels of `y`."""
    class_indices = pd.Index(classes).get_indexer(convert_to_labels(y, input_count))
    if (class_indices < 0).any():
        raise InvalidDataError(f"y must hold only labels from classes_: {format_items(classes)}.")
    return class_indices


def convert_to_weights(sample_weight: Any, input_count: int) -> NDArray[np.float64]:
    """Return `sample_weight` as an array of `input_count` weights, scaled to a maximum of 1."""
    weights = _convert_to_array(
        "sample_weight", sample_weight.detach().cpu() if isinstance(sample_weight, Tensor) else sample_weight
    )
    is_numeric_vector = weights.shape == (input_count,) and weights.dtype.kind in "fiub"
    if not (is_numeric_vector and np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise InvalidDataError(
            f"sample_weight must hold a finite number of at least 0 for each of the {input_count} inputs, not all zero."
        )
    return weights.astype(np.float64) / weights.max()


def convert_to_mask(mask: Any) -> Tensor:
    """Return a boolean copy of `mask`."""
    try:
        return torch.asarray(mask, dtype=torch.bool, copy=True)
    except (TypeError, ValueError) as error:
        raise InvalidParameterError(f"mask must be a boolean array with the shape of one input: {error}") from error


def compute_min_sigma(max_magnitude: float) -> float:
    """Return the smallest σ whose noise float32 resolves at values of up to `max_magnitude`."""
    return max(max_magnitude * _FLOAT32_EPSILON / _MAX_SPACING_PER_SIGMA, _MIN_SIGMA)


def check_model_inputs(model: object, x: Tensor, sigma: float, mask: Tensor | None) -> None:
    """Raise if `x` cannot be smoothed at the noise level `sigma`, or if `model` has its own check that rejects it."""
    check_float32_resolution(x, sigma, mask)
    if isinstance(model, SigmaConditionedModule):
        model.check_inputs(x)


def check_float32_resolution(x: Tensor, sigma: float, mask: Tensor | None) -> None:
    """Raise if `x` is not finite, or if a perturbed feature is so large that float32 rounding removes the noise."""
    if mask is not None and mask.shape != x.shape[1:]:
        raise InvalidDataError(f"mask has shape {tuple(mask.shape)}, but one input has shape {tuple(x.shape[1:])}.")
    if mask is not None and not mask.any():
        raise InvalidDataError(
            "A radius covers only perturbed numeric features, and the input has none: there is nothing to certify."
        )
    minimum, maximum = x.aminmax()
    if not (minimum.isfinite() and maximum.isfinite()):
        input_index = int(x.isfinite().flatten(1).all(1).int().argmin())
        raise InvalidDataError(f"Input {input_index} holds NaN or infinity. Impute the value or drop the input.")
    if mask is not None:
        minimum, maximum = x[:, mask.to(x.device)].aminmax()
    max_magnitude = max(-float(minimum), float(maximum))
    if sigma < compute_min_sigma(max_magnitude):
        raise InvalidDataError(
            f"x has a value of magnitude {max_magnitude:.3g}, where float32 is too coarse for noise of σ = "
            f"{sigma:.3g}, so the certificate would be false. Center and scale x to within "
            f"{_MAX_SPACING_PER_SIGMA / _FLOAT32_EPSILON:,.0f}σ of 0."
        )


def compute_rounding_distance(x: Tensor, mask: Tensor | None) -> NDArray[np.float64]:
    """Return the ℓ₂ distance between each input and its float32 cast, over the perturbed features.

    The radius is certified around the cast input, so the caller subtracts this distance from it.
    """
    if x.dtype != torch.float64:
        return np.zeros(len(x))
    return ((x - x.float()) * (1 if mask is None else mask.to(x.device))).flatten(1).norm(dim=1).cpu().numpy()


def _convert_to_array(name: str, values: Any) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InvalidDataError(f"{name} must be a rectangular array: {error}") from error
