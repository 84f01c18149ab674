"""Per-class metrics of `predict`. Overall accuracy does not reveal a class that the model never predicts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from qstrong.data import Dataset, sample_by_class
from qstrong.estimators import QStrongClassifier
from qstrong.utils.messages import format_items
from qstrong.workflows.result_tables import describe_unknown_labels

_MAX_PRINTED_CLASSES = 20
_MAX_PRINTED_ERRORS = 12
_MAX_TRAINING_ROWS = 10_000
_MAX_PRETRAINED_TRAINING_ROWS = 500


@dataclass(frozen=True, eq=False)
class PredictionMetrics:
    """Metrics of `predict` against the given labels.

    Attributes:
        by_class: `row_count`, `recall` and `precision`, indexed by label. Precision is NaN without predictions.
        auc: the area under the ROC curve: with more than two classes, the mean of each class against the others.
        confusion_counts: the number of rows, indexed by (label, prediction). Pairs without rows are omitted.
        probabilities: the result of `predict_proba`.
        classes: the model's classes, which may differ from the labels in `by_class`.
        label_warnings: the result of `describe_unknown_labels`.
    """

    accuracy: float
    auc: float | None
    by_class: pd.DataFrame
    confusion_counts: pd.Series
    probabilities: np.ndarray
    classes: list[Any]
    label_warnings: list[str]

    @property
    def majority_baseline(self) -> float:
        return float(self.by_class["row_count"].max() / self.by_class["row_count"].sum())

    def format_headline_metrics(self) -> dict[str, str]:
        """Return the overall metrics as text, by name."""
        return {
            "accuracy": f"{self.accuracy:.2%}",
            "balanced accuracy": f"{self.by_class['recall'].mean():.1%}",
            **({} if self.auc is None else {"AUC": f"{self.auc:.3f}"}),
            "majority baseline": f"{self.majority_baseline:.2%}",
        }

    def _format_majority_label(self) -> str:
        return format_items([self.by_class["row_count"].idxmax()])

    def describe_baseline(self, rows_description: str) -> str:
        """Return a caption for `format_headline_metrics`."""
        return (
            f"These are the results of predict on {rows_description}. "
            f"The majority baseline always predicts {self._format_majority_label()}."
        )

    def format_summary(self, rows_description: str) -> list[str]:
        """Return the overall metrics beside the majority baseline, then `format_warnings`."""
        metrics = self.format_headline_metrics()
        baseline = metrics.pop("majority baseline")
        return [
            f"predict on {rows_description}: {', '.join(map(' '.join, metrics.items()))}. "
            f"Majority baseline: {baseline}, by always predicting {self._format_majority_label()}.",
            *self.format_warnings(),
        ]

    def format_warnings(self) -> list[str]:
        """Return a line for each degenerate result."""
        lines, recall = list(self.label_warnings), self.by_class["recall"]
        labels, classes = set(recall.index), set(self.classes)
        if absent_classes := [label for label in self.classes if label not in labels]:
            lines.append(f"None of these rows is labeled {format_items(absent_classes, 10)}, so its recall is unknown.")
        is_known_class = np.array([label in classes for label in recall.index])
        is_never_predicted = self.by_class["precision"].isna() & is_known_class
        if is_never_predicted.any():
            lines.append(f"Warning: the model never predicts {format_items(recall.index[is_never_predicted], 10)}.")
        if len(missed_classes := recall.index[(recall == 0) & is_known_class & ~is_never_predicted]):
            lines.append(f"Warning: recall is 0 for {format_items(missed_classes, 10)}.")
        if len(recall) > 1 and self.accuracy <= self.majority_baseline + 1e-9:
            lines.append("Warning: the model is no more accurate than the majority baseline.")
        return lines

    def format_confusion_matrix(self) -> pd.DataFrame | None:
        """Return the counts as text, with the label as the first column, or None if there are too many classes."""
        names = list(dict.fromkeys([*self.classes, *self.by_class.index]))
        if len(names) > _MAX_PRINTED_CLASSES:
            return None
        counts = self.confusion_counts.to_dict()
        rows = [[str(label), *(f"{counts.get((label, name), 0):,}" for name in names)] for label in names]
        return pd.DataFrame(rows, columns=["label \\ prediction", *map(str, names)])

    def format_frequent_errors(self) -> pd.DataFrame:
        """Return `label`, `prediction` and `rows` for the largest counts outside the confusion matrix's diagonal."""
        is_error = np.array([label != prediction for label, prediction in self.confusion_counts.index])
        return self.confusion_counts[is_error].nlargest(_MAX_PRINTED_ERRORS).reset_index(name="rows")

    def format_class_table(self) -> pd.DataFrame:
        """Return `by_class` as text, with the label as the first column too."""
        table = self.by_class[["recall", "precision"]].map(lambda value: "n/a" if np.isnan(value) else f"{value:.1%}")
        table.insert(0, "class", table.index.map(str))
        table.insert(1, "rows", self.by_class["row_count"].map("{:,}".format))
        return table

    def select_printed_classes(self, table: pd.DataFrame) -> tuple[str, pd.DataFrame]:
        """Return a title and the rows of `table` to print. `table` is ordered like `by_class`."""
        if len(table) <= _MAX_PRINTED_CLASSES:
            return "By class", table
        indices = self.by_class["recall"].to_numpy().argsort(kind="stable")[:_MAX_PRINTED_CLASSES]
        return f"The {len(indices)} of {len(table):,} classes with the lowest recall", table.iloc[indices]


