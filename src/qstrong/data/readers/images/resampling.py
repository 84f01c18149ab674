"""Image resizing as an explicit linear map, so that its operator norm is known."""

import math
from functools import cache, lru_cache
from typing import Literal

import numpy as np
from scipy import sparse

type Kernel = Literal["bilinear", "bicubic"]


@lru_cache(maxsize=256)
def build_resampling_matrix(input_size: int, output_size: int, kernel: Kernel = "bilinear") -> sparse.csr_array:
    """Return the (output_size, input_size) matrix that resizes one axis with antialiasing, as Pillow defines it."""
    stretch = max(input_size / output_size, 1)
    support = stretch * (1 if kernel == "bilinear" else 2)
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size
    columns = np.floor(centers - support).astype(np.int64) + np.arange(math.ceil(2 * support) + 1)
    distance = np.abs(columns + 0.5 - centers) / stretch
    if kernel == "bilinear":
        weights = np.maximum(1 - distance, 0)
    else:  # Keys's cubic convolution kernel with a = −0.5.
        weights = np.select(
            [distance < 1, distance < 2],
            [(1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2],
        )
    weights *= (columns >= 0) & (columns < input_size)
    weights /= weights.sum(1, keepdims=True)
    rows, taps = weights.nonzero()
    return sparse.csr_array((weights[rows, taps], (rows, columns[rows, taps])), shape=(output_size, input_size))


@cache
def compute_axis_norm(input_size: int, output_size: int, kernel: Kernel = "bilinear") -> float:
    """Return an upper bound, tight to 1e-9, on the spectral norm of the resampling matrix.

    Resizing both axes is the Kronecker product of two such matrices, so its norm is the product of theirs.
    """
    if input_size == output_size:
        return 1.0
    matrix = build_resampling_matrix(input_size, output_size, kernel)
    gram = matrix @ matrix.T if output_size < input_size else matrix.T @ matrix
    return math.sqrt(np.linalg.eigvalsh(gram.toarray())[-1]) * (1 + 1e-9)


def resize_axis(pixels: np.ndarray, axis: int, output_size: int) -> np.ndarray:
    """Resize `axis` of `pixels` to `output_size` with the bilinear kernel, in float64."""
    if pixels.shape[axis] == output_size:
        return pixels
    pixels = pixels.swapaxes(0, axis)
    resized = build_resampling_matrix(len(pixels), output_size) @ pixels.reshape(len(pixels), -1)
    return resized.reshape(output_size, *pixels.shape[1:]).swapaxes(0, axis)
