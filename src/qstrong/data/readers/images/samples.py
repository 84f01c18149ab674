"""Reading an image file's stored sample values, at their full size and precision."""

import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from qstrong.data.readers.images.pillow_io import build_image_error, decode_upright, open_image, translate_pillow_errors

_TIFF_WHITE_IS_ZERO, _TIFF_SIGNED, _TIFF_PLANAR = 0, 2, 2
# ITU-R BT.601, as in Pillow.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# These sample types are containers: cameras store 8- to 14-bit data in them without scaling it.
UINT16, INTEGER = "16-bit", "signed or 32-bit integer"


class SampleFormat(NamedTuple):
    """`white_level` is the value that the header declares as white. `INTEGER` files declare none."""

    sample_type: str
    white_level: int | None


UINT8_FORMAT = SampleFormat("8-bit", 255)
_UINT16_FORMAT = SampleFormat(UINT16, 65535)


class Samples(NamedTuple):
    """An upright image.

    Attributes:
        values: An array (height, width, len(mode)).
        mode: "L", "LA", "RGB", "RGBA" or "CMYK".
        max_error: The maximum difference between `values` and the stored values.
        is_inverted: Whether 0 is white.
    """

    values: np.ndarray
    mode: str
    max_error: float = 0
    is_inverted: bool = False


def get_sample_format(image: Any) -> SampleFormat:
    """Return the sample format of an `image` that is not loaded yet."""
    if image.mode == "F":
        return SampleFormat("floating-point", 1)
    if image.format == "TIFF":
        bit_count = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
        if bit_count == 32 or _is_signed_tiff(image):
            return SampleFormat(INTEGER, None)
        return {12: SampleFormat("12-bit", 4095), 16: _UINT16_FORMAT}.get(bit_count, UINT8_FORMAT)
    if image.format == "PPM" and isinstance(arguments := image.tile[0].args, tuple):
        maxval = arguments[1]
        return {255: UINT8_FORMAT, 65535: _UINT16_FORMAT}.get(maxval, SampleFormat(f"maxval {maxval}", maxval))
    return _UINT16_FORMAT if image.format in ("PNG", "PPM") and ";16" in _get_rawmode(image) else UINT8_FORMAT


def compute_color_lipschitz_constant(image: Any, output_channel_count: int) -> float:
    """Return the ℓ₂ Lipschitz constant of converting `image`, which is not loaded yet, to grayscale or RGB."""
    is_premultiplied = image.format == "TIFF" and "a" in _get_rawmode(image)
    # A color key makes opacity a step function of color. LAB and unpremultiplied colors have unbounded slopes.
    if _has_color_key(image) or image.mode == "LAB" or is_premultiplied:
        return math.inf
    channel_count = count_color_channels(image)
    # a·c + 1 − a has the Jacobian [a·I, c − 1], and CMYK's (1 − c)(1 − k) one of the same form.
    constant = math.sqrt(1 + channel_count) if image.has_transparency_data or image.mode == "CMYK" else 1.0
    if channel_count == output_channel_count:
        return constant
    return constant * (math.sqrt(3) if channel_count == 1 else math.hypot(*_LUMA_WEIGHTS))


def count_color_channels(image: Any) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def read_samples(image: Any) -> Samples:
    """Decode an `image` that is not loaded yet."""
    sample_format = get_sample_format(image)
    if sample_format != UINT8_FORMAT:
        if image.format == "PPM" and image.tile[0].codec_name != "raw":
            return _read_netpbm_samples(image)
        read_raw_samples = _read_grayscale_samples if len(image.getbands()) == 1 else _read_16_bit_color_samples
        return _add_color_key_alpha(image, read_raw_samples(image))
    decode_upright(image)
    mode = "L" if count_color_channels(image) == 1 else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode + "A" * image.has_transparency_data
    if image.mode != mode:
        with translate_pillow_errors(image.filename):
            image = image.convert(mode)
    return Samples(np.atleast_3d(np.asarray(image)), mode)


