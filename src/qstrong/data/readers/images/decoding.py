"""Decoding image files to one array in [0, 255], with a bound on how the conversion amplifies a perturbation."""

import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags

from qstrong.data.lazy_array import LazyArray, fits_in_memory
from qstrong.data.pixel_conversion import FLOAT32_ERROR, PixelConversion
from qstrong.data.preprocessing.image import build_decoded_dtype
from qstrong.data.readers.images.format1_decoding import decode_format1_image
from qstrong.data.readers.images.pillow_io import build_image_error, open_image, translate_pillow_errors
from qstrong.data.readers.images.resampling import Kernel, compute_axis_norm, resize_axis
from qstrong.data.readers.images.samples import (
    UINT8_FORMAT,
    compute_color_lipschitz_constant,
    convert_colors,
    count_color_channels,
    get_sample_format,
    read_samples,
)
from qstrong.data.readers.images.white_levels import Peak, resolve_white_levels
from qstrong.exceptions import InvalidDataError
from qstrong.utils.progress import track_progress

# Only one batch of decoded images waits in memory; a task of several images keeps the threads' overhead low.
_MAX_BATCH_SIZE, _MAX_BATCH_BYTES, _TASK_COUNT = 256, 200_000_000, 16
# A large image is converted to float64 in blocks of columns that fit the CPU cache.
_BLOCK_VALUE_COUNT = 1 << 17


@dataclass
class ImageSetInfo:
    """The properties of a set of files: upright (height, width), color channel counts, and sample types.

    `needs_compositing` says whether any file has transparency or is CMYK.
    """

    sizes: set[tuple[int, int]] = field(default_factory=set)
    channel_counts: set[int] = field(default_factory=set)
    peaks: dict[str, Peak] = field(default_factory=dict)
    needs_compositing: bool = False
    multi_frame_paths: list[Path] = field(default_factory=list)


class _DecodedImage(NamedTuple):
    """`max_error` bounds each pixel's rounding error in 8-bit levels, apart from that of float32."""

    pixels: np.ndarray
    file_size: tuple[int, int]
    color_lipschitz_constant: float
    max_error: float


def inspect_images(paths: Sequence[Path], with_peaks: bool = True) -> ImageSetInfo:
    """Read the files' headers and, if `with_peaks`, the value range of those that do not have 8-bit samples."""

    def inspect_file(path: Path) -> tuple[tuple[int, int], int, bool, bool, str, float]:
        with open_image(path) as image:
            width, height = image.size
            # `getexif` decodes the entire image of a PNG, unless the EXIF data is in the header.
            has_exif = "exif" in image.info and image.format != "TIFF"
            with translate_pillow_errors(path):
                orientation = image.getexif().get(ExifTags.Base.Orientation) if has_exif else None
                is_animated = getattr(image, "is_animated", False)
            if orientation in (5, 6, 7, 8):
                width, height = height, width
            needs_compositing = image.has_transparency_data or image.mode == "CMYK"
            # The other frames of a camera's MPO file are previews or depth maps.
            is_multi_frame = image.format != "MPO" and is_animated
            header = (height, width), count_color_channels(image), needs_compositing, is_multi_frame
            sample_format = get_sample_format(image)
            peak = _measure_peak(image) if with_peaks and sample_format != UINT8_FORMAT else 0
            return *header, sample_format.sample_type, peak

    info = ImageSetInfo()
    results = _map_in_threads(inspect_file, paths, "Checking images", _MAX_BATCH_SIZE)
    for path, (size, channel_count, needs_compositing, is_multi_frame, sample_type, peak) in zip(
        paths, results, strict=True
    ):
        info.sizes.add(size)
        info.channel_counts.add(channel_count)
        info.needs_compositing |= needs_compositing
        info.multi_frame_paths += [path] * is_multi_frame
        if sample_type not in info.peaks or peak > info.peaks[sample_type].value:
            info.peaks[sample_type] = Peak(peak, path)
    return info


