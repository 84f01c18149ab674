"""Recall on a rare, separable class, compared with logistic regression's.

python -m benchmarks.class_imbalance [--rows 1000 10000 100000] [--frequencies 0.001 0.005 0.05 0.5] [--seeds 5]

There are 6 standard normal columns, and the positive class is shifted by 6 in one of them.
"""

import argparse

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.timing import add_device_argument, describe_hardware
from qstrong import QStrongClassifier

COLUMN_COUNT, SHIFT, TEST_ROW_COUNT = 6, 6.0, 2_000


def generate_rows(row_count, positive_count, rng):
    y = (rng.permutation(row_count) < positive_count).astype(int)
    return rng.normal(size=(row_count, COLUMN_COUNT)) + SHIFT * np.outer(y, np.eye(COLUMN_COUNT)[0]), y


def measure_recalls(row_count, frequency, seed, device):
    """Return qstrong's recall on positives, logistic regression's, and qstrong's recall on negatives."""
    rng = np.random.default_rng(seed)
    x, y = generate_rows(row_count, round(frequency * row_count), rng)
    test_x, test_y = generate_rows(2 * TEST_ROW_COUNT, TEST_ROW_COUNT, rng)
    predictions = QStrongClassifier(random_state=seed, device=device, progress=False).fit(x, y).predict(test_x)
    baseline_predictions = LogisticRegression().fit(x, y).predict(test_x)
    return (
        predictions[test_y == 1].mean(),
        baseline_predictions[test_y == 1].mean(),
        1 - predictions[test_y == 0].mean(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--frequencies", type=float, nargs="+", default=[0.001, 0.005, 0.05, 0.5])
    parser.add_argument("--seeds", type=int, default=5)
    add_device_argument(parser)
    options = parser.parse_args()
    print(describe_hardware(options.device))
    print("| rows | positives (%) | recall | logistic regression | worst difference | worst recall on negatives |")
    for row_count in options.rows:
        for frequency in options.frequencies:
            results = [measure_recalls(row_count, frequency, seed, options.device) for seed in range(options.seeds)]
            recall, baseline_recall, negative_recall = np.transpose(results)
            print(
                f"| {row_count:,} | {100 * frequency:g} | {recall.mean():.3f} | {baseline_recall.mean():.3f} "
                f"| {(recall - baseline_recall).min():+.3f} | {negative_recall.min():.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
