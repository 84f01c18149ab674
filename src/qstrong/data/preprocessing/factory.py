"""Creating a preprocessor from training data or from a saved model."""

from typing import Any

from qstrong.data.preprocessing.base import Preprocessor
from qstrong.data.preprocessing.image import ImagePreprocessor, fit_image_preprocessor
from qstrong.data.preprocessing.json_keys import IMAGE_KIND, KIND_KEY, TABLE_KIND
from qstrong.data.preprocessing.table import TablePreprocessor, fit_table_preprocessor
from qstrong.data.preprocessing.validation import to_array_or_frame
from qstrong.exceptions import CorruptModelError, InvalidDataError


def fit_encoding(x: Any, scale: Any = None) -> Preprocessor:
    """Fit a preprocessor to a table or to images.

    A numeric column is centered on its median and divided by its spread, a robust estimate of its standard deviation.
    A categorical column is one-hot encoded, and a date column becomes calendar features. A column of free text is not
    used, and a warning is logged. Pixels are mapped from their training range to [0, 1].

    Args:
        x: A DataFrame, a 2-D array, a SciPy sparse matrix of up to 100 million cells including its zeros, or an array
            of images in the layout NHW, NHWC or NCHW.
        scale: The change in the original units that is one unit of radius, instead of the spread or the pixel range.
            A number or, for a table, one number per column or a mapping from column names to numbers.

    Returns:
        The fitted preprocessor.

    Raises:
        InvalidDataError: `x` is empty or above a size limit, or has invalid values or an ambiguous layout.
        InvalidParameterError: `scale` is not positive, or does not match the columns.

    Examples:
        >>> import numpy as np
        >>> encoding = fit_encoding(np.zeros((10, 28, 28, 3), dtype=np.uint8))
        >>> encoding.shape, encoding.units
        ((3, 28, 28), 'pixels in [0, 1]')
    """
    x = to_array_or_frame(x)
    if x.ndim > 4:
        raise InvalidDataError(
            f"X has shape {x.shape}. Pass a table (N, columns) or a batch of images with 3 or 4 axes."
        )
    return fit_image_preprocessor(x, scale) if x.ndim > 2 else fit_table_preprocessor(x, scale)


def deserialize_preprocessor(saved: dict[str, Any]) -> Preprocessor:
    """Restore a preprocessor from the result of `Preprocessor.to_json`.

    Args:
        saved: The preprocessor's state, in model format 1 or 2.

    Returns:
        A preprocessor that equals the saved one.

    Raises:
        CorruptModelError: A key is missing or unknown, or a value has an invalid type or range.

    Examples:
        >>> encoding = fit_encoding([[0.0], [1.0]] * 5)
        >>> deserialize_preprocessor(encoding.to_json()) == encoding
        True
    """
    kind = saved.get(KIND_KEY) if isinstance(saved, dict) else None
    try:
        if kind == IMAGE_KIND:
            return ImagePreprocessor.from_json(saved)
        if kind == TABLE_KIND:
            return TablePreprocessor.from_json(saved)
        raise CorruptModelError("it describes neither images nor a table")
    # A JSON integer can be too large to convert to a float.
    except (CorruptModelError, InvalidDataError, OverflowError) as error:
        raise CorruptModelError(
            f"The saved preprocessor is corrupt ({error}). Restore the model or train it again."
        ) from None
