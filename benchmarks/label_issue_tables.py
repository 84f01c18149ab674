"""Label issues in tables, compared with cleanlab on the same noisy labels.

python -m benchmarks.label_issue_tables TABLE... [--seeds 0 1 2] [--noise-rate 0.2] [--cache DIRECTORY]

A table is a CSV or Parquet file whose target is its last column, or PATH:COLUMN. cleanlab gets five-fold predictions
from each of three models, and each of its metrics is that of the model with the best average precision on that table.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues as find_cleanlab_issues
from cleanlab.rank import get_label_quality_scores
from joblib import Memory
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import qstrong
from benchmarks.label_noise_types import NOISE_TYPES, inject_label_noise
from benchmarks.timing import describe_hardware
from qstrong.data import encode_labels, load_training_data

MAX_ROW_COUNT = 8_000
BASELINES = {
    "boosted trees": HistGradientBoostingClassifier,
    "random forest": lambda: RandomForestClassifier(60, min_samples_leaf=3, max_samples=0.5),
    "logistic": lambda: make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
}


def load_table(source, seed, max_row_count=MAX_ROW_COUNT):
    """Return a random sample of the table as a DataFrame, as a one-hot matrix, and its class indices."""
    path, _, target = source.partition(":")
    target = target or (pd.read_parquet if path.endswith(".parquet") else pd.read_csv)(path).columns[-1]
    dataset = load_training_data(path, target=target)
    row_indices = np.random.default_rng(seed).permutation(len(dataset.y))[:max_row_count]
    frame = dataset.x.iloc[row_indices].reset_index(drop=True)
    matrix = pd.get_dummies(frame.fillna(frame.median(numeric_only=True))).fillna(0).to_numpy(float)
    return frame, matrix, encode_labels(dataset.y[row_indices])[1]


def predict_five_folds(model_name, matrix, labels):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(BASELINES[model_name](), matrix, labels, cv=folds, method="predict_proba")


def run_cleanlab(labels, pred_probs):
    """Return cleanlab's scores, higher for a likelier error, and its flags."""
    return 1 - get_label_quality_scores(labels, pred_probs), find_cleanlab_issues(labels, pred_probs, n_jobs=1)


def compute_calibration_error(scores, is_error):
    """Return the largest difference between mean score and error rate, over tenths of [0, 1] with at least 100 rows."""
    bins = pd.DataFrame({"difference": scores - is_error}).groupby(np.minimum(scores * 10, 9).astype(int))["difference"]
    return bins.mean()[bins.size() >= min(100, bins.size().max())].abs().max()


def compute_metrics(scores, is_issue, labels, true_labels):
    scores, is_issue, is_error = np.asarray(scores), np.asarray(is_issue), labels != true_labels
    class_sizes = np.bincount(true_labels)
    is_correct_minority = ~is_error & (class_sizes[true_labels] < class_sizes.mean() / 2)
    return {
        "average precision": average_precision_score(is_error, scores) if is_error.any() else np.nan,
        "top 100": is_error[np.argsort(-scores, kind="stable")[:100]].mean(),
        "F1": f1_score(is_error, is_issue),
        "minority flagged": is_issue[is_correct_minority].sum(),
        "flagged": is_issue.mean(),
        "calibration error": compute_calibration_error(scores, is_error),
        "mean score": scores.mean(),
    }


def iter_noisy_tables(sources, noise_types, seeds, noise_rate):
    for source in sources:
        for seed in seeds:
            frame, matrix, true_labels = load_table(source, seed)
            for noise_type in noise_types:
                labels = inject_label_noise(noise_type, matrix, true_labels, noise_rate, np.random.default_rng(seed))
                key = {"table": Path(source.partition(":")[0]).stem, "noise": noise_type, "seed": seed}
                yield key, frame, matrix, labels, true_labels


def summarize_results(results):
    """Return the means over seeds for qstrong and for cleanlab's best model, by noise type and table."""
    means = results.drop(columns="seed").groupby(["noise", "table", "method"], sort=False).mean()
    baselines = means.drop("qstrong", level="method")
    best_keys = baselines["average precision"].fillna(-baselines["flagged"]).groupby(["noise", "table"]).idxmax()
    methods = {"qstrong": means.xs("qstrong", level="method"), "cleanlab": baselines.loc[best_keys].droplevel("method")}
    return pd.concat(methods, axis=1).swaplevel(axis=1)[means.columns].sort_index()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--noise", nargs="+", default=NOISE_TYPES, choices=NOISE_TYPES)
    parser.add_argument("--noise-rate", type=float, default=0.2)
    parser.add_argument("--cache", help="a directory that keeps the baselines' predictions between runs")
    parser.add_argument("--out", help="a CSV file for the metrics of every run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_hardware())
    predict = Memory(options.cache, verbose=0).cache(predict_five_folds)
    rows = []
    for key, frame, matrix, labels, true_labels in iter_noisy_tables(
        options.tables, options.noise, options.seeds, options.noise_rate
    ):
        issues = qstrong.find_label_issues(labels, features=frame, random_state=key["seed"])
        outputs = {"qstrong": (issues["score"], issues["is_issue"])}
        outputs |= {name: run_cleanlab(labels, predict(name, matrix, labels)) for name in BASELINES}
        for method, (scores, is_issue) in outputs.items():
            rows.append({**key, "method": method, **compute_metrics(scores, is_issue, labels, true_labels)})
    results = pd.DataFrame(rows)
    if options.out:
        results.to_csv(options.out, index=False)
    summary = summarize_results(results)
    print(summary.round(3).to_string(), summary.groupby("noise").mean().round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    from benchmarks.label_issue_tables import main  # The cache is keyed by the module's name.

    main()
