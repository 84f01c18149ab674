"""Predicted probabilities that the user brings."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from qstrong.data.limits import check_limit
from qstrong.exceptions import InvalidDataError
from qstrong.label_noise.posterior import RowIndices
from qstrong.utils.messages import format_items

# Admits probabilities that were rounded to two decimals, or stored in 16 bits.
_ROW_SUM_TOLERANCE = 0.06
# The noise model weights two readings: one in which tiny probabilities are meaningful, as a network's are, and one in
# which they are sampling error, as a forest's zeros are. The second is divided by the number of classes.
_MIN_PROBABILITY, _FREQUENCY_SMOOTHING = 1e-12, 0.02


def read_pred_probs(pred_probs: Any, classes: np.ndarray, row_count: int) -> Callable[[RowIndices], Tensor]:
    """Validate `pred_probs`, without copying it. Columns of classes that no row is labeled with are ignored.

    Returns:
        A function that returns the log probabilities of `classes` for some rows, as (predictors, rows, classes).
    """
    probabilities = _convert_to_matrix(pred_probs, row_count)
    column_indices = _find_class_columns(pred_probs, probabilities.shape[1], classes)
    columns = slice(None) if np.array_equal(column_indices, range(probabilities.shape[1])) else column_indices
    smoothing = torch.tensor([_MIN_PROBABILITY, _FREQUENCY_SMOOTHING / len(classes)])[:, None, None]

    def get_log_probs(row_indices: RowIndices) -> Tensor:
        return (torch.from_numpy(probabilities[row_indices][:, columns].astype(np.float32)) + smoothing).log_()

    return get_log_probs


def _convert_to_matrix(pred_probs: Any, row_count: int) -> np.ndarray:
    try:
        if isinstance(pred_probs, Tensor):
            pred_probs = pred_probs.detach().cpu().to(torch.promote_types(pred_probs.dtype, torch.float32))
        probabilities = np.asarray(pred_probs)
        probabilities = probabilities if probabilities.dtype.kind == "f" else probabilities.astype(float)
    except (TypeError, ValueError) as error:
        raise InvalidDataError(f"pred_probs must be a matrix of numbers: {error}") from error
    if probabilities.ndim != 2 or len(probabilities) != row_count or probabilities.shape[1] < 2:
        raise InvalidDataError(
            f"pred_probs has shape {probabilities.shape}, but needs a row for each of the {row_count:,} labels and a "
            "column for each class. For two classes, pass both columns of predict_proba."
        )
    check_limit("classes", probabilities.shape[1], "pred_probs")
    row_sums = np.einsum("ij->i", probabilities)
    is_valid = np.abs(row_sums - 1) <= _ROW_SUM_TOLERANCE
    if not (is_valid.all() and probabilities.min() >= 0):
        row_index = np.argmin(is_valid & (probabilities.min(1) >= 0))
        raise InvalidDataError(
            f"Row {row_index} of pred_probs has the sum {row_sums[row_index]:.3g} and the minimum "
            f"{probabilities[row_index].min():.3g}. Probabilities are at least 0 and sum to 1; apply softmax to logits."
        )
    return probabilities


def _find_class_columns(pred_probs: Any, column_count: int, classes: np.ndarray) -> np.ndarray:
    """Return the column index of each class: by name, else by sorted order, else the class itself."""
    if isinstance(pred_probs, pd.DataFrame) and pred_probs.columns.is_unique:
        # A CSV file's header is text, even if the labels are numbers.
        for names in (classes, classes.astype(str)):
            if (column_indices := pred_probs.columns.get_indexer(names)).min() >= 0:
                return column_indices
        if pred_probs.columns.isin(classes).any() and not pred_probs.columns.equals(pd.RangeIndex(column_count)):
            missing_classes = pd.Index(classes).difference(pred_probs.columns)
            raise InvalidDataError(f"pred_probs has no column for the labels {format_items(missing_classes, 10)}.")
    if column_count == len(classes):
        return np.arange(column_count)
    if classes.dtype.kind in "biuf" and classes[0] >= 0 and classes[-1] < column_count:
        return classes.astype(np.int64)
    raise InvalidDataError(
        f"pred_probs has {column_count} columns, but the labels have {len(classes)} classes. Pass a DataFrame whose "
        "column names are the classes, or labels that are column indices."
    )
