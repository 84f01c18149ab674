"""Injecting label noise, heavy-tailed input noise and gross outliers."""

import math
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.labels import check_row_fraction
from qstrong.data.lazy_array import LazyArray
from qstrong.data.parsing.numeric import parse_numbers
from qstrong.data.preprocessing.columns import NumericColumn
from qstrong.data.preprocessing.factory import fit_encoding
from qstrong.data.preprocessing.image import ImagePreprocessor
from qstrong.data.preprocessing.table import TablePreprocessor
from qstrong.data.preprocessing.units import set_frame_units
from qstrong.exceptions import InvalidParameterError

# With two degrees of freedom, Student's t distribution has a mean but infinite variance.
_DEGREES_OF_FREEDOM = 2
_OUTLIER_OFFSET = 10
# Clipping the far tail keeps the float32 spacing of the inputs small enough for randomized smoothing.
_MAX_NOISE = 100


def flip_labels(class_indices: np.ndarray, class_count: int, noise_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Inject symmetric label noise.

    Args:
        class_indices: N labels, each from 0 to `class_count` − 1.
        class_count: The number of classes.
        noise_rate: The fraction of the labels to change, from 0 to 1.
        rng: The random number generator.

    Returns:
        An int64 copy in which exactly round(`noise_rate` · N) labels have changed, each to a uniformly drawn other
        class.

    Raises:
        InvalidParameterError: `noise_rate` is outside [0, 1].

    Examples:
        >>> import numpy as np
        >>> noisy_labels = flip_labels(np.zeros(100, dtype=int), 3, 0.2, np.random.default_rng(0))
        >>> int((noisy_labels != 0).sum())
        20
    """
    check_row_fraction(noise_rate)
    noisy_labels = np.array(class_indices, dtype=np.int64)
    indices = rng.choice(len(noisy_labels), round(noise_rate * len(noisy_labels)), replace=False)
    noisy_labels[indices] = (noisy_labels[indices] + 1 + rng.choice(class_count - 1, len(indices))) % class_count
    return noisy_labels


def draw_corruption_offsets(
    shape: tuple[int, ...], noise_scale: float, outlier_fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw additive heavy-tailed noise and gross outliers, in the units of a radius.

    Args:
        shape: The shape of the result.
        noise_scale: The scale of the Student's t noise, which has 2 degrees of freedom and is clipped to ±100.
        outlier_fraction: The probability that a value is also offset by ±10.
        rng: The random number generator.

    Returns:
        A float64 array of independent offsets.

    Examples:
        >>> import numpy as np
        >>> np.unique(draw_corruption_offsets((1000,), 0, 0.1, np.random.default_rng(0))).astype(int).tolist()
        [-10, 0, 10]
    """
    offsets = (noise_scale * rng.standard_t(_DEGREES_OF_FREEDOM, shape)).clip(-_MAX_NOISE, _MAX_NOISE)
    return offsets + (rng.random(shape) < outlier_fraction) * rng.choice([-_OUTLIER_OFFSET, _OUTLIER_OFFSET], shape)


def spoil_inputs(x: Any, noise: float, outliers: float, seed: int) -> Any:
    """Corrupt a table or images with heavy-tailed noise and gross outliers.

    Both are measured in the units of a radius, as `fit_encoding(x)` defines them. Categorical columns and missing
    values are unchanged, and pixels are clipped to their range.

    Args:
        x: A DataFrame, a 2-D array, or an array of images.
        noise: The scale of the Student's t noise, which has 2 degrees of freedom.
        outliers: The probability that a value is offset by ±10.
        seed: The random seed.

    Returns:
        A corrupted copy of `x`. A large array of images is computed on demand.

    Raises:
        InvalidDataError: `x` is not a valid table or batch of images.
        InvalidParameterError: `noise` is negative or not finite, or `outliers` is outside [0, 1].

    Examples:
        >>> import numpy as np
        >>> images = np.full((4, 8, 8), 100, dtype=np.uint8)
        >>> np.unique(spoil_inputs(images, noise=0, outliers=0.1, seed=0)).tolist()
        [0, 100, 255]
    """
    if not (isinstance(noise, Real) and 0 <= float(noise) < math.inf):
        raise InvalidParameterError(f"noise must be a finite number of at least 0, not {noise!r}.")
    if not (isinstance(outliers, Real) and 0 <= float(outliers) <= 1):
        raise InvalidParameterError(f"outliers must be a fraction from 0 to 1, not {outliers!r}.")
    preprocessor = fit_encoding(x)
    if isinstance(preprocessor, ImagePreprocessor):
        return _corrupt_images(x, preprocessor, noise, outliers, seed)
    assert isinstance(preprocessor, TablePreprocessor)
    return _corrupt_table(x, preprocessor, noise, outliers, seed)


def _corrupt_table(
    x: Any, preprocessor: TablePreprocessor, noise_scale: float, outlier_fraction: float, seed: int
) -> Any:
    frame, rng = pd.DataFrame(x, copy=True), np.random.default_rng(seed)
    for index, column in enumerate(preprocessor.columns):
        if isinstance(column, NumericColumn):
            offsets = column.scale * draw_corruption_offsets((len(frame),), noise_scale, outlier_fraction, rng)
            frame.isetitem(index, parse_numbers(frame.iloc[:, index], "Fix the cell.")[0] + offsets)
    return set_frame_units(frame, preprocessor.column_units) if isinstance(x, pd.DataFrame) else frame.to_numpy()


def _corrupt_images(
    x: Any, preprocessor: ImagePreprocessor, noise_scale: float, outlier_fraction: float, seed: int
) -> Any:
    def read_corrupted_rows(row_indices: np.ndarray) -> np.ndarray:
        images = np.array(x[row_indices])
        for image, row_index in zip(images, row_indices, strict=True):
            # The seed depends on the row, so an image that is computed on demand is the same in every epoch.
            rng = np.random.default_rng([seed, row_index])
            offsets = draw_corruption_offsets(image.shape, noise_scale, outlier_fraction, rng)
            pixels = (image + preprocessor.scale * offsets).clip(preprocessor.pixel_min, preprocessor.pixel_max)
            image[...] = pixels if image.dtype.kind == "f" else pixels.round()
        return images

    return LazyArray(read_corrupted_rows, np.arange(len(x))).materialize_if_small()
