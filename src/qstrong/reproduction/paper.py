"""The paper's published results, and its radius formula, which is not a certificate (see docs/guarantee.md)."""

import numpy as np
from scipy.special import ndtri

from qstrong.reproduction.plan import CE, DYN_SMOOTH, DYNCLIP, PRINTED_HUBER
from qstrong.smoothing.bounds import get_top_and_runner_up_counts

_PUBLISHED_NOISE_RATES = (0.0, 0.2, 0.4)
# (accuracy in percent, radius) at each noise rate η. Digits is from Table 1. MNIST is the mean over η in section 5.2.
_PUBLISHED_RESULTS: dict[str, dict[str, list[tuple[float | None, float]]]] = {
    "digits": {
        CE: [(96.1, 0.357), (93.3, 0.219), (90.6, 0.152)],
        PRINTED_HUBER: [(96.4, 0.314), (78.1, 0.115), (74.2, 0.099)],
        DYNCLIP: [(94.2, 0.361), (93.1, 0.285), (92.8, 0.215)],
        DYN_SMOOTH: [(94.2, 0.411), (93.1, 0.368), (92.8, 0.298)],
    },
    "mnist": {CE: [(None, 0.498)] * 3, DYNCLIP: [(None, 0.614)] * 3, DYN_SMOOTH: [(98.9, 0.666)] * 3},
}


def format_published_result(experiment: str, variant: str, noise_rate: float) -> str:
    """Return the paper's accuracy and radius as a table cell, which is empty if the paper has no such result."""
    results = _PUBLISHED_RESULTS.get(experiment, {}).get(variant)
    if results is None or noise_rate not in _PUBLISHED_NOISE_RATES:
        return ""
    accuracy, radius = results[_PUBLISHED_NOISE_RATES.index(noise_rate)]
    return f"{accuracy or '–'} / {radius}" + (", mean over η" if experiment == "mnist" else "")


def estimate_uncertified_radius(class_counts: np.ndarray, labels: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Return σ(x)/2 · (Φ⁻¹(p_A) − Φ⁻¹(p_B)) for the empirical class proportions, or 0 for an incorrect prediction."""
    sample_count = class_counts.sum(1).max()
    # A proportion of 0 or 1 would give an infinite radius. The paper does not say how it handles that case.
    top_class_quantile, runner_up_quantile = (
        ndtri(np.clip(counts, 1, sample_count - 1) / sample_count)
        for counts in get_top_and_runner_up_counts(class_counts, labels)
    )
    return np.maximum(sigmas / 2 * (top_class_quantile - runner_up_quantile), 0)
