"""Denoised smoothing on CIFAR-10, for a Conv-4 that was trained on clean images only.

python -m benchmarks.denoising TEST_IMAGES CIFAR10 [--images 20] [-n 50] [--sigmas 0.25] [--device cuda]

TEST_IMAGES is an .npz file with uint8 images `x` of shape (count, 32, 32, 3) and labels `y`. CIFAR10 is a directory of
the binary batches, whose training split is read.
"""

import argparse
import functools
import math

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from benchmarks.certify import certify_with_loop, count_samples
from benchmarks.interleaving import measure_interleaved
from benchmarks.timing import add_device_argument, describe_hardware
from qstrong import DenoisedClassifier, Smoothed
from qstrong.data.loading import load_tensor_inputs
from qstrong.models.backbones import conv4
from qstrong.smoothing.sigma_argument import bind_sigma

ERROR_SIGMAS = (0.25, 0.5, 1.0)
RADII_PER_SIGMA = (0, 0.5, 1, 2, 3)
TRAINING_BATCH_SIZE = 128
TIMING_SAMPLE_COUNT, TIMING_ROUND_COUNT = 40, 3


def load_images(source, use_training_split=False):
    dataset, _ = load_tensor_inputs(source, use_training_split)
    return torch.from_numpy(np.array(dataset.x[:])), torch.from_numpy(np.array(dataset.y)).long()


def train_classifier(x, y, epochs):
    """Return a Conv-4 that was trained without noise or augmentation."""
    model = conv4(x.shape[1:], 10).to(x.device)
    optimizer = torch.optim.AdamW(model.parameters())
    step_count = math.ceil(epochs * len(x) / TRAINING_BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=step_count)
    for indices in torch.randint(len(x), (step_count, TRAINING_BATCH_SIZE)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[indices]), y[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


@torch.no_grad()
def compute_accuracy(model, x, y):
    return 100 * (model(x).argmax(1) == y).float().mean().item()


@torch.no_grad()
def measure_denoising(denoised, x, y, sigma, batch_size):
    """Return the RMS error and the base classifier's accuracy on one noise sample of each image."""
    noisy = x + sigma * torch.randn_like(x)
    estimate = torch.cat([denoised.denoise(batch, sigma) for batch in noisy.split(batch_size)])
    return {
        "σ": sigma,
        "timestep": denoised.denoiser.find_timestep(sigma),
        "RMS error": (estimate - x).square().mean().sqrt().item(),
        "accuracy (%), noisy": compute_accuracy(denoised.model, noisy, y),
        "accuracy (%), denoised": compute_accuracy(denoised.model, estimate, y),
    }


def measure_certified_accuracy(smoothed, x, y, n):
    """Return the certified accuracy at each multiple of σ in `RADII_PER_SIGMA` that `n` samples can certify."""
    certificates = smoothed.certify(x, n=n, seed=0)
    radii = [
        radius for ratio in RADII_PER_SIGMA if (radius := ratio * smoothed.schedule.levels[0]) < certificates.reach
    ]
    return {
        f"r = {radius:g}": 100 * value for radius, value in zip(radii, certificates.accuracy(y, radii), strict=True)
    }


def measure_sample_seconds(smoothed, image, batch_size):
    """Return the seconds per noise sample of a prepared `smoothed`, and of a plain loop over its base classifier."""
    n, sigma = TIMING_SAMPLE_COUNT, smoothed.schedule.levels[0]
    run_loop = functools.partial(certify_with_loop, bind_sigma(smoothed.model, sigma), image, n, batch_size, sigma)
    run_qstrong = functools.partial(smoothed.certify, image, n=n, progress=False)
    jobs = {"plain loop": (run_loop, count_samples(n)), "qstrong": (run_qstrong, count_samples(n))}
    return measure_interleaved(jobs, TIMING_ROUND_COUNT)


def print_table(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).round(3).to_string(index=False, na_rep='')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test_images")
    parser.add_argument("cifar10")
    parser.add_argument("--denoiser", default="google/ddpm-cifar10-32")
    parser.add_argument("--images", type=int, default=20, help="number of images to certify")
    parser.add_argument("-n", type=int, default=50, help="noise samples per image")
    parser.add_argument("--sigmas", type=float, nargs="+", default=[0.25], help="noise levels to certify")
    parser.add_argument("--error-images", type=int, default=100, help="number of images for the denoising error")
    parser.add_argument("--epochs", type=float, default=3, help="training epochs of the classifier")
    parser.add_argument("--batch-size", type=int, default=16, help="for the denoising error and the plain loop")
    add_device_argument(parser)
    options = parser.parse_args()

    torch.manual_seed(0)
    print(describe_hardware(options.device))
    x, y = (tensor.to(options.device) for tensor in load_images(options.test_images))
    train_x, train_y = (tensor.to(options.device) for tensor in load_images(options.cifar10, use_training_split=True))
    model = train_classifier(train_x, train_y, options.epochs)
    print(f"Accuracy without noise, on {len(x):,} images: {compute_accuracy(model, x, y):.1f}%")
    denoised = DenoisedClassifier(model, options.denoiser)

    error_x, error_y = x[: options.error_images], y[: options.error_images]
    rows = [measure_denoising(denoised, error_x, error_y, sigma, options.batch_size) for sigma in ERROR_SIGMAS]
    print_table(f"One noise sample of each of {len(error_x):,} images", rows)

    x, y, rows = x[: options.images], y[: options.images].cpu(), []
    for sigma in options.sigmas:
        for base_classifier in (model, denoised):
            smoothed = Smoothed(base_classifier, sigma, device=options.device)
            settings = {"σ": sigma, "denoiser": base_classifier is denoised}
            rows.append(settings | measure_certified_accuracy(smoothed, x, y, options.n))
    print_table(f"Certified accuracy (%) on {len(x):,} images, n = {options.n:,}", rows)
    print_table("Seconds per noise sample", [measure_sample_seconds(smoothed, x[:1], options.batch_size)])


if __name__ == "__main__":
    main()
