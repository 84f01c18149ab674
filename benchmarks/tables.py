"""Accuracy on real tables, compared with boosted trees alone and inside cleanlab.

python -m benchmarks.tables TABLE... [--seeds 0 1 2] [--noise-rates 0 0.2] [--cache DIRECTORY] [--models DIRECTORY]

A table is a CSV or Parquet file whose target is its last column, or PATH:COLUMN. A seed selects the flipped training
labels and seeds every method. For each table and metric, the peer is the better of the two baselines.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.classification import CleanLearning
from joblib import Memory
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from benchmarks.table_splits import get_table_name, load_split
from benchmarks.timing import describe_hardware
from qstrong import QStrongClassifier
from qstrong.data import flip_labels

BASELINES = ("boosted trees", "cleanlab")
METRICS = ["accuracy", "balanced accuracy", "AUC", "log loss"]


def predict_with_baseline(name, train_frame, labels, test_frame, seed):
    """Return the test rows' probabilities. The trees handle categories and missing values natively."""
    frame = pd.concat([train_frame, test_frame])
    is_categorical = ~frame.columns.isin(frame.select_dtypes("number").columns)
    frame = frame.apply(
        lambda column: column.factorize()[0] if is_categorical[frame.columns.get_loc(column.name)] else column
    )
    train_x, test_x = np.split(frame.to_numpy(float), [len(labels)])
    model = HistGradientBoostingClassifier(categorical_features=is_categorical, random_state=seed)
    if name == "cleanlab":
        model = CleanLearning(model, seed=seed, find_label_issues_kwargs={"n_jobs": 1})
    return model.fit(train_x, labels).predict_proba(test_x)


def compute_metrics(probabilities, labels):
    """Return percentages, and the log loss in nats. With more than two classes, AUC is the mean over one-vs-rest."""
    predictions = probabilities.argmax(1)
    auc = np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in np.unique(labels)])
    loss = log_loss(labels, probabilities, labels=np.arange(probabilities.shape[1]))
    percentages = 100 * np.array([(predictions == labels).mean(), balanced_accuracy_score(labels, predictions), auc])
    return dict(zip(METRICS, [*percentages, loss], strict=True))


def summarize_results(results):
    """Return the means over seeds for qstrong and for the peer, by noise rate and table."""
    means = results.groupby(["noise", "table", "method"], sort=False)[METRICS].mean()
    baselines = means.drop("qstrong", level="method").groupby(["noise", "table"])
    peer = baselines.max().assign(**{"log loss": baselines["log loss"].min()})
    methods = {"qstrong": means.xs("qstrong", level="method"), "peer": peer}
    return pd.concat(methods, axis=1).swaplevel(axis=1)[METRICS].sort_index()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--noise-rates", type=float, nargs="+", default=[0, 0.2])
    parser.add_argument("--cache", help="a directory that keeps the splits and the baselines' predictions between runs")
    parser.add_argument("--models", type=Path, help="a directory in which to save the models, for table_radii")
    parser.add_argument("--out", help="a CSV file for the metrics of every run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_hardware())
    cache, rows = Memory(options.cache, verbose=0).cache, []
    for source in options.tables:
        train, test = cache(load_split)(source)
        for noise_rate, seed in ((rate, seed) for rate in options.noise_rates for seed in options.seeds):
            labels = flip_labels(train.labels, train.labels.max() + 1, noise_rate, np.random.default_rng(seed))
            key, start_time = {"table": get_table_name(source), "noise": noise_rate, "seed": seed}, time.perf_counter()
            classifier = QStrongClassifier(random_state=seed).fit(train.frame, labels)
            seconds = time.perf_counter() - start_time
            metrics = compute_metrics(classifier.predict_proba(test.frame), test.labels)
            rows.append({**key, "method": "qstrong", **metrics, "seconds": seconds})
            if options.models and not noise_rate:
                classifier.save(options.models / f"{key['table']}-{seed}")
            for name in BASELINES:
                probabilities = cache(predict_with_baseline)(name, train.frame, labels, test.frame, seed)
                rows.append({**key, "method": name, **compute_metrics(probabilities, test.labels)})
            if options.out:
                pd.DataFrame(rows).to_csv(options.out, index=False)
    summary = summarize_results(pd.DataFrame(rows))
    print(summary.round(3).to_string(), summary.groupby("noise").mean().round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    from benchmarks.tables import main  # The cache is keyed by the module's name.

    main()
