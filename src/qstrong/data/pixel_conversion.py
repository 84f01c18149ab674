"""The bound that converts a radius on a model's input to a radius on the pixels of the source file."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

# A relative error that covers up to 8 roundings to float32.
FLOAT32_ERROR = 2.0**-21


@dataclass(frozen=True, eq=False)
class PixelConversion:
    """For each row, ‖Δ model input‖₂ ≤ `lipschitz_constant` × ‖Δ file pixels‖₂ + `rounding_error`.

    The model input is in the units of a radius, and the file's pixels are in [0, 1].

    Attributes:
        lipschitz_constant: Infinite where the model input is not a Lipschitz function of the file's pixels.
        rounding_error: A bound on the ℓ₂ norms of the original's and the perturbed image's rounding errors, summed.
        resized_from: The file's "width × height", or "" if it was not resized.
    """

    lipschitz_constant: np.ndarray
    rounding_error: np.ndarray
    resized_from: np.ndarray

    @classmethod
    def build_identity(cls, row_count: int) -> Self:
        return cls(np.ones(row_count), np.zeros(row_count), np.full(row_count, "", dtype=object))

    def take(self, indices: Any) -> Self:
        return type(self)(self.lipschitz_constant[indices], self.rounding_error[indices], self.resized_from[indices])

    def compose_scaling(self, factor: float, rounding_error: float) -> Self:
        """Return the bound for this conversion followed by a multiplication by `factor` with `rounding_error`."""
        return replace(
            self,
            lipschitz_constant=factor * self.lipschitz_constant,
            rounding_error=factor * self.rounding_error + rounding_error,
        )

    def compute_file_radius(self, radius: np.ndarray) -> np.ndarray:
        """Return the radius on each file's pixels that `radius` on the model input implies; 0 if it implies none.

        Args:
            radius: The certified radius of each row, on the model input.

        Examples:
            >>> import numpy as np
            >>> conversion = PixelConversion(np.array([2.0]), np.array([0.25]), np.array([""]))
            >>> conversion.compute_file_radius(np.array([0.75])).tolist()
            [0.25]
        """
        return np.maximum(radius - self.rounding_error, 0) / self.lipschitz_constant
