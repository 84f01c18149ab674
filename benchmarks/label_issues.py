"""Label issues in predicted probabilities, texts and images, and the time to find them, compared with cleanlab.

python -m benchmarks.label_issues DATA [confirmed] [texts] [time] [weak] [--seeds 3]

DATA contains label-errors/, text/ and tables/adult.csv. `weak` needs --cifar10, the directory of CIFAR-10's batches.
"""

import argparse
import ctypes
import json
import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from cleanlab.rank import get_label_quality_scores
from sentence_transformers import SentenceTransformer
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

import qstrong
from benchmarks.label_issue_tables import compute_metrics, load_table, predict_five_folds, run_cleanlab
from benchmarks.label_noise_types import NOISE_TYPES, inject_label_noise
from benchmarks.timing import measure_seconds, run_benchmarks
from qstrong.data import encode_labels, flip_labels, load_training_data
from qstrong.label_noise.text_features import DEFAULT_TEXT_MODEL


def print_metrics(title, rows):
    metrics = pd.DataFrame(rows).groupby("method", sort=False).mean()
    print(title, metrics[["average precision", "top 100", "F1", "mean score"]].round(4), sep="\n", flush=True)


def evaluate_qstrong(method, labels, true_labels, **arguments):
    issues = qstrong.find_label_issues(labels, **arguments, progress=False)
    return {"method": method, **compute_metrics(issues["score"], issues["is_issue"], labels, true_labels)}


def evaluate_cleanlab(method, labels, true_labels, pred_probs):
    return {"method": method, **compute_metrics(*run_cleanlab(labels, pred_probs), labels, true_labels)}


def benchmark_confirmed_errors(options):
    """Rank the test labels of MNIST and CIFAR-10. An error is confirmed if under 3 of 5 workers chose the label."""
    for name in ("mnist", "cifar10"):
        prefix = Path(options.data, "label-errors", name)
        labels, pred_probs = np.load(f"{prefix}_test_labels.npy").astype(int), np.load(f"{prefix}_test_pred_probs.npy")
        votes = json.loads(Path(f"{prefix}_mturk.json").read_text())
        true_labels, error_indices = labels.copy(), [int(row["id"]) for row in votes if row["mturk"]["given"] < 3]
        true_labels[error_indices] = (labels[error_indices] + 1) % 10
        rows = [
            evaluate_qstrong("qstrong", labels, true_labels, pred_probs=pred_probs),
            evaluate_cleanlab("cleanlab", labels, true_labels, pred_probs),
        ]
        print_metrics(f"{name}: {len(error_indices)} confirmed errors", rows)


def compare_on_texts(title, texts, true_labels, noisy_label_sets, inverse_penalties):
    """Give cleanlab logistic regression, on the default model's embeddings and on TF-IDF."""
    embeddings = SentenceTransformer(DEFAULT_TEXT_MODEL).encode(texts, normalize_embeddings=True)
    representations = {"embeddings": embeddings, "TF-IDF": TfidfVectorizer(sublinear_tf=True).fit_transform(texts)}
    with mock_embeddings(embeddings):
        for noise_type, label_sets in noisy_label_sets(embeddings).items():
            rows = []
            for seed, labels in enumerate(label_sets):
                for text_model in ("auto", "tfidf"):
                    arguments = {"texts": texts, "text_model": text_model, "random_state": seed}
                    rows.append(evaluate_qstrong(f"qstrong, {text_model}", labels, true_labels, **arguments))
                folds = StratifiedKFold(5, shuffle=True, random_state=seed)
                for name, features in representations.items():
                    for inverse_penalty in inverse_penalties:
                        model = LogisticRegression(C=inverse_penalty)
                        pred_probs = cross_val_predict(model, features, labels, cv=folds, method="predict_proba")
                        method = f"cleanlab, {name}, C = {inverse_penalty}"
                        rows.append(evaluate_cleanlab(method, labels, true_labels, pred_probs))
            print_metrics(f"{title}, {noise_type} noise", rows)


def mock_embeddings(embeddings):
    """Reuse `embeddings`, which do not depend on the labels, in every call."""
    return mock.patch("qstrong.label_noise.text_features._compute_embeddings", return_value=embeddings)


