"""The interface of a preprocessor."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from qstrong.data.lazy_array import LazyArray


class Preprocessor(ABC):
    """A fitted map from rows to the float32 model inputs, in whose space a certified radius is measured.

    Create one with `fit_encoding`. Each row is transformed independently of the other rows.

    Examples:
        >>> import pandas as pd
        >>> from qstrong.data import fit_encoding
        >>> frame = pd.DataFrame({"mass": [3.0, 5.0] * 5, "site": ["north", "south"] * 5})
        >>> encoding = fit_encoding(frame, scale={"mass": 2})
        >>> encoding.shape, encoding.column_scales, encoding.held_fixed
        ((3,), {'mass': 2.0}, ('site',))
        >>> encoding.units
        "multiples of each numeric column's scale"
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one transformed row: (features,) for a table, or (channels, height, width) for an image."""

    @property
    @abstractmethod
    def units(self) -> str:
        """A description of the units of a radius, such as "pixels in [0, 1]"."""

    @property
    @abstractmethod
    def n_features(self) -> int:
        """The number of values in one row before it is transformed."""

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The column names, or None if the training data had none."""
        return None

    @property
    def perturbation_mask(self) -> np.ndarray | None:
        """A boolean mask of the transformed features that a radius covers, or None if it covers all of them."""
        return None

    @property
    def held_fixed(self) -> tuple[str, ...]:
        """The columns with features that a radius does not cover.

        These are the categorical columns, the date columns, and the numeric columns with a missing-value indicator.
        """
        return ()

    @property
    def date_names(self) -> tuple[str, ...]:
        """The columns of `held_fixed` that hold dates."""
        return ()

    @property
    def column_scales(self) -> dict[str, float]:
        """By numeric column, the change in that column alone, in its original units, that is one unit of radius."""
        return {}

    @abstractmethod
    def _build_lazy_transform(self, x: Any) -> LazyArray:
        """Validate all of `x`, and return an array that transforms rows when they are indexed."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the fitted state as a JSON-compatible dictionary. `deserialize_preprocessor` is the inverse."""

    def transform(self, x: Any) -> np.ndarray:
        """Convert rows to model inputs.

        Args:
            x: N rows with the columns, or N images with the size and pixel range, of the training data.

        Returns:
            A float32 array of shape (N, *`shape`).

        Raises:
            InvalidDataError: `x` has invalid values, or its columns, units, shape or range differ from training.

        Examples:
            >>> from qstrong.data import fit_encoding
            >>> fit_encoding([[10.0]] * 5, scale=2).transform([[11.0], [6.0]]).tolist()
            [[0.5], [-2.0]]
        """
        return np.asarray(self._build_lazy_transform(x))

    def transform_lazily(self, x: Any) -> np.ndarray | LazyArray:
        """Like `transform`, but a result above 500 MB is a read-only array that converts rows when they are indexed."""
        return self._build_lazy_transform(x).materialize_if_small()
