"""Estimating the probit Φ⁻¹(p) of each validation input's probability p from a few hundred noise samples.

400 unanimous samples show only that the probit is above about 2.5, whereas certification with 100,000 samples resolves
it up to 3.8. The sample proportion would assign all of those inputs the maximum radius. So the distribution of the
large probits is estimated from all inputs together (empirical Bayes), and its quantiles are assigned by rank.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, softmax
from scipy.stats import binom

from qstrong.smoothing.bounds import IntArray

MAX_PROBIT = 6.0
# A proportion is used as it is below this probit, and an input above it belongs to the tail.
_TAIL_PROBIT = 1.5
_GRID = np.linspace(0, MAX_PROBIT, 121)


class ProbitEstimator:
    """Estimates probits from success counts out of `sample_count` trials.

    The probits of the tail are modeled by a Gompertz distribution, whose hazard at z is exp(a + b·(z − 2.5)). It covers
    a concentrated tail (large b), a constant density (b = 0), and inputs that never fail (b < 0). The parameters are
    averaged over their posterior on a grid.
    """

    def __init__(self, sample_count: int) -> None:
        self._sample_count = sample_count
        failure_counts = np.arange(int(sample_count * ndtr(-_TAIL_PROBIT)) + 1)
        self._likelihoods = binom.pmf(failure_counts[:, None], sample_count, ndtr(-_GRID))

        log_hazards, slopes = (
            values.ravel() for values in np.meshgrid(np.arange(-8, 3, 0.2), np.arange(-1, 4.1, 0.25))
        )
        hazards = np.exp(log_hazards[:, None] + slopes[:, None] * (_GRID[:-1] - 2.5))
        survival = np.exp(-_GRID[1] * hazards.cumsum(1))
        # The last grid point takes the remaining probability.
        densities = -np.diff(survival, prepend=1, append=0) + 1e-12
        # Only the inputs in the tail are modeled, so condition on that.
        self._densities = densities / (densities @ self._likelihoods.sum(0))[:, None]
        self._log_count_probabilities = np.log(self._likelihoods @ self._densities.T)
        # A Cauchy prior on the slope, which a few inputs cannot determine.
        self._log_prior = -np.log1p(((slopes - 0.5) / 0.5) ** 2)

    def estimate_probits(self, success_counts: IntArray, tie_ranks: IntArray) -> NDArray[np.float32]:
        """Return a probit for each count. Each row of `success_counts` is one event, and each column one input.

        Of two inputs with equal counts, the one with the higher value in `tie_ranks`, a permutation, gets the larger.
        """
        sample_count, tail_size = self._sample_count, len(self._likelihoods)
        proportion_probits = ndtri(np.arange(sample_count + 1) / sample_count).clip(-MAX_PROBIT, MAX_PROBIT)
        probits = proportion_probits.astype(np.float32)[success_counts]
        histograms = np.stack(
            [np.bincount(sample_count - row, minlength=tail_size)[:tail_size] for row in success_counts]
        )
        densities = softmax(histograms @ self._log_count_probabilities + self._log_prior, axis=1) @ self._densities
        # The sum of the inputs' posterior distributions, in inputs per grid point.
        expected_counts = densities * ((histograms / (densities @ self._likelihoods.T)) @ self._likelihoods)
        orders = np.argsort(success_counts * len(tie_ranks) + tie_ranks, axis=1)
        for row, order, counts, tail_count in zip(probits, orders, expected_counts, histograms.sum(1), strict=True):
            tail_indices = order[len(order) - tail_count :]
            row[tail_indices] = np.interp(np.arange(tail_count) + 0.5, counts.cumsum(), _GRID + _GRID[1] / 2)
        return probits