def benchmark_texts(options):
    hausa = pd.read_csv(Path(options.data, "text", "hausa-train.csv"))
    true_labels, labels = encode_labels(pd.concat([hausa["label"], hausa["noisy_label"]]))[1].reshape(2, -1)
    compare_on_texts(
        "Hausa", hausa["text"].tolist(), true_labels, lambda _: {"real": [labels] * options.seeds}, (0.2, 1, 5)
    )

    banking = pd.read_csv(Path(options.data, "text", "banking77-train.csv"))
    true_labels = encode_labels(banking["category"])[1]

    def draw_label_sets(embeddings):
        return {
            noise_type: [
                inject_label_noise(noise_type, embeddings, true_labels, 0.2, np.random.default_rng(seed))
                for seed in range(options.seeds)
            ]
            for noise_type in NOISE_TYPES
        }

    compare_on_texts(
        "Banking77", banking["text"].tolist(), true_labels, draw_label_sets, (5,)
    )  # Its best on the test file.


def benchmark_time(options):
    rng = np.random.default_rng(0)
    numeric, numeric_labels = make_classification(50_000, 20, n_informative=10, random_state=0)
    tables = {
        "adult": load_table(str(Path(options.data, "tables", "adult.csv")), 0, None),
        "fraud": load_table(f"{Path(options.data, 'tables', 'fraud.parquet')}:fraud", 0, None),
        "20 numeric columns": (numeric, numeric, numeric_labels),
    }
    for name, (frame, matrix, true_labels) in tables.items():
        labels = flip_labels(true_labels, true_labels.max() + 1, 0.2, rng)
        compare_times(
            f"{name}, {len(labels):,} rows",
            partial(qstrong.find_label_issues, labels, features=frame, progress=False),
            partial(run_cleanlab_with_boosting, matrix, labels),
        )

    true_labels = rng.integers(100, size=1_000_000)
    logits = 1.5 * torch.randn(len(true_labels), 100) + 6 * torch.eye(100)[true_labels]
    pred_probs, labels = logits.softmax(1).numpy(), flip_labels(true_labels, 100, 0.2, rng)
    functions = [
        partial(qstrong.find_label_issues, labels, pred_probs=pred_probs),
        partial(run_cleanlab, labels, pred_probs),
        lambda: (find_cleanlab_issues(labels, pred_probs), get_label_quality_scores(labels, pred_probs)),
    ]
    compare_times("1,000,000 × 100 probabilities", *functions)
    print("peak memory in MB, qstrong and cleanlab:", [measure_peak_megabytes(function) for function in functions[:2]])


def run_cleanlab_with_boosting(matrix, labels):
    return run_cleanlab(labels, predict_five_folds("boosted trees", matrix, labels))


def compare_times(title, function, *baseline_functions):
    seconds = measure_seconds(function, 2)
    baseline_seconds = min(measure_seconds(baseline, 2) for baseline in baseline_functions)
    print(f"{title}: {seconds:.1f} s against {baseline_seconds:.1f} s ({baseline_seconds / seconds:.1f}×)", flush=True)


def measure_peak_megabytes(function):
    """Return the growth of the resident set's high-water mark during a call, on Linux."""

    def read_status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1_000

    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Freed memory would otherwise be reused without being counted.
    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = read_status("VmRSS")
    function()
    return round(read_status("VmHWM") - initial_megabytes)


def benchmark_weak_network(options):
    dataset = load_training_data(options.cifar10)
    for noise_rate in (0, 0.2):
        labels = flip_labels(dataset.y, 10, noise_rate, np.random.default_rng(0))
        classifier = qstrong.QStrongClassifier(backbone="slim", epochs=4, sigma=0.25, random_state=0)
        accuracy = classifier.fit(dataset.x, labels).score(dataset.test.x, dataset.test.y)
        print(f"CIFAR-10, {noise_rate:.0%} flipped: estimate {classifier.label_noise_:.1%}, accuracy {accuracy:.1%}")


BENCHMARKS = {
    "confirmed": benchmark_confirmed_errors,
    "texts": benchmark_texts,
    "time": benchmark_time,
    "weak": benchmark_weak_network,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("benchmarks", nargs="*", default=["confirmed", "texts", "time"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cifar10", help="the directory of CIFAR-10's batches")
    options = parser.parse_args()
    run_benchmarks(BENCHMARKS, options)


if __name__ == "__main__":
    main()
