"""Target radii: the radii at which certified accuracy is reported. This module does not import PyTorch."""

import math
import warnings
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

import numpy as np

from qstrong.config import SamplingConfig
from qstrong.exceptions import InvalidParameterError, UncertifiableRadiusWarning
from qstrong.smoothing.bounds import (
    FloatArray,
    compute_max_level_radii,
    compute_required_bound,
    compute_required_sample_count,
)
from qstrong.smoothing.schedule import GapSchedule, convert_to_schedule

_MAX_PRACTICAL_SAMPLE_COUNT = 1e12


def build_radius_grid(sigma: float | GapSchedule, sampling: SamplingConfig) -> tuple[float, ...]:
    """Return 0, σ/2, σ, … below the maximum certifiable radius. For a schedule, σ is its largest level."""
    schedule = convert_to_schedule(sigma)
    filter_certifiable_radii((0.0,), schedule, sampling)
    step_size = schedule.levels[0] / 2
    step_count = math.ceil(compute_max_level_radii(schedule, sampling.n, sampling.alpha).max() / step_size)
    return tuple(float(f"{step * step_size:.12g}") for step in range(step_count))


def convert_to_radii(radii: Iterable[float]) -> FloatArray:
    """Return `radii` as a float64 array, in the given order."""
    values = list(radii) if isinstance(radii, Iterator | Set) else radii
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidParameterError(f"radii must be numbers, not {values!r}.") from error


def check_radii(radii: Iterable[float]) -> tuple[float, ...]:
    """Validate `radii`, and return them sorted and without duplicates."""
    values = np.unique(convert_to_radii(radii))
    if not (len(values) and np.isfinite(values).all() and values[0] >= 0):
        raise InvalidParameterError(f"radii must be one or more finite numbers of at least 0, not {radii!r}.")
    return tuple(values.tolist())


def filter_certifiable_radii(
    radii: tuple[float, ...], sigma: float | GapSchedule, sampling: SamplingConfig
) -> tuple[float, ...]:
    """Return the sorted `radii` that are below the maximum certifiable radius of the level or schedule `sigma`.

    Warns about the others, whose certified accuracy is 0 for every classifier. Raises if no radius remains.
    """
    n, alpha, schedule = sampling.n, sampling.alpha, convert_to_schedule(sigma)
    required_counts = [
        compute_required_sample_count(compute_required_bound(radius, schedule), alpha) for radius in radii
    ]
    certifiable_radii = tuple(radius for radius, count in zip(radii, required_counts, strict=True) if count <= n)
    if certifiable_radii == radii:
        return radii
    uncertifiable_radius, required_count = radii[len(certifiable_radii)], required_counts[len(certifiable_radii)]
    is_practical = required_count < _MAX_PRACTICAL_SAMPLE_COUNT
    hint = f"It requires n ≥ {required_count:,.0f}" if is_practical else "No practical n is sufficient"
    max_radius = compute_max_level_radii(schedule, n, alpha).max()
    if max_radius <= 0:
        raise InvalidParameterError(f"Nothing can be certified with n = {n:,} and alpha = {alpha:g}. {hint}.")
    message = (
        f"Radius {uncertifiable_radius:g} is not certifiable: with {schedule}, n = {n:,} and alpha = {alpha:g}, "
        f"the maximum certifiable radius is {max_radius:.4g}. {hint}; a larger σ also raises the maximum."
    )
    if not certifiable_radii:
        raise InvalidParameterError(message)
    warnings.warn(message, UncertifiableRadiusWarning, skip_file_prefixes=(str(Path(__file__).parent),))
    return certifiable_radii
