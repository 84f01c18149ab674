"""Reading images for a fitted model, in the shape and pixel range of its `ImagePreprocessor`."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from qstrong.data.dataset import Dataset
from qstrong.data.lazy_array import LazyArray
from qstrong.data.pixel_conversion import FLOAT32_ERROR, PixelConversion
from qstrong.data.preprocessing.image import ImagePreprocessor
from qstrong.data.readers.images.image_folder import read_images_at_shape
from qstrong.exceptions import InvalidDataError


def map_to_training_range(dataset: Dataset, preprocessor: ImagePreprocessor, input_max: int) -> Dataset:
    """Map pixels from [0, `input_max`] to the range that the model was trained on."""
    x, pixel_min, pixel_max = dataset.x, preprocessor.pixel_min, preprocessor.pixel_max
    if pixel_min < 0:
        raise InvalidDataError(
            f"The model was trained on pixels from {pixel_min:g} to {pixel_max:g}, and does not record how they were "
            "normalized. Normalize these images in the same way and pass them as .npz."
        )
    conversion, rounding_error = dataset.conversion, 0.0
    if (pixel_min, pixel_max) != (0, input_max):
        factor = np.float32((pixel_max - pixel_min) / input_max)
        rescaled = LazyArray(lambda indices: x[indices] * factor + np.float32(pixel_min), np.arange(len(x)))
        note = f"Mapped black to {pixel_min:g} and white to {pixel_max:g}, the range of the pixels in training."
        dataset = replace(dataset, x=rescaled.materialize_if_small()).add_notes(note)
        conversion = conversion or PixelConversion.build_identity(len(x))
        rounding_error = 2 * math.sqrt(preprocessor.n_features) * FLOAT32_ERROR * pixel_max / preprocessor.scale
    if conversion is None:
        return dataset
    conversion = conversion.compose_scaling((pixel_max - pixel_min) / preprocessor.scale, rounding_error)
    return replace(dataset, conversion=conversion)


def read_image_inputs(path: Path, preprocessor: ImagePreprocessor) -> Dataset:
    """Read the image file or directory at `path` in the form that `preprocessor` takes."""
    dataset = read_images_at_shape(path, preprocessor.shape, preprocessor.white_levels)
    return map_to_training_range(dataset, preprocessor, 255)
