"""Futility stopping, replayed on certification logs in the format of Cohen et al.'s script.

python -m benchmarks.stopping DIRECTORY   # files named *sigma-0.25.tsv and so on, from n = 100,000 and α = 0.001
"""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom, norm

from qstrong.config import SamplingConfig
from qstrong.smoothing.alpha_spending import build_spending_schedule
from qstrong.smoothing.bounds import compute_max_radius
from qstrong.smoothing.schedule import GapSchedule
from qstrong.smoothing.sequential import CertificationResult, certify_from_counts

N, ALPHA, REPLAY_COUNT = SamplingConfig.n, SamplingConfig.alpha, 10
# The number of inputs that `Smoothed.certify` samples together on a CPU at this n.
GROUP_SIZE = 64


def estimate_class_probabilities(radius, sigma, n=N):
    """Return the top-class proportion that gives each radius. The remainder is assigned to a single other class."""
    # Logs print three digits, and the maximum radius means that all samples had one class.
    unbounded = np.where(radius > 0.997 * sigma * compute_max_radius(n, ALPHA), np.inf, radius)
    return np.where(radius > 0, np.minimum(binom.isf(ALPHA, n, norm.cdf(unbounded / sigma)) + 1, n) / n, 0.5)


def replay_early_stopping(probabilities, is_correct, sigma, replay_count=REPLAY_COUNT):
    """Return the mean sample count, and the certified accuracy lost at radii 0, 0.25, ….

    The loss is relative to fixed-sample certification that is given the top class.
    """
    rng, radii = np.random.default_rng(0), np.arange(0, sigma * compute_max_radius(N, ALPHA), 0.25)
    indices = np.concatenate([rng.permutation(len(probabilities)) for _ in range(replay_count)])
    probabilities, is_correct = np.asarray(probabilities)[indices], np.asarray(is_correct)[indices]

    def draw_class_counts(group, input_indices, level_index, sample_count):
        top_class_counts = rng.binomial(sample_count, group[input_indices])
        return np.column_stack([top_class_counts, sample_count - top_class_counts])

    schedule = GapSchedule((sigma,))
    spending = build_spending_schedule(SamplingConfig(), schedule, tuple(radii))
    results = [
        certify_from_counts(functools.partial(draw_class_counts, group), len(group), schedule, spending, tuple(radii))
        for group in np.split(probabilities, range(GROUP_SIZE, len(probabilities), GROUP_SIZE))
    ]
    result = CertificationResult(*map(np.concatenate, zip(*results, strict=True)))
    fixed_sample_rate = binom.sf(binom.isf(ALPHA, N, norm.cdf(radii / sigma))[:, None], N, probabilities)
    is_certified = (result.class_index == 0) & (result.radius > radii[:, None])
    return result.sample_count.mean(), (is_correct * (fixed_sample_rate - is_certified)).mean(1)


def main(log_directory):
    mean_sample_counts = []
    for path in sorted(Path(log_directory).glob("*sigma-*.tsv")):
        sigma, log = float(path.stem.rsplit("-", 1)[1]), pd.read_csv(path, sep="\t")
        sample_count, accuracy_loss = replay_early_stopping(
            estimate_class_probabilities(log["radius"], sigma), log["correct"] == 1, sigma
        )
        mean_sample_counts.append(sample_count)
        print(
            f"σ = {sigma}: {N / sample_count:.1f}× fewer samples, at most {100 * accuracy_loss.max():.2f} points lost"
        )
    print(f"all logs: {N / np.mean(mean_sample_counts):.1f}× fewer samples")


if __name__ == "__main__":
    main(sys.argv[1])
