"""The image preprocessor: a channels-first layout, with one offset and scale for all pixels."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from qstrong.data.lazy_array import LazyArray, iter_row_slices
from qstrong.data.limits import check_limit
from qstrong.data.preprocessing.base import Preprocessor
from qstrong.data.preprocessing.json_keys import IMAGE_KEYS, IMAGE_KIND, KIND_KEY, deserialize_fields, serialize_fields
from qstrong.data.preprocessing.validation import are_finite_numbers, check_scale, to_array_or_frame
from qstrong.exceptions import CorruptModelError, InvalidDataError, InvalidParameterError

# Noise and attacks keep pixels within a few times their range. An omitted division by 16 or 255 does not.
_MAX_RANGE_RATIO = 8


def build_decoded_dtype(min_peak: float, white_levels: Mapping[str, int]) -> np.dtype:
    """Return float32 with metadata that marks decoded image files, whose range is 0 to 255 like that of uint8.

    Indexing preserves the metadata, so `fit_image_preprocessor` receives it with any subset of the rows.

    Args:
        min_peak: The smallest maximum of any image that is not all black.
        white_levels: The white level with which each container sample type was read.
    """
    return np.dtype(np.float32, metadata={"min_peak": min_peak, "white_levels": dict(white_levels)})


def _is_decoded(x: Any, min_value: float, max_value: float) -> bool:
    """Return whether `x` holds decoded files. Arithmetic preserves the metadata, so its range is checked too."""
    return min_value >= 0 and (x.dtype.metadata or {}).get("min_peak", math.inf) <= max_value <= 255


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """The preprocessor for images. A pixel becomes (x − `offset`) / `scale`.

    Attributes:
        pixel_min: The value of black in training.
        pixel_max: The value of white in training.
        has_unit_range: Whether any training image had non-integer pixels and stayed within [0, 1].
        resampling: The kernel with which image files are resized, without rounding. None in a format-1 model, whose
            files are read by `format1_decoding`.
        white_levels: The sample value of white in image files, for the sample types where training inferred it.
            None in a format-1 model.
    """

    channel_count: int
    height: int
    width: int
    pixel_min: float
    pixel_max: float
    has_unit_range: bool
    offset: float
    scale: float
    resampling: Literal["bilinear"] | None = None
    white_levels: dict[str, int] | None = None

    def __post_init__(self) -> None:
        if not all(type(size) is int and size > 0 for size in self.shape):
            raise InvalidDataError("the image dimensions must be positive integers")
        is_finite = are_finite_numbers(self.pixel_min, self.pixel_max, self.offset, self.scale)
        if not (is_finite and self.scale > 0 and self.pixel_max - self.pixel_min > 0):
            raise InvalidDataError("the pixel range and scale must be finite and positive")
        if (self.resampling, self.white_levels) != (None, None) and not (
            self.resampling == "bilinear"
            and isinstance(self.white_levels, dict)
            and all(type(level) is int and level > 0 for level in self.white_levels.values())
        ):
            raise InvalidDataError("resampling must be 'bilinear', and white_levels must hold positive integers")
        check_limit("pixels per image", self.height * self.width, "X")

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields = deserialize_fields(saved, IMAGE_KEYS, ignored_keys=[KIND_KEY])
        if type(fields["has_unit_range"]) is not bool:
            raise CorruptModelError(f"{IMAGE_KEYS['has_unit_range']!r} must be a boolean")
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps({KIND_KEY: IMAGE_KIND, **serialize_fields(self, IMAGE_KEYS)}))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channel_count, self.height, self.width)

    @property
    def n_features(self) -> int:
        return math.prod(self.shape)

    @property
    def units(self) -> str:
        if (self.offset, self.scale) == (self.pixel_min, self.pixel_max - self.pixel_min):
            return "pixels in [0, 1]"
        return "pixel values as given" if self.scale == 1 else f"pixel values divided by {self.scale:g}"

    def _build_lazy_transform(self, x: Any) -> LazyArray:
        x = to_array_or_frame(x)
        channels_last = (self.height, self.width, self.channel_count)
        if x.shape[1:] not in (self.shape, channels_last) and (1, *x.shape[1:]) != self.shape:
            raise InvalidDataError(
                f"X has shape {x.shape}, but the model takes a batch of {self.height} × {self.width} images with "
                f"{self.channel_count} channel(s). Pass shape (N, {str(self.shape)[1:]} or "
                f"(N, {str(channels_last)[1:]}; for one image, pass image[None]."
            )
        if x.dtype != np.uint8 or (self.pixel_min, self.pixel_max) != (0, 255):
            min_value, max_value, has_unit_range = _measure_pixel_range(x)
            self._check_range(min_value, max_value, has_unit_range and not _is_decoded(x, min_value, max_value))
        return LazyArray(partial(self._transform_rows, x), np.arange(len(x)))

    def _check_range(self, min_value: float, max_value: float, has_unit_range: bool) -> None:
        """Raise InvalidDataError if the inputs' pixel range shows that their scale differs from that of training."""
        tolerance = _MAX_RANGE_RATIO * (self.pixel_max - self.pixel_min)
        is_too_large = min_value < self.pixel_max - tolerance or max_value > self.pixel_min + tolerance
        expects_large_values = not self.has_unit_range and self.pixel_max >= _MAX_RANGE_RATIO
        is_too_small = has_unit_range and expects_large_values and min_value >= 0 and max_value <= 1
        if is_too_large or is_too_small:
            raise InvalidDataError(
                f"The pixels range from {min_value:g} to {max_value:g}, but the model was trained on pixels from "
                f"{self.pixel_min:g} to {self.pixel_max:g}. Pass the images on the scale that they had in training."
            )

    def _transform_rows(self, x: Any, row_indices: np.ndarray) -> np.ndarray:
        images = np.asarray(x[row_indices])
        if images.shape[1:] != self.shape:
            images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        # uint8 pixels and decoded files are exact in float32, where division is several times faster.
        is_exact = images.dtype == np.uint8 or (images.dtype == np.float32 and images.dtype.metadata is not None)
        pixels: np.ndarray = images.astype(np.float32 if is_exact else np.float64, order="C")
        pixels -= self.offset
        pixels /= self.scale
        return pixels.astype(np.float32, copy=False)


