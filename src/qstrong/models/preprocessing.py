"""A Hugging Face image processor as a differentiable function of noisy pixels.

A processor rounds and clips to 8 bits, so it cannot run after the noise. Its parameters are measured from its output on
probe images, because each processor class gives its options a different meaning.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from qstrong.exceptions import UnsupportedModelError
from qstrong.utils.devices import translate_allocation_errors

_INTERPOLATION_MODES = ("bilinear", "bicubic", "nearest-exact", "nearest")
# A processor resizes the short side to at most this multiple of its crop. The usual ratio is 256 / 224.
_MAX_RESIZE_RATIO = 2
# The processor rounds after each of its two passes, and bicubic weights amplify the first error.
_TOLERANCE = 2 / 255


class Preprocessing(TypedDict):
    """Resize to `size`, crop `crop_size` at `crop_offset`, and map each pixel to `weight` @ pixel + `bias`."""

    mode: str
    size: list[int]
    crop_offset: list[int]
    crop_size: list[int]
    weight: list[list[float]]
    bias: list[float]


@contextmanager
def translate_model_errors() -> Iterator[None]:
    """Raise `UnsupportedModelError` if a Hugging Face model or processor fails. Use it only around calls to them."""
    try:
        with translate_allocation_errors():
            yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(str(error)) from error


def apply_preprocessing(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return the model's `pixel_values` for NCHW `images` in [0, 1]. Grayscale is repeated over the channels."""
    (top, left), (height, width) = preprocessing["crop_offset"], preprocessing["crop_size"]
    images = _resize_images(images, preprocessing["size"], preprocessing["mode"])[
        ..., top : top + height, left : left + width
    ]
    weight, bias = images.new_tensor(preprocessing["weight"]), images.new_tensor(preprocessing["bias"])
    return F.conv2d(images.expand(-1, weight.shape[1], -1, -1), weight[..., None, None], bias)


def measure_preprocessing(processor: Any, shape: Sequence[int]) -> Preprocessing:
    """Return the transform that `processor` applies to images of `shape` = (channels, height, width).

    Raises:
        UnsupportedModelError: `Preprocessing` cannot represent the transform.
    """
    channel_count, height, width = shape
    rng = np.random.default_rng(0)

    def run_processor(pixels: Any) -> Tensor:
        array = np.broadcast_to(pixels, (height, width, channel_count)).astype(np.uint8)
        with translate_model_errors():
            image = Image.fromarray(array[..., 0] if channel_count == 1 else array)
            values = processor(images=image, return_tensors="pt")["pixel_values"]
        if values.ndim != 4 or len(values) != 1:
            raise UnsupportedModelError(f"its image processor returns patches or tiles of shape {tuple(values.shape)}")
        return values[0].float()

    def draw_probe_image(*size: int) -> np.ndarray:
        # Exclude values near 0 and 255, so that the processor does not clip bicubic overshoot.
        return rng.integers(64, 192, size)

    black_output = run_processor(0)
    crop_size, bias = list(black_output.shape[1:]), black_output.flatten(1).median(1).values
    primaries = [run_processor(255 * color).flatten(1).median(1).values - bias for color in np.eye(channel_count)]
    weight = torch.stack(primaries, dim=1)

    def invert_colors(values: Tensor) -> Tensor:
        return torch.einsum("ij,jhw->ihw", torch.linalg.pinv(weight), values - bias[:, None, None])

    # An image that varies along one axis shows that axis's resizing and cropping alone.
    column, row = draw_probe_image(height, 1, 1), draw_probe_image(1, width, 1)
    profiles = [(column, invert_colors(run_processor(column))[0, :, 0]), (row, invert_colors(run_processor(row))[0, 0])]
    probe = draw_probe_image(height, width, channel_count)
    expected, images = run_processor(probe), torch.tensor(probe / 255, dtype=torch.float32).permute(2, 0, 1)[None]
    max_scale, errors = max(1, _MAX_RESIZE_RATIO * max(crop_size) / min(height, width)), []
    for mode in _INTERPOLATION_MODES:
        lengths, offsets = zip(*(_fit_axis(*profile, mode, max_scale) for profile in profiles), strict=True)
        preprocessing = Preprocessing(
            mode=mode,
            size=list(lengths),
            crop_offset=list(offsets),
            crop_size=crop_size,
            weight=weight.tolist(),
            bias=bias.tolist(),
        )
        difference = (apply_preprocessing(images, preprocessing)[0] - expected).abs()
        errors.append(((difference / weight.abs().sum(1)[:, None, None]).max().item(), preprocessing))
    error, preprocessing = min(errors, key=lambda candidate: candidate[0])
    if not error <= _TOLERANCE:
        raise UnsupportedModelError(
            f"its {type(processor).__name__} does more to a {width} × {height} image than a nearest, bilinear or "
            f"bicubic resize, a center crop and an affine color map (they differ by {255 * error:.0f} of 255 levels)"
        )
    return preprocessing


def _fit_axis(signal: np.ndarray, target: Tensor, mode: str, max_scale: float) -> tuple[int, int]:
    """Return the resized length and center crop offset that best turn the 8-bit `signal` into `target`."""
    source, crop_length = torch.tensor(signal / 255, dtype=torch.float32).view(1, 1, 1, -1), len(target)
    best_fit = (float("inf"), crop_length, 0)
    for length in range(crop_length, int(max_scale * signal.size) + 1):
        resized = _resize_images(source, [1, length], mode).flatten()
        # Libraries round an odd margin up or down.
        for offset in {(length - crop_length) // 2, (length - crop_length + 1) // 2}:
            best_fit = min(best_fit, ((resized[offset : offset + crop_length] - target).norm().item(), length, offset))
    return best_fit[1:]


def _resize_images(images: Tensor, size: list[int], mode: str) -> Tensor:
    if list(images.shape[2:]) == size:
        return images
    return F.interpolate(images, size, mode=mode, antialias=not mode.startswith("nearest"))
