"""The Pillow calls that parse an image file, and that raise InvalidDataError here if the file is corrupt."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from qstrong.data.readers.errors import DECODER_ERRORS, build_read_error, translate_read_errors
from qstrong.exceptions import InvalidDataError

# Pillow would otherwise try every format that it supports, and runs an external program for EPS.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_HINT = "Replace or remove the image."


def build_image_error(path: Path | str, cause: str) -> InvalidDataError:
    return build_read_error(path, cause, _HINT)


def translate_pillow_errors(path: Path | str) -> AbstractContextManager[None]:
    """Return a context manager for a block that contains only Pillow's calls on the file at `path`."""
    return translate_read_errors(path, _HINT, (*DECODER_ERRORS, Image.DecompressionBombError))


@contextmanager
def open_image(path: Path) -> Iterator[Any]:
    """Open `path` and parse its header, without decoding its pixels."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with translate_pillow_errors(path):
        image = Image.open(path, formats=formats)
    with image:
        if image.format in ("PNG", "PPM", "TIFF") and not image.tile:
            raise build_image_error(path, "it has no pixel data")
        if image.mode == "P" and image.palette is None:
            raise build_image_error(path, "it has no palette")
        yield image


def decode_upright(image: Any) -> None:
    """Decode the pixels of `image`, and apply its EXIF orientation in place."""
    with translate_pillow_errors(image.filename):
        ImageOps.exif_transpose(image, in_place=True)
