"""The Hamiltonian certificate: its cost, its tightness under gradient attacks, and the effect of the gap losses.

python -m benchmarks.hamiltonian time attacks gap [--tables PATH ...] [--seeds 3] [--max-rows 3000]

`attacks` and `gap` train on Digits and on each of --tables, and use the test rows of a 70/30 split.
"""

import argparse
import copy
import functools
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.model_selection import train_test_split

from benchmarks.base_classifiers import train_base_classifier
from benchmarks.hamiltonian_attacks import attack_hamiltonians, attack_operators, read_exported_matrices
from benchmarks.interleaving import measure_interleaved
from benchmarks.timing import run_benchmarks
from qstrong import QStrongClassifier
from qstrong.data import load_training_data
from qstrong.quantum.ground_state import compute_spectrum
from qstrong.training import objective

RADIUS_MULTIPLIERS = (1, 1.25, 1.5, 2, 3)
TIMED_ROW_COUNTS = (1, 100, 1_000, 10_000)
# One noise level needs no calibration, which affects neither `predict` nor the Hamiltonian.
SIGMA = 0.25


class LabeledRows(NamedTuple):
    frame: pd.DataFrame
    labels: np.ndarray


def generate_splits(options):
    """Yield the name, the training rows and the test rows of each data set."""
    tables = {"Digits": load_digits(return_X_y=True, as_frame=True)}
    for path in options.tables:
        dataset = load_training_data(path, target=options.target)
        tables[path.stem] = dataset.x, dataset.y
    for name, (frame, labels) in tables.items():
        x_train, x_test, y_train, y_test = train_test_split(frame, np.asarray(labels), test_size=0.3, random_state=0)
        yield name, LabeledRows(x_train[: options.max_rows], y_train[: options.max_rows]), LabeledRows(x_test, y_test)


def fit_classifier(rows, options, seed):
    return QStrongClassifier(sigma=SIGMA, epochs=options.epochs, device="cpu", random_state=seed).fit(*rows)


def certify_without_cache(classifier, x):
    """Certify with a new head object, whose pairwise widths are not cached."""
    classifier.network_.head = copy.copy(classifier.network_.head)
    return classifier.certify_hamiltonian(x)


def generate_timed_classifiers():
    """Yield a description, a trained classifier and its inputs: Gaussian clusters, and Digits as images."""
    torch.manual_seed(0)
    row_count = max(TIMED_ROW_COUNTS)
    for class_count in (2, 10, 77, 1_000):
        x, y = make_blobs(2 * row_count, 16, centers=class_count, random_state=0)
        classifier = train_base_classifier(x[row_count:], y[row_count:], step_count=100 + class_count // 2)
        yield f"tabular | {class_count}", classifier, x[:row_count]
    digits = load_digits()
    classifier = train_base_classifier(digits.images / 16, digits.target, step_count=40)
    yield "conv4 | 10", classifier, np.resize(digits.images / 16, (row_count, 8, 8))


def print_relative_times(options):
    print(
        "| backbone | classes | rows | predict (ms) | first call (×) | later calls (×) | operators, later calls (×) |"
    )
    for description, classifier, inputs in generate_timed_classifiers():
        functions = {
            "predict": classifier.predict,
            "first": functools.partial(certify_without_cache, classifier),
            "later": classifier.certify_hamiltonian,
            "operators": functools.partial(classifier.certify_hamiltonian, perturbation="operators"),
        }
        for row_count in TIMED_ROW_COUNTS:
            jobs = {name: (functools.partial(function, inputs[:row_count]), 1) for name, function in functions.items()}
            predict_seconds, *other_seconds = measure_interleaved(jobs, 3 if row_count >= 1_000 else 5).values()
            ratios = " | ".join(f"{seconds / predict_seconds:.1f}" for seconds in other_seconds)
            print(f"| {description} | {row_count} | {1e3 * predict_seconds:.1f} | {ratios} |", flush=True)


def print_attack_success_rates(options):
    print("| data | error in | rows |", *(f"changed at {multiplier}× (%) |" for multiplier in RADIUS_MULTIPLIERS))
    for name, train_rows, test_rows in generate_splits(options):
        classifier, x = fit_classifier(train_rows, options, seed=0), test_rows.frame[: options.attacked_rows]
        network = copy.deepcopy(classifier.network_).double().requires_grad_(False)
        features = network.compute_features(torch.tensor(classifier.encode_inputs(x)).double())
        attacks = {
            "hamiltonian": functools.partial(attack_hamiltonians, *read_exported_matrices(classifier.export_qiskit(x))),
            "operators": functools.partial(attack_operators, network.head, features),
        }
        torch.manual_seed(0)
        for perturbation, attack in attacks.items():
            radii = classifier.certify_hamiltonian(x, perturbation=perturbation)
            cells = [f"{100 * attack(multiplier * radii).mean():.0f} |" for multiplier in RADIUS_MULTIPLIERS]
            print(f"| {name} | {perturbation} | {len(x)} |", *cells, flush=True)


@torch.no_grad()
def measure_relative_radii(classifier, rows):
    """Return the accuracy (%), and medians of Δ and of the radius over the spectral width λ_K − λ₁."""
    network = classifier.network_
    features = network.compute_features(torch.tensor(classifier.encode_inputs(rows.frame)))
    excitation_energies, _ = compute_spectrum(network.head.compute_hamiltonians(features))
    gaps, widths = excitation_energies[:, [0, -1]].T.numpy()
    relative_radii = classifier.certify_hamiltonian(rows.frame) / widths
    accuracy = 100 * classifier.score(rows.frame, rows.labels)
    return accuracy, np.median(gaps / widths), np.median(relative_radii), np.quantile(relative_radii, 0.1)


def print_gap_loss_effect(options):
    print("Each cell is the mean and the standard deviation over the seeds.")
    print("| data | gap losses | accuracy (%) | median Δ / width | median radius / width | its 10th percentile |")
    weights_by_variant = {
        "on": {"_GAP_WEIGHT": objective._GAP_WEIGHT, "_SATURATION_WEIGHT": objective._SATURATION_WEIGHT},
        "off": {"_GAP_WEIGHT": 0, "_SATURATION_WEIGHT": 0},
    }
    for name, train_rows, test_rows in generate_splits(options):
        for variant, weights in weights_by_variant.items():
            with patch.multiple(objective, **weights):
                classifiers = [fit_classifier(train_rows, options, seed) for seed in range(options.seeds)]
            results = np.array([measure_relative_radii(classifier, test_rows) for classifier in classifiers])
            cells = [f"{column.mean():.3g} ± {column.std():.2g} |" for column in results.T]
            print(f"| {name} | {variant} |", *cells, flush=True)


BENCHMARKS = {"time": print_relative_times, "attacks": print_attack_success_rates, "gap": print_gap_loss_effect}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--tables", type=Path, nargs="+", default=[])
    parser.add_argument("--target", default="class", help="the label column of the tables")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--max-rows", type=int, help="the maximum number of training rows")
    parser.add_argument("--attacked-rows", type=int, default=100)
    run_benchmarks(BENCHMARKS, parser.parse_args())


if __name__ == "__main__":
    main()
