"""Accuracy on corrupted inputs: image corruptions, heavy-tailed noise, gross outliers and CIFAR-10-C."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data import Dataset, draw_corruption_offsets, read_cifar10c
from qstrong.evaluation.context import EvaluationContext, compute_true_fraction
from qstrong.evaluation.image_corruptions import generate_image_corruptions
from qstrong.exceptions import InvalidParameterError
from qstrong.utils.subsampling import sample_row_indices

_STUDENT_T_SCALES = (0.1, 0.3)
_OUTLIER_FRACTIONS = (0.01, 0.05)


def load_cifar10c(context: EvaluationContext, directory: Path, severity: int) -> dict[str, Dataset]:
    """Check that the model is a CIFAR-10 classifier, and return the dataset of each corruption in `directory`."""
    has_cifar_inputs = context.has_image_inputs and context.inputs.shape[1:] == (3, 32, 32)
    if not (has_cifar_inputs and context.compute_logits(context.inputs[:1]).shape[1] == 10):
        raise InvalidParameterError(
            "CIFAR-10-C requires a model with 10 classes whose inputs are 3×32×32 images with pixels in [0, 1]."
        )
    return read_cifar10c(directory, severity)


def evaluate_corruptions(
    context: EvaluationContext, cifar10c: dict[str, Dataset], max_row_count: int, n: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the base and smoothed accuracy under each corruption. `max_row_count` limits the CIFAR-10-C images."""

    def measure_accuracy(name: str, inputs: np.ndarray, labels: Any = None) -> dict[str, Any]:
        corrupted = replace(
            context,
            inputs=context.inputs.new_tensor(inputs),
            labels=context.labels if labels is None else context.labels.new_tensor(labels),
        )
        return {
            "corruption": name,
            "network": compute_true_fraction(corrupted.is_base_correct(corrupted.inputs)),
            "smoothed": compute_true_fraction(corrupted.is_smoothed_correct(corrupted.inputs, n)),
        }

    records = [measure_accuracy(name, inputs) for name, inputs in _generate_corruptions(context, rng)]
    if cifar10c:
        indices = sample_row_indices(len(next(iter(cifar10c.values()))), max_row_count, rng)
        records += [
            measure_accuracy(name, dataset.x[indices].transpose(0, 3, 1, 2) / 255, dataset.take(indices).y)
            for name, dataset in cifar10c.items()
        ]
    return pd.DataFrame(records)


def _generate_corruptions(context: EvaluationContext, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each corruption's name and the corrupted inputs, starting with the clean inputs."""
    inputs, mask = context.inputs.cpu().numpy(), context.perturbation_mask.cpu().numpy()
    yield "none", inputs
    if context.has_image_inputs:
        channel_axis = 3 if inputs.shape[3] < inputs.shape[1] and inputs.shape[3] <= 4 else 1
        for name, images in generate_image_corruptions(np.moveaxis(inputs, channel_axis, 1), rng):
            yield f"generated {name}", np.moveaxis(images, 1, channel_axis)
    parameters = {f"Student's t noise, scale {scale}": (scale, 0.0) for scale in _STUDENT_T_SCALES}
    parameters |= {f"gross outliers, {fraction:.0%} of values": (0.0, fraction) for fraction in _OUTLIER_FRACTIONS}
    for name, (noise_scale, outlier_fraction) in parameters.items():
        corrupted = inputs + mask * draw_corruption_offsets(inputs.shape, noise_scale, outlier_fraction, rng)
        yield name, corrupted.clip(0, 1) if context.has_image_inputs else corrupted
