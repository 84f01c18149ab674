"""A fitted classifier's predictions and certificates as tables, with one row per input."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from qstrong.data import Dataset, load_inputs
from qstrong.estimators import QStrongClassifier
from qstrong.smoothing import Certificates
from qstrong.utils.messages import format_items
from qstrong.workflows.outputs.formats import PROBABILITY_COLUMN_PREFIX


def load_model_inputs(classifier: QStrongClassifier, source: str) -> Dataset:
    """Load `source` with the columns or image shape that `classifier` expects, and with its labels if it has any."""
    return load_inputs(source, classifier.preprocessor_, target=classifier.target_name_, classes=classifier.classes_)


def describe_unknown_labels(classes: np.ndarray, labels: np.ndarray | None) -> list[str]:
    """Return a warning about the `labels` that are not in `classes`, or no line if all are."""
    if labels is None:
        return []
    class_set = set(classes.tolist())
    counts = Counter(label for label in labels.tolist() if label not in class_set)
    if not counts:
        return []
    return [
        f"Warning: the training data has no class {format_items(counts, 10)}. "
        f"The {counts.total():,} row(s) with such a label count as incorrect."
    ]


def build_prediction_table(classifier: QStrongClassifier, dataset: Dataset, with_all_classes: bool) -> pd.DataFrame:
    """Return each row's ID, predicted class and its probability and, if any image was resized, `resized_from`.

    `with_all_classes` appends a column with the probability of each class.
    """
    probabilities = classifier.predict_proba(dataset.x)
    predictions = classifier.classes_[probabilities.argmax(1)]
    table = pd.DataFrame({"row": dataset.rows, "prediction": predictions, "probability": probabilities.max(1).round(6)})
    if dataset.conversion is not None and dataset.conversion.resized_from.any():
        table["resized_from"] = dataset.conversion.resized_from
    if with_all_classes:
        headings = [f"{PROBABILITY_COLUMN_PREFIX}{label}" for label in classifier.classes_]
        return pd.concat([table, pd.DataFrame(probabilities.round(6), columns=headings)], axis=1)
    return table


def build_certificate_table(certificates: Certificates, dataset: Dataset) -> pd.DataFrame:
    """Return `certificates.to_frame()` with each row's ID and, if `dataset` has labels, `label` and `correct`.

    If any image of `dataset` was converted, `file_radius` is the radius on each file's own pixels in [0, 1].
    """
    table = replace(certificates, index=None, y=dataset.y).to_frame()
    table.insert(0, "row", dataset.rows)
    if dataset.conversion is not None:
        radius_index = table.columns.get_loc("radius")
        table.insert(radius_index + 1, "file_radius", dataset.conversion.compute_file_radius(certificates.radius))
        table.insert(radius_index + 2, "resized_from", dataset.conversion.resized_from)
        table["units"] = (
            f"{certificates.units}, of the image as resized or converted for the model; "
            "file_radius is in the file's own pixels in [0, 1]"
        )
    return table
