"""Training under label noise, compared with cleanlab's CleanLearning on the same splits and labels.

python -m benchmarks.labels DATA [digits] [tables] [tuned] [clean] [cifar10n] [mnist] [time] [parts] [--seeds 5]

`parts` is the ablation study. DATA contains tables/, mnist/, cifar10/human-labels.npz and, unless --cifar10 names
another directory, CIFAR-10's batches.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from benchmarks.label_data import (
    NoisySplit,
    build_noisy_split,
    convert_to_matrices,
    load_cifar10n_splits,
    load_small_dataset,
)
from benchmarks.timing import measure_seconds, run_benchmarks
from qstrong import QStrongClassifier
from qstrong.data import flip_labels, load_training_data
from qstrong.models import QuantumOutput

BASELINES = {
    "SVC": lambda: SVC(probability=True),
    "SVC, C = 10": lambda: SVC(C=10, probability=True),
    "logistic": lambda: LogisticRegression(max_iter=1_000),
    "boosting": HistGradientBoostingClassifier,
}


def use_network_predictor():
    return mock.patch("qstrong.training.fitting.is_small_input", return_value=False)


def compute_metrics(split, predictions, is_issue):
    """Return test accuracy in percent, and the detection F1 or, if all labels are clean, the fraction flagged."""
    is_mislabeled = split.noisy_labels != split.true_labels
    detection_metric = f1_score(is_mislabeled, is_issue) if is_mislabeled.any() else np.mean(is_issue)
    return [100 * np.mean(predictions == split.test_y), detection_metric]


def evaluate_qstrong(split, seed, **parameters):
    """Return the two `compute_metrics`, the certified accuracy at radius 0, and the estimated noise rate."""
    classifier = QStrongClassifier(random_state=seed, progress=False, **parameters)
    classifier.fit(split.train_x, split.noisy_labels)
    certified_accuracy = 100 * classifier.certify(split.test_x, n=2_000, radii=[0]).accuracy(split.test_y)[0]
    metrics = compute_metrics(split, classifier.predict(split.test_x), classifier.label_issues_["is_issue"])
    return [*metrics, certified_accuracy, classifier.label_noise_]


def build_clean_learning(model, seed):
    return CleanLearning(model, seed=seed, find_label_issues_kwargs={"n_jobs": 1})


def evaluate_cleanlab(split, seed, build_model):
    train_x, test_x = convert_to_matrices(split)
    scaler = StandardScaler() if np.ndim(split.train_x) == 2 else FunctionTransformer()
    baseline = build_clean_learning(make_pipeline(scaler, build_model()), seed).fit(train_x, split.noisy_labels)
    return compute_metrics(split, baseline.predict(test_x), baseline.get_label_issues()["is_label_issue"])


def compare_on_splits(name, splits, baselines=BASELINES):
    """Print the mean metrics, and return the accuracy difference from the best baseline.

    The best baseline is selected on the test results, separately for accuracy and for detection.
    """
    accuracy, detection_metric, certified_accuracy, noise_rate = np.mean(
        [evaluate_qstrong(split, seed) for seed, split in enumerate(splits)], 0
    )
    baseline_metrics = {
        baseline: np.mean([evaluate_cleanlab(split, seed, build_model) for seed, split in enumerate(splits)], 0)
        for baseline, build_model in baselines.items()
    }
    best_baseline = max(baseline_metrics, key=lambda baseline: baseline_metrics[baseline][0])
    baseline_accuracy = baseline_metrics[best_baseline][0]
    is_clean = (splits[0].noisy_labels == splits[0].true_labels).all()
    baseline_detection_metric = (min if is_clean else max)(metric for _, metric in baseline_metrics.values())
    print(
        f"{name}: accuracy {accuracy:.2f} (certified at 0: {certified_accuracy:.2f}) against {baseline_accuracy:.2f} "
        f"({best_baseline}); {'flagged' if is_clean else 'F1'} {detection_metric:.3f} against "
        f"{baseline_detection_metric:.3f}; estimated noise rate {noise_rate:.3f}",
        flush=True,
    )
    return accuracy - baseline_accuracy


def compare_on_datasets(names, noise_settings, options, baselines=BASELINES):
    differences = []
    for name in names:
        x, y = load_small_dataset(name, options.data)
        for noise in noise_settings:
            splits = [build_noisy_split(x, y, noise, seed) for seed in range(options.seeds)]
            differences.append(compare_on_splits(f"{name}, noise {noise}", splits, baselines))
    print(f"accuracy difference: mean {np.mean(differences):+.2f}, minimum {min(differences):+.2f}")


def benchmark_cifar10n(options):
    directory = Path(options.data, "cifar10")
    feature_cache_path = Path(tempfile.gettempdir(), "qstrong-cifar10n-features.npy")
    splits = load_cifar10n_splits(options.cifar10 or directory, directory / "human-labels.npz", feature_cache_path)
    for name, split in splits.items():
        compare_on_splits(f"CIFAR-10N, {name}", [split] * options.seeds, options.image_baselines)


def benchmark_mnist(options):
    dataset = load_training_data(Path(options.data, "mnist"))
    for noise_rate in options.noise:
        noisy_labels = flip_labels(dataset.y, 10, noise_rate, np.random.default_rng(0))
        split = NoisySplit(dataset.x, noisy_labels, dataset.y, dataset.test.x, dataset.test.y)
        accuracy, detection_metric, certified_accuracy, estimated_noise_rate = evaluate_qstrong(split, 0)
        print(
            f"MNIST, noise {noise_rate}: accuracy {accuracy:.2f} (certified at 0: {certified_accuracy:.2f}); "
            f"{'F1' if noise_rate else 'flagged'} {detection_metric:.3f}; "
            f"estimated noise rate {estimated_noise_rate:.3f}",
            flush=True,
        )


def benchmark_fit_time(options):
    """Time one fit against CleanLearning around the same network, with cross-entropy, one σ and no kernel ridge."""
    split = build_noisy_split(*load_small_dataset("digits", options.data), 0.2, 0)
    seconds = measure_seconds(lambda: QStrongClassifier(progress=False).fit(split.train_x, split.noisy_labels))
    reshape_to_images = FunctionTransformer(lambda matrix: matrix.reshape(-1, 8, 8))
    model = make_pipeline(reshape_to_images, QStrongClassifier(loss="cross_entropy", sigma=0.25, progress=False))
    with use_network_predictor():
        baseline_seconds = measure_seconds(
            lambda: build_clean_learning(model, 0).fit(convert_to_matrices(split)[0], split.noisy_labels)
        )
    ratio = baseline_seconds / seconds
    print(f"Digits: one fit {seconds:.1f} s, cleanlab's six fits {baseline_seconds:.1f} s ({ratio:.1f}×)")


class LinearHead(torch.nn.Linear):
    def __init__(self, feature_count, dimension, class_count):
        super().__init__(feature_count, class_count)

    def forward(self, features):
        return QuantumOutput(super().forward(features), features.new_ones(len(features)))


def run_ablations(options):
    """Evaluate on Digits at a noise rate of 40%, with one component changed at a time."""
    variants = {
        "default": {},
        "linear head": {"patch": mock.patch("qstrong.models.network.QuantumHead", LinearHead)},
        "network as the predictor": {"patch": use_network_predictor()},
        "annealed quantile": {"quantile": (0.95, 0.8)},
        "gap-scheduled quantile": {"steering": "gap"},
        "no consistency": {"consistency": 0},
        "no augmentation": {"augmentation": "none"},
        "cross-entropy, annealed": {"loss": "cross_entropy"},
        "cross-entropy, gap-scheduled": {"loss": "cross_entropy", "steering": "gap"},
        "cross-entropy, no clipping": {"loss": "cross_entropy", "quantile": (1, 1)},
    }
    x, y = load_small_dataset("digits", options.data)
    splits = [build_noisy_split(x, y, 0.4, seed) for seed in range(options.seeds)]
    for name, parameters in variants.items():
        with parameters.pop("patch", nullcontext()):
            results = [evaluate_qstrong(split, seed, **parameters) for seed, split in enumerate(splits)]
        accuracies, f1_scores, *_ = np.transpose(results)
        standard_error = accuracies.std(ddof=1) / np.sqrt(len(accuracies))
        print(f"{name}: accuracy {accuracies.mean():.2f} ± {standard_error:.2f}, F1 {f1_scores.mean():.3f}", flush=True)


BENCHMARKS = {
    "digits": lambda options: compare_on_datasets(["digits"], [0, 0.2, 0.4], options, options.image_baselines),
    "tables": lambda options: compare_on_datasets(
        ["titanic", "diabetes", "election", "travel"], [0, 0.2, "pairs"], options
    ),
    "tuned": lambda options: compare_on_datasets(["iris", "penguins"], [0, 0.2, "pairs"], options),
    "clean": lambda options: compare_on_datasets(["iris", "gaussians"], [0], options),
    "cifar10n": benchmark_cifar10n,
    "mnist": benchmark_mnist,
    "time": benchmark_fit_time,
    "parts": run_ablations,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("benchmarks", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.2, 0.4], help="the noise rates for MNIST")
    parser.add_argument("--cifar10", help="the directory of CIFAR-10's batches")
    parser.add_argument(
        "--baselines", nargs="+", default=list(BASELINES), choices=BASELINES, help="for Digits and CIFAR-10N"
    )
    options = parser.parse_args()
    options.image_baselines = {name: BASELINES[name] for name in options.baselines}
    run_benchmarks(BENCHMARKS, options)


if __name__ == "__main__":
    main()
