"""Data augmentation: the noise samples that the network trains on."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.config import Augmentation
from qstrong.data import iter_row_slices
from qstrong.models import PretrainedBackbone


class NoiseSamples(NamedTuple):
    """The training inputs for a batch of B rows.

    Attributes:
        inputs: Of shape (samples, B, …).
        sigmas: Each row's noise level, of shape (B, 1, …), or None if the inputs are cached features.
        teacher_probs: The (B, classes) targets of the rows that were replaced by synthetic ones, and 0 for the others.
    """

    inputs: Tensor
    sigmas: Tensor | None = None
    teacher_probs: Tensor | None = None


# Its arguments are the row indices and the number of samples per row.
type Augmenter = Callable[[Tensor, int], NoiseSamples]

# Forward passes of a frozen encoder: about two minutes for a small vision transformer on two cores.
_FEATURE_CACHE_TARGET_SIZE = 4_000
# Relative to each cached feature's standard deviation.
_FEATURE_NOISE_SCALE = 0.5
_MAX_AFFINE_MAGNITUDE = 0.1
# Above this row count, the magnitude decreases as 1 / √rows.
_FULL_AFFINE_MAX_ROW_COUNT = 10_000
_MAX_PRELOAD_MEMORY_FRACTION = 0.25
# In a larger class, jitter only blurs the decision boundary.
MAX_JITTERED_CLASS_SIZE = 40


def build_noise_augmenter(
    inputs: Any,
    sigmas: tuple[float, ...],
    perturbation_mask: np.ndarray | None,
    augmentation: Augmentation,
    device: torch.device,
) -> Augmenter:
    """Return an augmenter that applies `augmentation` to images, and then adds unclipped Gaussian noise.

    Each row draws one of `sigmas` for all its samples. The noise is independent between samples, and is added only
    where `perturbation_mask` is true.
    """
    sigma_choices = torch.tensor(sigmas, dtype=torch.float32, device=device)
    is_perturbed = 1 if perturbation_mask is None else torch.tensor(perturbation_mask, device=device)
    preloaded_inputs = _preload_to_device(inputs, device)
    # Affine augmentation substitutes for more data but reduces accuracy at large radii, so large data gets less.
    affine_magnitude = _MAX_AFFINE_MAGNITUDE * min(1, (_FULL_AFFINE_MAX_ROW_COUNT / len(inputs)) ** 0.5)

    def draw_samples(row_indices: Tensor, sample_count: int) -> NoiseSamples:
        if preloaded_inputs is None:
            batch = torch.from_numpy(inputs[row_indices.cpu().numpy()]).to(device)
        else:
            batch = preloaded_inputs[row_indices]
        if batch.ndim == 4 and augmentation == "warp":
            batch = apply_random_affine(batch, affine_magnitude)
        elif batch.ndim == 4 and augmentation == "crop":
            batch = apply_random_crop_and_flip(batch)
        row_sigmas = sigma_choices[torch.randint(len(sigmas), (len(batch), *[1] * (batch.ndim - 1)), device=device)]
        noise = batch.new_empty(sample_count, *batch.shape).normal_()
        return NoiseSamples(batch.addcmul(noise, row_sigmas * is_perturbed), row_sigmas)

    return draw_samples


def add_rare_class_jitter(
    augmenter: Augmenter, labels: np.ndarray, perturbation_mask: np.ndarray | None, device: torch.device
) -> Augmenter:
    """Shift the rows of a small class at random. Otherwise the network overfits them, and misclassifies new ones.

    For a class of n rows, the shift has about 1/√n of the data's covariance, in excess of the largest class's, and
    fades to 0 at `MAX_JITTERED_CLASS_SIZE`. It is a multiple of the difference of two other rows of the batch.
    """
    class_sizes = np.bincount(labels).clip(1)
    variances = (1 - class_sizes / MAX_JITTERED_CLASS_SIZE).clip(0) / np.sqrt(class_sizes)
    class_scales = np.sqrt((variances - variances.min()) / 2)
    row_scales = torch.tensor(class_scales[labels], dtype=torch.float32, device=device)
    is_perturbed = 1 if perturbation_mask is None else torch.tensor(perturbation_mask, device=device)

    def draw_samples(row_indices: Tensor, sample_count: int) -> NoiseSamples:
        samples = augmenter(row_indices, sample_count)
        differences = samples.inputs[0].roll(1, 0) - samples.inputs[0].roll(2, 0)
        return samples._replace(inputs=samples.inputs + row_scales[row_indices, None] * is_perturbed * differences)

    return draw_samples


def build_feature_augmenter(
    encoder: PretrainedBackbone, images: Any, sigmas: tuple[float, ...], progress: bool | None
) -> tuple[Augmenter, np.ndarray]:
    """Return an augmenter that samples cached features, and the features of the clean images.

    The frozen `encoder` is too slow to run at every step, so it runs once on each clean image and on a few noise
    samples of it.
    """
    noise_sample_count = min(max(_FEATURE_CACHE_TARGET_SIZE // len(images) - 1, len(sigmas)), 8 * len(sigmas))
    cached_sigmas = [0.0, *(sigmas[index % len(sigmas)] for index in range(noise_sample_count))]
    feature_cache = torch.stack([encoder.extract_features(images, sigma, progress) for sigma in cached_sigmas])
    # Without noise in feature space, the network would memorize so few samples.
    noise_std = _FEATURE_NOISE_SCALE * feature_cache.flatten(0, 1).std(0)

    def draw_samples(row_indices: Tensor, sample_count: int) -> NoiseSamples:
        cache_indices = torch.randint(len(feature_cache), (sample_count, len(row_indices)), device=row_indices.device)
        features = feature_cache[cache_indices, row_indices]
        return NoiseSamples(features + noise_std * torch.randn_like(features))

    return draw_samples, feature_cache[0].cpu().numpy()


def apply_random_affine(images: Tensor, magnitude: float) -> Tensor:
    """Translate, scale, shear and rotate each image, each by up to the fraction `magnitude` of its half-width."""
    offsets = images.new_empty(len(images), 2, 3).uniform_(-magnitude, magnitude)
    grid = F.affine_grid(offsets + torch.eye(2, 3, device=images.device), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def apply_random_crop_and_flip(images: Tensor) -> Tensor:
    """Zero-pad by an eighth of the short side, crop at random, and flip horizontally at random, as for CIFAR-10."""
    image_count, _, height, width = images.shape
    padding, device = min(height, width) // 8, images.device
    top, left = torch.randint(2 * padding + 1, (2, image_count, 1), device=device)
    y_indices, x_indices = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    x_indices = x_indices.where(torch.rand(image_count, 1, device=device) < 0.5, x_indices.flip(1))
    padded_images = F.pad(images, (padding,) * 4).permute(0, 2, 3, 1)
    image_indices = torch.arange(image_count, device=device)[:, None, None]
    return padded_images[image_indices, y_indices[:, :, None], x_indices[:, None]].permute(0, 3, 1, 2)


def _preload_to_device(inputs: Any, device: torch.device) -> Tensor | None:
    """Copy `inputs` to a CUDA device with enough free memory, so that no step waits for a transfer; or return None."""
    if device.type != "cuda":
        return None
    if 4 * math.prod(inputs.shape) > _MAX_PRELOAD_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return None
    preloaded_inputs = torch.empty(inputs.shape, device=device)
    for row_slice in iter_row_slices(inputs.shape):
        preloaded_inputs[row_slice] = torch.tensor(inputs[row_slice])
    return preloaded_inputs
