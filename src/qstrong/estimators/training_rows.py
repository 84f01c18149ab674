"""Rows of weight 0. They take no part in training or in the label-noise estimate, but `label_issues_` lists them."""

import numpy as np
import pandas as pd

from qstrong.data.lazy_array import LazyArray
from qstrong.exceptions import InvalidDataError
from qstrong.training import TrainingData
from qstrong.utils.messages import format_items


def select_weighted_rows(data: TrainingData, classes: np.ndarray) -> tuple[TrainingData, np.ndarray]:
    """Return the rows of `data` with a positive weight, and their indices."""
    row_weights = data.weights.get_row_weights(len(data.labels))
    indices = np.flatnonzero(row_weights)
    if len(indices) == len(row_weights):
        return data, indices
    if len(empty_classes := np.delete(classes, data.labels[indices])):
        raise InvalidDataError(
            f"sample_weight is 0 for every row of the class {format_items(empty_classes, 5)}. Remove those rows."
        )
    weighted_data = data._replace(
        inputs=LazyArray(data.inputs.__getitem__, indices).materialize_if_small(),
        labels=data.labels[indices],
        verified_mask=data.verified_mask[indices],
        weights=data.weights._replace(sample_weights=row_weights[indices]),
    )
    return weighted_data, indices


def expand_issue_frame(
    issues: pd.DataFrame, row_indices: np.ndarray, given_labels: np.ndarray, index: pd.Index | None
) -> pd.DataFrame:
    """Return a frame for all of `given_labels`: `issues` at `row_indices`, and the other rows unchecked."""
    columns = {"is_issue": False, "score": 0.0, "given": given_labels, "suggested": given_labels, "is_checked": False}
    unchecked_rows = pd.DataFrame(columns).drop(row_indices)
    frame = pd.concat([issues.set_axis(row_indices), unchecked_rows]).sort_index()
    return frame.set_axis(pd.RangeIndex(len(frame)) if index is None else index)
