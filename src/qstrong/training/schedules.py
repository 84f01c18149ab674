"""Hyperparameter schedules and data-dependent defaults. `progress_fraction` runs from 0 to 1 over training."""

import math
from typing import SupportsFloat

from qstrong.config import PRESETS, TrainingConfig, TrainingRecipe

# Until this progress fraction the network trains on the given labels with cross-entropy, or with a Huber loss close to
# it. Otherwise some classes would never be learned.
LABEL_WARM_UP_FRACTION = 0.15
_LEARNING_RATE_WARM_UP_FRACTION = 0.05


def compute_learning_rate(config: TrainingConfig, progress_fraction: float) -> float:
    """Return the learning rate: a linear warm-up times a cosine decay."""
    warm_up_factor = min(1.0, progress_fraction / _LEARNING_RATE_WARM_UP_FRACTION)
    return config.learning_rate * warm_up_factor * (1 + math.cos(math.pi * progress_fraction)) / 2


def compute_clip_quantile(config: TrainingConfig, progress_fraction: float, mean_gap: SupportsFloat) -> float:
    """Return the clipping quantile: linear in time or, for the "gap" schedule, near the final one at a small gap.

    By default the adaptive loss is not clipped. Its targets already correct noisy labels, so clipping would only
    down-weight hard examples.
    """
    if config.quantile is None and config.loss == "adaptive" and config.steering == "time":
        return 1.0
    initial_quantile, final_quantile = config.quantile or TrainingConfig.paper_clip_quantiles
    if config.steering == "gap":
        return initial_quantile - (initial_quantile - final_quantile) / (1 + float(mean_gap))
    return initial_quantile + (final_quantile - initial_quantile) * progress_fraction


def compute_huber_tau(progress_fraction: float) -> float:
    """Return the Huber threshold τ. It increases from 0.01, which is close to plain cross-entropy, to 1."""
    return 0.01 + 0.99 * min(1.0, progress_fraction / LABEL_WARM_UP_FRACTION)


def compute_ramp_up(progress_fraction: float) -> float:
    """Return the factor on the consistency weight and the adversarial epsilon.

    It starts at 0, because a network that ignores its input is perfectly consistent and adversarially robust.
    """
    return min(1.0, 3 * progress_fraction)


def compute_weight_decay(config: TrainingConfig, recipe: TrainingRecipe, step_count: int) -> float:
    """Return the weight decay. By default, the initial weights decay by the same factor for any `step_count` ≥ 500."""
    if config.weight_decay is not None:
        return config.weight_decay
    return recipe.total_weight_decay / (config.learning_rate * max(step_count, 500))


def compute_epoch_count(config: TrainingConfig, recipe: TrainingRecipe, row_count: int) -> int:
    """Return the number of epochs. At standard effort it is 70 for a thousand rows, 11 for MNIST, 3 for a million."""
    standard_epoch_count = min(100, 70 * (row_count / 1_000) ** -0.46 * recipe.epoch_factor)
    return config.epochs or math.ceil(PRESETS[config.effort].epoch_multiplier * standard_epoch_count)


def compute_batch_size(config: TrainingConfig, recipe: TrainingRecipe, row_count: int, is_convolutional: bool) -> int:
    """Return the batch size. The default is about 2√row_count, so that small data still gets many steps."""
    max_batch_size = PRESETS[config.effort].max_image_batch_size if is_convolutional else 1024
    batch_size = 2 ** round(math.log2(row_count) / 2 + math.log2(recipe.batch_size_factor))
    return config.batch_size or min(max(batch_size, 64), max_batch_size)
