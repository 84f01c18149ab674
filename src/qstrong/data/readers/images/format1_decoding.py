"""The image preprocessing of format-1 models: Pillow's 8-bit conversions and bicubic resize."""

import math
from typing import Any

import numpy as np
from PIL import Image

from qstrong.data.readers.images.pillow_io import build_image_error, decode_upright, translate_pillow_errors
from qstrong.data.readers.images.resampling import build_resampling_matrix
from qstrong.data.readers.images.samples import UINT8_FORMAT, count_color_channels, get_sample_format

# Half a level from rounding the result, and the error of Pillow's fixed-point color coefficients.
_COLOR_ERROR = 0.51
# Pillow rounds each resampling weight to a multiple of 2⁻²².
_WEIGHT_ERROR = 2.0**-23


def decode_format1_image(image: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, int], float]:
    """Decode an `image` that is not loaded yet to uint8 at `shape` = (channels, height, width).

    Returns:
        The pixels, the file's upright (height, width), and a bound in 8-bit levels on each pixel's distance from the
        same conversion without rounding. The bound is infinite for a JPEG decoded at reduced size, which depends on
        the file's DCT coefficients and is no function of its pixels.
    """
    channel_count, height, width = shape
    # Reducing the bit depth can truncate.
    max_error = 0.0 if get_sample_format(image) == UINT8_FORMAT else 1.01
    if image.has_transparency_data or image.mode == "CMYK":
        max_error = 2 * max_error + _COLOR_ERROR
    if count_color_channels(image) > channel_count:
        max_error += _COLOR_ERROR

    file_size, path = image.size, image.filename
    with translate_pillow_errors(path):
        image.draft(None, (2 * max(height, width),) * 2)
    decoded_size = image.size
    decode_upright(image)
    file_width, file_height = file_size if image.size == decoded_size else file_size[::-1]
    image = _reduce_to_8_bits(image)
    with translate_pillow_errors(path):
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channel_count == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BICUBIC)

    axes = [(file_height, height), (file_width, width)]
    if decoded_size != file_size:
        max_error = math.inf
    else:  # Pillow chooses the order of its two passes.
        max_error = max(_propagate_error(max_error, axes), _propagate_error(max_error, axes[::-1]))
    return np.asarray(image), (file_height, file_width), max_error


def _propagate_error(max_error: float, axes: list[tuple[int, int]]) -> float:
    """Each pass amplifies the error by at most its ∞-norm, and then rounds. Its clipping is nonexpansive."""
    for input_size, output_size in axes:
        if input_size != output_size:
            matrix = build_resampling_matrix(input_size, output_size, "bicubic")
            tap_count = np.diff(matrix.indptr).max()
            max_error = max_error * abs(matrix).sum(1).max() + 0.5 + 255 * tap_count * _WEIGHT_ERROR
    return max_error


def _reduce_to_8_bits(image: Any) -> Image.Image:
    """Pillow clips 16-bit and floating-point pixels at 255 when it converts them."""
    if image.mode[0] not in "IF":
        return image
    pixels, white_level = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white_level:
        raise build_image_error(image.filename, f"its pixels lie outside 0 to {white_level}")
    return Image.fromarray((pixels * (255 / white_level)).round().astype(np.uint8))
