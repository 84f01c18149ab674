"""The noise levels of a smoothed classifier, their thresholds, and the gate that decides which noise samples count.

Only the gate imports PyTorch.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
lazy from torch import Tensor

from qstrong.exceptions import InvalidParameterError
from qstrong.utils.validation import check_positive
lazy from qstrong.smoothing.device_policy import convert_to_float64

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class GapSchedule:
    """A cascade of noise levels σ₁ > … > σ_L, with a gate on each noise sample's gap Δ.

    At a level l < L, a sample counts toward its class only if κ·Δ^(−β) ≥ σ_l. The smoothed classifier predicts at the
    first such level where a class has probability above the threshold τ_l, and otherwise the most probable class at
    level L, which has no gate. A single level is the randomized smoothing of Cohen et al. `Smoothed.calibrate` chooses
    a schedule.

    Args:
        levels: The noise standard deviations, strictly decreasing, in the units of the input.
        kappa: The gate's scale κ, above 0.
        beta: The gate's exponent β. If it is negative, samples with a large gap pass the gate at large σ; if it is
            positive, samples with a small gap do. With β = 0 and κ ≥ σ₁, every finite gap of at least 0 passes.
        thresholds: The threshold τ_l of each level but the last, at least 0.5 and below 1. The default is 0.5 for
            each. A higher threshold defers more inputs to the later levels. It takes σ_l·Φ⁻¹(τ_l) from the radii of its
            own level, and allows the later levels that much more.

    Raises:
        InvalidParameterError: If `levels` is not positive and strictly decreasing, `kappa` is not positive, `beta`
            is not finite, or `thresholds` has the wrong length or a value outside [0.5, 1).

    Examples:
        >>> import torch
        >>> from qstrong import GapSchedule, Smoothed
        >>> schedule = GapSchedule(levels=(1.0, 0.25), kappa=0.5, beta=-1)
        >>> print(schedule)
        σ = 1, 0.25; κ = 0.5, β = -1
        >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), schedule)
        >>> smoothed.certify(torch.tensor([[4.0], [0.5]]), n=1_000, seed=0).sigma.tolist()
        [1.0, 0.25]
        >>> print(GapSchedule(levels=(1.0, 0.5, 0.25), kappa=1, beta=0, thresholds=(0.8, 0.7)))
        σ = 1, 0.5, 0.25; κ = 1, β = 0; τ = 0.8, 0.7

    References:
        Jeong and Shin (2023), "Multi-scale Diffusion Denoised Smoothing". The schedule extends their cascade.
    """

    levels: tuple[float, ...]
    kappa: float = 1.0
    beta: float = -1.0
    thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        levels = tuple(self.levels) if isinstance(self.levels, Iterable) else (self.levels,)
        for sigma in levels:
            check_positive("sigma", sigma)
        if not levels or list(levels) != sorted(set(levels), reverse=True):
            raise InvalidParameterError(f"levels must be strictly decreasing, such as (1.0, 0.5), not {levels}.")
        check_positive("kappa", self.kappa)
        if not (isinstance(self.beta, SupportsFloat) and math.isfinite(self.beta)):
            raise InvalidParameterError(f"beta must be a finite number, not {self.beta!r}.")
        object.__setattr__(self, "levels", tuple(map(float, levels)))
        object.__setattr__(self, "kappa", float(self.kappa))
        object.__setattr__(self, "beta", float(self.beta))
        object.__setattr__(self, "thresholds", _check_thresholds(self.thresholds, len(levels)))

    @property
    def threshold_quantiles(self) -> NDArray[np.float64]:
        """Φ⁻¹(τ_l) for each level. It is 0 for the last, whose bounds compare a probability with ½."""
        return ndtri([*self.thresholds, DEFAULT_THRESHOLD])

    def is_gated(self, level_index: int) -> bool:
        """Return whether the gate applies at `level_index`, which is true for every level but the last."""
        return level_index < len(self.levels) - 1

    def passes_gate(self, gap: Tensor, level_index: int) -> Tensor:
        """Return which noise samples pass the gate at `level_index`. A negative or non-finite `gap` never passes.

        The result is on the CPU unless `gap` is on CUDA.
        """
        gap = convert_to_float64(gap)
        return (self.kappa * gap.pow(-self.beta) >= self.levels[level_index]) & (gap >= 0) & gap.isfinite()

    def __str__(self) -> str:
        parts = ["σ = " + ", ".join(f"{sigma:.3g}" for sigma in self.levels)]
        if self.is_gated(0):
            parts.append(f"κ = {self.kappa:.3g}, β = {self.beta:g}")
        if any(threshold != DEFAULT_THRESHOLD for threshold in self.thresholds):
            parts.append("τ = " + ", ".join(f"{threshold:g}" for threshold in self.thresholds))
        return "; ".join(parts)


def convert_to_schedule(sigma: float | GapSchedule) -> GapSchedule:
    """Return `sigma` if it is a schedule, and otherwise the schedule with that single level."""
    return sigma if isinstance(sigma, GapSchedule) else GapSchedule((sigma,))


def _check_thresholds(thresholds: Iterable[float], level_count: int) -> tuple[float, ...]:
    """Return one threshold per level but the last, which is the default if `thresholds` is empty."""
    values = tuple(thresholds) if isinstance(thresholds, Iterable) else (thresholds,)
    # Below ½, two classes could both exceed a threshold, and the top-class bound would not imply the prediction.
    if not all(isinstance(value, Real) and DEFAULT_THRESHOLD <= float(value) < 1 for value in values):
        raise InvalidParameterError(f"thresholds must be numbers of at least 0.5 and below 1, not {values}.")
    if len(values) not in (0, level_count - 1):
        raise InvalidParameterError(
            f"thresholds must hold one value for each level but the last: {level_count - 1}, not {len(values)}."
        )
    return tuple(map(float, values)) or (DEFAULT_THRESHOLD,) * (level_count - 1)