def compute_prediction_metrics(
    classifier: QStrongClassifier, dataset: Dataset, weights: Any = 1.0
) -> PredictionMetrics:
    """Score `predict` on `dataset`. If that is a sample from `sample_by_class`, pass its `weights`."""
    probabilities = classifier.predict_proba(dataset.x)
    table = pd.DataFrame(
        {"label": dataset.y, "prediction": classifier.classes_[probabilities.argmax(1)], "weight": weights}
    )
    table["correct"] = table["weight"] * (table["label"].astype(object) == table["prediction"].astype(object))
    totals = table.groupby("label")[["weight", "correct"]].sum()
    predicted_counts = table.groupby("prediction")["weight"].sum().to_dict()
    by_class = pd.DataFrame(
        {
            "row_count": totals["weight"].round().astype(int),
            "recall": totals["correct"] / totals["weight"],
            "precision": totals["correct"] / [predicted_counts.get(label, np.nan) for label in totals.index],
        }
    )
    confusion_counts = table.groupby(["label", "prediction"], sort=False)["weight"].sum().round().astype(int)
    classes = classifier.classes_.tolist()
    auc = _compute_auc(table, probabilities, classes)
    accuracy = float(table["correct"].sum() / table["weight"].sum())
    label_warnings = describe_unknown_labels(classifier.classes_, dataset.y)
    return PredictionMetrics(accuracy, auc, by_class, confusion_counts, probabilities, classes, label_warnings)


def _compute_auc(table: pd.DataFrame, probabilities: np.ndarray, classes: list[Any]) -> float | None:
    """Return the mean one-vs-rest AUC of the `classes` that have rows both with and without their label, or None."""
    class_indices = pd.Index(classes, dtype=object).get_indexer(table["label"].astype(object))
    aucs = [
        roc_auc_score(class_indices == index, probabilities[:, index], sample_weight=table["weight"])
        for index in np.unique(class_indices[class_indices >= 0])
        if (class_indices != index).any()
    ]
    return float(np.mean(aucs)) if aucs else None


def compute_training_metrics(classifier: QStrongClassifier, dataset: Dataset, seed: int) -> PredictionMetrics:
    """Score `predict` on a stratified sample of the training rows in `dataset`, for a job without a test split."""
    assert dataset.y is not None
    is_pretrained = classifier.network_.architecture.pretrained is not None
    max_row_count = _MAX_PRETRAINED_TRAINING_ROWS if is_pretrained else _MAX_TRAINING_ROWS
    indices, weights = sample_by_class(dataset.y, max_row_count, np.random.default_rng(seed))
    return compute_prediction_metrics(classifier, dataset.take(indices), weights)


def format_training_metrics(metrics: PredictionMetrics) -> str:
    """Return the overall and per-class `metrics` that `qstrong train` prints."""
    title, table = metrics.select_printed_classes(metrics.format_class_table())
    summary = metrics.format_summary("the training rows, which is optimistic")
    return "\n".join([*summary, f"{title}:", table.to_string(index=False)])