def decode_images(
    paths: Sequence[Path], info: ImageSetInfo, shape: tuple[int, ...], training_levels: Mapping[str, int] | None
) -> tuple[Any, PixelConversion | None]:
    """Return the files as NHW or NHWC at `shape` = (channels, height, width), and the conversion, if there was any.

    The array is uint8 where that is exact, else float32. A large one is in a temporary file.

    Args:
        info: The result of `inspect_images(paths)`.
        training_levels: The white levels of the training set, or None for the preprocessing of format-1 models.
    """
    channel_count, height, width = shape
    is_format1 = training_levels is None
    white_levels = resolve_white_levels({} if is_format1 else info.peaks, training_levels or {})
    is_exact_in_uint8 = (
        info.sizes == {(height, width)}
        and info.peaks.keys() == {UINT8_FORMAT.sample_type}
        and max(info.channel_counts) <= channel_count
        and not info.needs_compositing
    )
    dtype = np.dtype(np.uint8 if is_format1 or is_exact_in_uint8 else np.float32)
    # Small square images are stored at their original size and enlarged as they are indexed: 32 → 224 would take
    # 49 times the space.
    side = min(min(size) for size in info.sizes)
    is_enlarged_lazily = not is_format1 and info.sizes == {(side, side)} and side < min(height, width)
    stored_shape = (channel_count, side, side) if is_enlarged_lazily else shape
    row_shape = stored_shape[1:] if channel_count == 1 else (*stored_shape[1:], channel_count)
    conversion, min_peak = PixelConversion.build_identity(len(paths)), 255.0

    def decode_file(path: Path) -> _DecodedImage:
        with open_image(path) as image:
            if not is_format1:
                return _decode_linearly(image, stored_shape, white_levels, dtype)
            color_constant = compute_color_lipschitz_constant(image, channel_count)
            pixels, file_size, max_error = decode_format1_image(image, shape)
            return _DecodedImage(pixels, file_size, color_constant, max_error)

    def generate_rows() -> Iterator[np.ndarray]:
        nonlocal min_peak
        batch_size = min(_MAX_BATCH_SIZE, max(_TASK_COUNT, _MAX_BATCH_BYTES // (math.prod(shape) * dtype.itemsize)))
        for index, decoded in enumerate(_map_in_threads(decode_file, paths, "Reading images", batch_size)):
            _record_conversion(conversion, index, decoded, shape, "bicubic" if is_format1 else "bilinear")
            if dtype == np.float32:
                min_peak = min(min_peak, float(decoded.pixels.max()) or 255)
            yield decoded.pixels.reshape(row_shape)

    x: Any = _store_rows(generate_rows(), (len(paths), *row_shape), dtype)
    if is_enlarged_lazily:
        # Enlarging an axis keeps at least half of a peak.
        enlarge_rows = partial(
            _enlarge_rows, x, (height, width), build_decoded_dtype(min_peak / 4, training_levels or {})
        )
        x = LazyArray(enlarge_rows, np.arange(len(x))).materialize_if_small()
    elif dtype == np.float32:
        x = x.view(build_decoded_dtype(min_peak, training_levels or {}))
    return x, conversion if conversion.rounding_error.any() else None


def _measure_peak(image: Any) -> float:
    white_level = get_sample_format(image).white_level
    samples = read_samples(image)
    colors = samples.values[..., : len(samples.mode.removesuffix("A"))]
    min_value, max_value = float(colors.min()), float(colors.max())
    if not 0 <= min_value <= max_value <= (white_level or math.inf):
        raise InvalidDataError(
            f"The pixel range of {image.filename} is ambiguous: its values range from {min_value:g} to {max_value:g}, "
            f"and black is 0{f' and white {white_level}' if white_level else ''} for its sample type. "
            "Rescale the images, or pass them as arrays in an .npz file."
        )
    return max_value


def _decode_linearly(
    image: Any, shape: tuple[int, ...], white_levels: Mapping[str, int], dtype: np.dtype
) -> _DecodedImage:
    """Convert the colors and resize in float64, with no intermediate rounding or clipping."""
    channel_count, height, width = shape
    sample_type, declared_level = get_sample_format(image)
    white_level = white_levels.get(sample_type) or declared_level
    assert white_level is not None
    color_constant = compute_color_lipschitz_constant(image, channel_count)
    color_constant *= (declared_level or white_level) / white_level
    samples = read_samples(image)
    if samples.max_error and white_level != declared_level:
        cause = f"only the high 8 bits of its samples can be decoded, and its white level is {white_level}"
        raise build_image_error(image.filename, cause)
    file_height, file_width, band_count = samples.values.shape
    # Compositing multiplies two samples, which at most doubles their error.
    max_error = 2 * 255 * samples.max_error / white_level

    pixels = samples.values
    if dtype != np.uint8 or (file_height, file_width) != (height, width):
        step = max(1, _BLOCK_VALUE_COUNT // (max(file_height, height) * band_count))
        blocks = (
            convert_colors(samples, slice(start, start + step), white_level, channel_count)
            for start in range(0, file_width, step)
        )
        pixels = np.concatenate([resize_axis(block, 0, height) for block in blocks], axis=1)
        pixels = resize_axis(pixels, 1, width) * (255 / white_level)
        if dtype == np.uint8:  # The header lacked the orientation, so the expected size was transposed.
            pixels, max_error = pixels.round(), 0.5
    pixels = np.broadcast_to(pixels, (height, width, channel_count)).astype(dtype, order="C")
    return _DecodedImage(pixels, (file_height, file_width), color_constant, max_error)


def _enlarge_rows(x: np.ndarray, size: tuple[int, int], dtype: np.dtype, indices: np.ndarray) -> np.ndarray:
    rows = np.empty((len(indices), *size, *x.shape[3:]), dtype)
    for row, index in zip(rows, indices, strict=True):
        row[...] = resize_axis(resize_axis(x[index], 1, size[1]), 0, size[0])
    return rows


def _record_conversion(
    conversion: PixelConversion, index: int, decoded: _DecodedImage, shape: tuple[int, ...], kernel: Kernel
) -> None:
    (file_height, file_width), (_, height, width) = decoded.file_size, shape
    is_resized = (file_height, file_width) != (height, width)
    if not is_resized and decoded.color_lipschitz_constant == 1 and decoded.max_error == 0:
        return
    if is_resized:
        conversion.resized_from[index] = f"{file_width} × {file_height}"
    resize_norm = compute_axis_norm(file_height, height, kernel) * compute_axis_norm(file_width, width, kernel)
    conversion.lipschitz_constant[index] = decoded.color_lipschitz_constant * resize_norm
    conversion.rounding_error[index] = 2 * math.sqrt(math.prod(shape)) * (decoded.max_error / 255 + FLOAT32_ERROR)


def _map_in_threads[T](
    function: Callable[[Path], T], paths: Sequence[Path], description: str, batch_size: int
) -> Iterator[T]:
    # Pillow warns about unusual metadata and large images, and still reads them.
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        track_progress(description, len(paths)) as advance,
    ):
        for start in range(0, len(paths), batch_size):
            tasks = np.array_split(np.array(paths[start : start + batch_size]), _TASK_COUNT)
            for results in pool.map(lambda task: list(map(function, task)), tasks):
                yield from results
                advance(len(results))


def _store_rows(rows: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if fits_in_memory(shape, dtype):
        array = np.empty(shape, dtype)
        for index, row in enumerate(rows):
            array[index] = row
        return array
    byte_count, directory = math.prod(shape) * dtype.itemsize, tempfile.gettempdir()
    if byte_count > shutil.disk_usage(directory).free:
        raise InvalidDataError(
            f"The decoded images need {byte_count / 1e9:.1f} GB in {directory}, which has less free space. "
            "Set TMPDIR to a larger disk, or use a smaller image size."
        )
    with tempfile.TemporaryFile() as file:
        file.writelines(row.tobytes() for row in rows)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)
