"""Rendering HTML templates. They escape every value, including text from the user's data."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from PIL import Image

# Twice the width in a report's table, for high-density screens.
_MAX_THUMBNAIL_SIZE = 128
# A larger thumbnail is compressed with loss, which makes a photograph about a tenth of the size.
_MAX_LOSSLESS_SIZE = 32
_JPEG_QUALITY = 80


def render_template(template_name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qstrong.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(encode_data_url=_encode_data_url, encode_thumbnail=encode_thumbnail)
    environment.tests["image"] = lambda value: isinstance(value, np.ndarray)
    return environment.get_template(template_name).render(**variables)


def _encode_data_url(content: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_thumbnail(pixels: np.ndarray) -> str:
    """Return a data URL of a (C, H, W) array. Values outside [0, 1] extend the displayed range."""
    pixel_min, pixel_max = min(pixels.min(), 0), max(pixels.max(), 1)
    channels = np.rint(255 * (pixels - pixel_min) / (pixel_max - pixel_min)).astype(np.uint8)
    image = Image.fromarray(channels.transpose(1, 2, 0) if len(channels) == 3 else channels[0])
    image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
    image_format, buffer = "png" if max(image.size) <= _MAX_LOSSLESS_SIZE else "jpeg", io.BytesIO()
    image.save(buffer, image_format, quality=_JPEG_QUALITY)
    return _encode_data_url(buffer.getvalue(), image_format)