def _measure_pixel_range(x: Any) -> tuple[float, float, bool]:
    """Return the minimum and maximum pixel, and whether any image has non-integer pixels and stays within [0, 1]."""
    if x.dtype.kind not in "biuf":
        raise InvalidDataError(f"The images have the dtype {x.dtype}. Convert them to real numbers.")
    if 0 in x.shape:
        raise InvalidDataError(f"X has shape {x.shape}, so it has no pixels. Pass at least one image.")
    min_value, max_value, has_unit_range = math.inf, -math.inf, False
    for block in iter_row_slices(x.shape):
        images = x[block]
        block_min, block_max = float(images.min()), float(images.max())
        if not are_finite_numbers(block_min, block_max):
            index = block.start + np.argwhere(~np.isfinite(images))[0, 0]
            raise InvalidDataError(f"Image {index} contains NaN or infinity. Fill in those pixels or remove the image.")
        min_value, max_value = min(min_value, block_min), max(max_value, block_max)
        if x.dtype.kind == "f" and not has_unit_range:
            pixels = images.reshape(len(images), -1)
            unit_range_pixels = pixels[(pixels.min(1) >= 0) & (pixels.max(1) <= 1)]
            has_unit_range = not np.array_equal(unit_range_pixels, unit_range_pixels.round())
    return min_value, max_value, has_unit_range


def _infer_image_shape(batch_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return (channels, height, width) for a batch in the layout NHW, NHWC or NCHW."""
    if len(batch_shape) == 3:
        return 1, batch_shape[1], batch_shape[2]
    _, first, middle, last = batch_shape
    # The channel axis has size 1 or 3, else size at most 4, else a size that differs from a square image's side.
    for is_channels_first, is_channels_last in [
        (first in (1, 3), last in (1, 3)),
        (first <= 4, last <= 4),
        (middle == last, first == middle),
    ]:
        if is_channels_first and is_channels_last:
            break
        if is_channels_first or is_channels_last:
            return (first, middle, last) if is_channels_first else (last, first, middle)
    raise InvalidDataError(
        f"X has shape {batch_shape}, which could be (N, channels, height, width) or (N, height, width, channels). "
        "Pad the images to a square whose side exceeds 4 and differs from the number of channels, or flatten them to "
        "(N, features) and set scale."
    )


def fit_image_preprocessor(x: Any, scale: Any) -> ImagePreprocessor:
    shape = _infer_image_shape(x.shape)
    is_uint8 = x.dtype == np.uint8 and 0 not in x.shape
    pixel_min, pixel_max, has_unit_range = (0.0, 255.0, False) if is_uint8 else _measure_pixel_range(x)
    if _is_decoded(x, pixel_min, pixel_max):
        pixel_min, pixel_max, has_unit_range = 0.0, 255.0, False
    # Resampling and rounding can leave pixels slightly outside [0, 1].
    elif pixel_min >= -1e-3 and pixel_max <= 1 + 1e-3:
        pixel_min, pixel_max = 0.0, 1.0
    elif pixel_min == pixel_max:
        pixel_min, pixel_max = min(pixel_min, 0.0), max(pixel_max, 0.0)
    if scale is None:
        offset, pixel_scale = pixel_min, pixel_max - pixel_min
    elif (scales := check_scale(scale)).size == 1:
        offset, pixel_scale = 0.0, scales.item()
    else:
        raise InvalidParameterError(
            f"Images take one scale for all pixels, not {scales.size}. Pass one number, such as 255."
        )
    white_levels = (x.dtype.metadata or {}).get("white_levels", {})
    return ImagePreprocessor(
        *shape, pixel_min, pixel_max, has_unit_range, offset, pixel_scale, "bilinear", white_levels
    )
