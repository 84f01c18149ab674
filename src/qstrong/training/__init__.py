"""Training under Gaussian noise: the loop, its objective, schedules, augmentation and checkpoints."""

from qstrong.training.checkpoint import Checkpoint
from qstrong.training.fitting import FitResult, TrainingData, fit_network
from qstrong.training.noise_levels import select_noise_levels
from qstrong.training.weights import TrainingWeights, convert_class_weight

__all__ = [
    "Checkpoint",
    "FitResult",
    "TrainingData",
    "TrainingWeights",
    "convert_class_weight",
    "fit_network",
    "select_noise_levels",
]
