"""Detecting columns that should not be features: IDs and target leakage."""

import re

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import mask_missing_markers
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_option

# With fewer rows, ordinary columns resemble IDs or target leakage by chance.
_MIN_ROW_COUNT = 20
# Matches only names that no measurement has, and so not "price_index", "votes_no" or "rowing_time".
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|nr)\W*$|^id[\W_]|^unnamed: |^(#|index|idx|row[\W_]?(id|no|num|number|index|names?)?)$)"
    r"|[a-z](Id|ID)$"
)
_DECIMAL_WITH_AFFIX = re.compile(r"[^\d@]{0,6}\d+([,' ]\d{3})*[.,]\d+([^\d@.,][^@]{0,15})?")
# Consecutive integers in this range are taken for years.
_MIN_YEAR, _MAX_YEAR = 1700, 2100


def _is_numeric_id(name: str, values: np.ndarray) -> bool:
    if not np.array_equal(values, values.round()):
        return False
    unique_count = len(pd.unique(values))
    is_consecutive = unique_count == len(values) >= _MIN_ROW_COUNT and np.ptp(values) == len(values) - 1
    are_years = values.min() >= _MIN_YEAR and values.max() <= _MAX_YEAR
    return bool((is_consecutive and not are_years) or (_ID_NAME.search(name) and unique_count > 0.9 * len(values)))


def is_target_leak(values: np.ndarray | pd.Categorical, class_indices: np.ndarray) -> bool:
    """Return whether `values` correspond one-to-one to the classes, apart from a few mismatched rows.

    A measurement that separates the classes has many values in each class, so it is not a leak.
    """
    class_count = int(class_indices.max()) + 1
    if len(class_indices) < max(_MIN_ROW_COUNT, 2 * class_count) or len(pd.unique(values[:1000])) > class_count + 20:
        return False
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    pairs, counts = np.unique(codes * class_count + class_indices, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    # The most frequent (value, class) pair of each class.
    modal_indices = order[np.unique(pairs[order] % class_count, return_index=True)[1]]
    is_one_to_one = len(np.unique(pairs[modal_indices] // class_count)) == len(modal_indices)
    mismatch_count = len(class_indices) - counts[modal_indices].sum()
    # The tolerance is relative to the rows outside the majority class, which a constant column misclassifies.
    max_mismatch_count = 0.02 * (len(class_indices) - np.bincount(class_indices).max())
    return bool(class_count > 1 and is_one_to_one and mismatch_count <= max_mismatch_count)


def _matches_majority(pattern: re.Pattern[str], texts: pd.Index) -> bool:
    """Return whether `pattern` matches over 80% of a sample of `texts`."""
    return bool(np.mean([bool(pattern.fullmatch(text)) for text in texts[:: max(1, len(texts) // 100)]]) > 0.8)


def get_exclusion_reason(
    name: str, values: np.ndarray | pd.Categorical, class_indices: np.ndarray | None
) -> str | None:
    """Return why the numeric, date or categorical column `name` should not be a feature, or None if it may be one."""
    if isinstance(values, pd.Categorical):
        values = mask_missing_markers(values)
    present_values = values[~pd.isna(values)]
    if len(present_values) == 0:
        return "it is empty"
    if class_indices is not None and is_target_leak(values, class_indices):
        return "it leaks the target, with one value per class"
    if values.dtype.kind == "M":
        # As with a cancellation date, which only the cancelled orders have.
        is_leak = class_indices is not None and is_target_leak(pd.isna(values), class_indices)
        return "it leaks the target, because only one class has dates" if is_leak else None
    if isinstance(present_values, np.ndarray):
        return "it is a row number or an ID" if _is_numeric_id(name, present_values) else None
    texts = present_values.categories
    if len(texts) > 0.9 * len(present_values) and (len(present_values) >= _MIN_ROW_COUNT or _ID_NAME.search(name)):
        if not _ID_NAME.search(name) and _matches_majority(_DECIMAL_WITH_AFFIX, texts):
            raise InvalidDataError(
                f"Column {name!r} holds numbers in an unsupported format, such as {texts[0]!r}. "
                f"Write them as plain numbers, or pass {format_option('drop', [name])}."
            )
        return "nearly every value is unique, like an ID or a name"
    return None
