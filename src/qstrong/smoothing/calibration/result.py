"""The result of calibration."""

from dataclasses import dataclass

from qstrong.smoothing.schedule import GapSchedule


@dataclass(frozen=True)
class Calibration:
    """The result of `Smoothed.calibrate`, stored in the `calibration` attribute of the classifier that it returns.

    The accuracies are forecasts for the validation inputs, not certificates. They have the weights that `calibrate`
    used, so by default they are class-balanced.

    Attributes:
        schedule: The selected schedule.
        accuracy: Its estimated certified accuracy, averaged over `radii`.
        best_fixed_sigma: The single noise level with the highest estimate, regardless of the limits on lost accuracy.
        best_fixed_accuracy: The same estimate for `best_fixed_sigma`.
        radii: The target radii.

    Examples:
        >>> import torch
        >>> from qstrong import Smoothed
        >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
        >>> calibration = smoothed.calibrate([[-3.0], [3.0]], [0, 1], radii=[0, 2.5], seed=0).calibration
        >>> calibration.best_fixed_sigma, calibration.best_fixed_accuracy
        (1.0, 1.0)
    """

    schedule: GapSchedule
    accuracy: float
    best_fixed_sigma: float
    best_fixed_accuracy: float
    radii: tuple[float, ...]
