"""Checks that the table and image preprocessors share."""

import math
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.lazy_array import LazyArray
from qstrong.data.limits import check_limit
from qstrong.exceptions import InvalidDataError, InvalidParameterError


def to_array_or_frame(x: Any) -> Any:
    """Return a frame or a lazy array unchanged, and convert anything else to a dense array."""
    if isinstance(x, pd.DataFrame | LazyArray):
        return x
    if hasattr(x, "tocsr"):  # A SciPy sparse matrix or array.
        check_limit("cells including zeros", math.prod(x.shape), "The sparse matrix X")
        return x.toarray()
    if isinstance(x, np.ma.MaskedArray):
        try:
            return np.ma.filled(x.astype(float), np.nan)
        except ValueError as error:
            raise InvalidDataError(f"X is a masked array that is not numeric: {error}.") from error
    try:
        return np.asarray(x)
    except ValueError:
        raise InvalidDataError("The rows of X differ in shape. Every row or image must have the same size.") from None


def check_scale(scale: Any) -> np.ndarray:
    """Return `scale` as a float64 scalar or vector. Raise InvalidParameterError unless it is finite and positive."""
    try:
        values = np.asarray(scale, dtype=float)
    except TypeError, ValueError:
        values = np.array(np.nan)
    if values.ndim > 1 or not np.all(np.isfinite(values) & (values > 0)):
        raise InvalidParameterError(
            f"scale must be a positive number, or one for each column of a table, not {scale!r}."
        )
    return values


def are_finite_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) and abs(value) < np.inf for value in values)
