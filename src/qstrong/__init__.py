"""Classifiers that are robust to label noise, with a certified ℓ₂ radius for each prediction.

- `QStrongClassifier` trains and certifies a classifier, and `load` reads a saved one. `DeviceNoise` models the
  quantum device on which it may run.
- `find_label_issues` ranks the labels of a table, of images or of texts by the probability that they are incorrect.
- `Smoothed` certifies any PyTorch model by randomized smoothing. `GapSchedule` gives it several noise levels, and
  `Certificates` holds its results. `DenoisedClassifier` puts a denoiser before a classifier that never saw noise.
- `QuantileClipper` clips per-sample gradients in any training loop, and `losses` has the robust loss functions.
- `evaluate` measures accuracy under adversarial attacks, corruptions and device noise.
- `IntrinsicDimension` estimates the intrinsic dimension of a dataset.
- `reproduce` runs the experiments of the Q-STRONG paper.
"""

# The imports are lazy because importing PyTorch takes at least a second.
lazy import qstrong.losses as losses
lazy from qstrong.clipping import QuantileClipper
lazy from qstrong.dimension import IntrinsicDimension
lazy from qstrong.estimators import QStrongClassifier, find_label_issues, load
lazy from qstrong.evaluation import evaluate
lazy from qstrong.models import DenoisedClassifier
lazy from qstrong.quantum import DeviceNoise
lazy from qstrong.reproduction import reproduce
lazy from qstrong.smoothing import Certificates, GapSchedule, Smoothed

__all__ = [
    "Certificates",
    "DenoisedClassifier",
    "DeviceNoise",
    "GapSchedule",
    "IntrinsicDimension",
    "QStrongClassifier",
    "QuantileClipper",
    "Smoothed",
    "evaluate",
    "find_label_issues",
    "load",
    "losses",
    "reproduce",
]