def convert_colors(samples: Samples, columns: slice, white_level: int, channel_count: int) -> np.ndarray:
    """Return `columns` of the image on white, as float64 from 0 to `white_level`. Grayscale stays one channel."""
    pixels = samples.values[:, columns].astype(np.float64)
    if samples.is_inverted:
        pixels = white_level - pixels
    if samples.mode == "CMYK":
        pixels = (white_level - pixels[..., :3]) * (1 - pixels[..., 3:] / white_level)
    elif samples.mode.endswith("A"):
        opacity = pixels[..., -1:] / np.iinfo(samples.values.dtype).max
        pixels = white_level + opacity * (pixels[..., :-1] - white_level)
    return (pixels @ _LUMA_WEIGHTS)[..., None] if pixels.shape[2] > channel_count else pixels


def _get_rawmode(image: Any) -> str:
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _is_signed_tiff(image: Any) -> bool:
    return image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] == _TIFF_SIGNED


def _has_color_key(image: Any) -> bool:
    return image.mode != "P" and "transparency" in image.info


def _load_upright(image: Any) -> np.ndarray:
    decode_upright(image)
    return np.atleast_3d(np.asarray(image))


def _add_color_key_alpha(image: Any, samples: Samples) -> Samples:
    if not _has_color_key(image):
        return samples
    alpha = np.uint16(65535) * (samples.values != image.info["transparency"]).any(2, keepdims=True)
    return Samples(np.concatenate([samples.values, alpha], axis=2), samples.mode + "A")


def _read_grayscale_samples(image: Any) -> Samples:
    values = _load_upright(image)
    if image.format != "TIFF":
        return Samples(values, "L")
    # Pillow reads int8 as uint8 and uint32 as int32, and inverts WhiteIsZero only up to 8 bits.
    if image.mode in ("L", "I"):
        values = values.view(f"{'i' if _is_signed_tiff(image) else 'u'}{values.itemsize}")
    photometric = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation)
    return Samples(values, "L", is_inverted=photometric == _TIFF_WHITE_IS_ZERO)


def _read_netpbm_samples(image: Any) -> Samples:
    """Pillow rescales a PGM or PPM file's samples from its maxval and rounds them, to 8 bits for color."""
    tile, mode = image.tile[0], "RGB" if image.mode == "RGB" else "L"
    maxval = tile.args[1]
    if tile.codec_name == "ppm_plain":
        step = maxval / (65535 if image.mode == "I" else 255)
        return Samples((_load_upright(image) * step).round(), mode, max_error=step if step > 1 else 0)
    shape, dtype = (image.height, image.width, len(mode)), np.dtype(">u2" if maxval > 255 else "u1")
    image.fp.seek(tile.offset)
    content = image.fp.read(size := math.prod(shape) * dtype.itemsize)
    if len(content) < size:
        raise build_image_error(image.filename, "image file is truncated")
    return Samples(np.frombuffer(content, dtype).reshape(shape), mode)


def _read_16_bit_color_samples(image: Any) -> Samples:
    """Pillow keeps only the high byte of 16-bit color samples. Decoding in the opposite byte order gives the low."""
    rawmode = _get_rawmode(image)
    if rawmode == "LA;16B":  # A pixel has four bytes, which the 8-bit RGBA decoder copies unchanged.
        _set_rawmode(image, "RGBA")
        return Samples(_load_upright(image).view(">u2"), "LA")
    is_planar = image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _TIFF_PLANAR
    high_bytes = _load_upright(image).astype(np.uint16)
    if is_planar or "a" in rawmode:  # Their decoders do not copy bytes by the raw mode's byte order.
        return Samples(high_bytes * 257, image.mode, max_error=257)
    is_little_endian = rawmode[-1] == "L" or (rawmode[-1] == "N" and sys.byteorder == "little")
    with open_image(Path(image.filename)) as reopened:
        _set_rawmode(reopened, rawmode[:-1] + ("B" if is_little_endian else "L"))
        return Samples(high_bytes << 8 | _load_upright(reopened), image.mode)


def _set_rawmode(image: Any, rawmode: str) -> None:
    image.tile = [
        tile._replace(args=rawmode if isinstance(tile.args, str) else (rawmode, *tile.args[1:])) for tile in image.tile
    ]
