"""Five image corruptions, with the parameters of severity 3 for 32×32 images in Hendrycks and Dietterich (2019).

They are generated for any images, and are not the CIFAR-10-C dataset.
"""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

_GAUSSIAN_SIGMA = 0.08
_PHOTON_COUNT = 100
_IMPULSE_FRACTION = 0.03
_CONTRAST_FACTOR = 0.4
_JPEG_QUALITY = 58


def generate_image_corruptions(images: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each corruption's name and the corrupted `images`, which have shape (N, C, H, W) and values in [0, 1]."""
    channel_means, is_impulse = images.mean((2, 3), keepdims=True), rng.random(images.shape) < _IMPULSE_FRACTION
    yield f"Gaussian noise, σ = {_GAUSSIAN_SIGMA}", rng.normal(images, _GAUSSIAN_SIGMA).clip(0, 1)
    yield f"shot noise, {_PHOTON_COUNT} photons", (rng.poisson(images * _PHOTON_COUNT) / _PHOTON_COUNT).clip(0, 1)
    yield f"impulse noise, {_IMPULSE_FRACTION:.0%}", np.where(is_impulse, rng.integers(2, size=images.shape), images)
    yield f"contrast × {_CONTRAST_FACTOR}", channel_means + _CONTRAST_FACTOR * (images - channel_means)
    yield f"JPEG, quality {_JPEG_QUALITY}", np.stack([_apply_jpeg_compression(image) for image in images])


def _apply_jpeg_compression(image: np.ndarray) -> np.ndarray:
    """Encode and decode `image`. JPEG stores grayscale or RGB, so other channel counts are compressed per channel."""
    if len(image) not in (1, 3):
        return np.concatenate([_apply_jpeg_compression(channel[None]) for channel in image])
    pixels, buffer = np.rint(255 * image).astype(np.uint8), io.BytesIO()
    pil_image = Image.fromarray(pixels[0] if len(image) == 1 else pixels.transpose(1, 2, 0))
    pil_image.save(buffer, "jpeg", quality=_JPEG_QUALITY)
    return np.atleast_3d(np.asarray(Image.open(buffer))).transpose(2, 0, 1) / 255
