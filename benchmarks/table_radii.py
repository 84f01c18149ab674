"""Class-balanced certified accuracy of the models that `benchmarks.tables --models DIRECTORY` saved.

python -m benchmarks.table_radii DIRECTORY TABLE... [--seeds 0] [--rows 300] [--cache DIRECTORY]

The best fixed σ of the same network is selected on the certified test rows, which favors it.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory

import qstrong
from benchmarks.table_splits import get_table_name, load_split
from benchmarks.timing import describe_hardware
from qstrong.data import sample_by_class

RADII = (0, 0.05, 0.1, 0.25, 0.5, 1, 2)
FIXED_SIGMAS = (0.125, 0.25, 0.5, 1, 2)
MAX_ZERO_RADIUS_ROW_COUNT = 3_000


def compute_balanced_mean(values, labels):
    return 100 * pd.Series(values).groupby(labels).mean().mean()


def measure_certified_accuracy(smoothed, inputs, labels):
    """Return the class-balanced certified accuracy, averaged over `RADII`."""
    certificates = smoothed.certify(inputs, radii=RADII)
    certified_fractions = (certificates.radius[:, None] >= RADII).mean(1) * (certificates.label == labels)
    return compute_balanced_mean(certified_fractions, labels)


def measure_zero_radius_difference(classifier, smoothed, test):
    """Return the accuracy and balanced accuracy of `smoothed` at radius 0, minus those of `classifier.predict`."""
    indices, weights = sample_by_class(test.labels, MAX_ZERO_RADIUS_ROW_COUNT, np.random.default_rng(0))
    frame, labels = test.frame.iloc[indices], test.labels[indices]
    is_certified = smoothed.certify(classifier.encode_inputs(frame), radii=[0]).label == labels
    differences = is_certified.astype(int) - (classifier.predict(frame) == labels)
    return 100 * np.average(differences, weights=weights), compute_balanced_mean(differences, labels)


def evaluate_model(classifier, test, row_count):
    indices, _ = sample_by_class(test.labels, row_count, np.random.default_rng(0))
    inputs, labels = classifier.encode_inputs(test.frame.iloc[indices]), test.labels[indices]
    smoothed = classifier.smoothed_
    result = {"schedule": measure_certified_accuracy(smoothed, inputs, labels)}
    if smoothed.pass_sigma:
        calibrated = smoothed.calibrate(inputs, labels, RADII, levels=FIXED_SIGMAS, sample_count=300)
        sigma = calibrated.calibration.best_fixed_sigma
        fixed = qstrong.Smoothed(smoothed.model, sigma, pass_sigma=True, mask=smoothed.mask)
        result |= {"σ": sigma, "fixed σ": measure_certified_accuracy(fixed, inputs, labels)}
        for name, candidate in {"schedule": smoothed, "fixed σ": fixed}.items():
            accuracy, balanced_accuracy = measure_zero_radius_difference(classifier, candidate, test)
            result |= {f"{name} accuracy at 0": accuracy, f"{name} balanced at 0": balanced_accuracy}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--cache", help="the directory that benchmarks.tables used")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_hardware())
    for source in options.tables:
        name, (_, test) = get_table_name(source), Memory(options.cache, verbose=0).cache(load_split)(source)
        classifiers = (qstrong.load(options.models / f"{name}-{seed}") for seed in options.seeds)
        means = pd.DataFrame(evaluate_model(classifier, test, options.rows) for classifier in classifiers).mean()
        print(f"{name}:", ", ".join(f"{column} {value:.2f}" for column, value in means.items()), flush=True)


if __name__ == "__main__":
    main()
