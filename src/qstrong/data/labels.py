"""Validating labels and encoding them as class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from sklearn.utils import column_or_1d

from qstrong.data.limits import check_limit
from qstrong.data.parsing.text import factorize_texts, format_cell, match_values
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.utils.messages import format_items, format_option

_SEVERAL_COLUMNS_MESSAGE = (
    "Several label columns, as from several annotators, are not supported. Use one column, such as their majority vote."
)


def describe_multiple_targets(names: Sequence[str]) -> str:
    return (
        f"{format_option('target')} names the columns {format_items(names)}. {_SEVERAL_COLUMNS_MESSAGE} "
        f"Exclude the others with {format_option('drop')}."
    )


def describe_multilabel_error(source: str, example: object) -> str:
    return (
        f"{source} holds lists of labels, such as {format_items([example])}, and multi-label data is not supported. "
        "Give each row one label, or make one yes-or-no target for each class."
    )


def check_scalar_labels(labels: np.ndarray, source: str = "y") -> None:
    """Raise InvalidDataError if an element of `labels` is a list, tuple, set, dict or array."""
    if labels.dtype == object:
        container_types = (list, tuple, set, frozenset, dict, np.ndarray)
        if any(issubclass(label_type, container_types) for label_type in set(map(type, labels))):
            example = next(label for label in labels if isinstance(label, container_types))
            raise InvalidDataError(describe_multilabel_error(source, example))


def _to_label_vector(y: Any) -> np.ndarray:
    if y is None:
        raise InvalidDataError("Training requires y to be passed, but the target y is None. Pass one label per row.")
    # Without dtype=object, NumPy converts the list ["a", nan] to the strings "a" and "nan".
    has_mixed_types = isinstance(y, list | tuple) and len({type(label) for label in y}) > 1
    try:
        labels = np.asarray(y, dtype=object if has_mixed_types else None)
    except ValueError:  # The rows are sequences of different lengths.
        labels = np.fromiter(y, dtype=object)
    if labels.ndim == 2 and labels.shape[1] > 1:
        raise InvalidDataError(
            f"y should be a 1d array, but has the shape {labels.shape}. {_SEVERAL_COLUMNS_MESSAGE} "
            "Convert one-hot labels with argmax(1). Multi-label data is not supported."
        )
    try:
        labels = labels if labels.ndim == 1 else column_or_1d(labels, warn=True)
    except ValueError as error:
        raise InvalidDataError(str(error)) from error
    check_scalar_labels(labels)
    return labels


def find_missing_labels(labels: np.ndarray) -> np.ndarray:
    """Return the indices of the `labels` that are NaN, None or blank text."""
    codes, values = pd.factorize(labels)
    blank_codes = [code for code, value in enumerate(values) if isinstance(value, str) and not format_cell(value)]
    return np.flatnonzero(np.isin(codes, [-1, *blank_codes]))


def encode_labels(y: Any, row_ids: Any = None, *, check_class_count: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Validate classification labels and encode them as class indices.

    Args:
        y: One label per row: strings, integers or booleans.
        row_ids: The IDs by which error messages refer to rows. Defaults to the index of a pandas `y`, else to
            zero-based row indices.
        check_class_count: Whether to refuse labels that cannot be trained on: one class, or nearly a class per row.

    Returns:
        The sorted classes, and int64 class indices such that `classes[class_indices]` equals `y`.

    Raises:
        InvalidDataError: A label is missing, a row has several labels, the labels are continuous, or there are too few
            or too many classes.

    Examples:
        >>> classes, class_indices = encode_labels(["owl", "hawk", "owl"])
        >>> classes.tolist(), class_indices.tolist()
        (['hawk', 'owl'], [1, 0, 1])
    """
    labels = _to_label_vector(y)
    class_indices, classes = pd.factorize(labels, sort=True)
    missing_rows = find_missing_labels(labels)
    if len(missing_rows):
        row_ids = y.index if row_ids is None and isinstance(y, pd.Series | pd.DataFrame) else row_ids
        row_id = missing_rows[0] if row_ids is None else list(row_ids)[missing_rows[0]]
        suffix = f" and {len(missing_rows) - 1:,} more" if len(missing_rows) > 1 else ""
        raise InvalidDataError(
            f"The label is missing (empty or NaN) in row {row_id}{suffix}. Fill it in or remove the row."
        )
    for label in classes:
        if isinstance(label, complex) or (isinstance(label, float | np.floating) and not float(label).is_integer()):
            raise InvalidDataError(
                f"Unknown label type: continuous. The labels contain values such as {label}, and qstrong "
                "predicts classes. Choose another target, or bin the values into classes."
            )
    if len(classes) < (2 if check_class_count else 1):
        description = f"only one class, {str(classes[0])!r}" if len(classes) else "no class"
        raise InvalidDataError(f"The labels contain {description}. Provide examples of at least two classes.")
    if check_class_count and len(classes) > max(30, len(labels) / 2):
        raise InvalidDataError(
            f"The labels take {len(classes):,} values in {len(labels):,} rows, like IDs or a continuous variable. "
            "Choose another target, or bin the values into classes."
        )
    check_limit("classes", len(classes), "The target")
    return classes, class_indices.astype(np.int64)


def match_labels_to_classes(labels: np.ndarray | None, classes: np.ndarray) -> np.ndarray | None:
    """Replace each label that matches a class with that class, in its spelling and type. Keep the other labels."""
    if labels is None:
        return None
    codes, texts = factorize_texts(pd.Series(labels))
    class_indices = match_values(texts, [format_cell(label) for label in classes.tolist()])[codes]
    if (class_indices >= 0).all():
        return classes[class_indices]
    return np.where(class_indices >= 0, classes.astype(object)[class_indices], labels.astype(object))


def check_row_fraction(fraction: float) -> None:
    if not 0 <= fraction <= 1:
        raise InvalidParameterError(
            f"A fraction of the rows must be between 0 and 1, not {fraction}. For 20%, use 0.2."
        )
