"""The fitted state of one table column: robust scaling for numbers, and one-hot encoding for categories."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import is_missing_marker
from qstrong.data.parsing.text import factorize_texts, match_values
from qstrong.data.preprocessing.date_column import DateColumn, convert_to_days
from qstrong.data.preprocessing.json_keys import (
    CATEGORICAL_COLUMN_KEYS,
    DATE_COLUMN_KEYS,
    NUMERIC_COLUMN_KEYS,
    TEXT_COLUMN_KEYS,
    deserialize_fields,
    serialize_fields,
)
from qstrong.data.preprocessing.validation import are_finite_numbers
from qstrong.exceptions import CorruptModelError, InvalidDataError

MAX_CATEGORY_COUNT = 100
# A preprocessor is saved with the model, so it stores no value that occurs in fewer rows (k-anonymity, usual k).
MIN_ROWS_PER_VALUE = 5
# Values are clipped to this many robust scales from the center.
_CLIP_BOUND_RATIO = 100


@dataclass(frozen=True)
class NumericColumn:
    """A column that is transformed to clip(x − `center`, ±`clip_bound`) / `scale`.

    Attributes:
        has_missing_indicator: Whether the column has a second feature, which is 1 where its value is missing.
        unit: The unit of the training cells: "" if they had none, and None in model format 1, which accepts any.
    """

    name: str
    center: float
    scale: float
    clip_bound: float
    has_missing_indicator: bool
    unit: str | None = None

    def __post_init__(self) -> None:
        is_finite = are_finite_numbers(self.center, self.scale, self.clip_bound)
        if not (is_finite and self.scale > 0 and 0 < self.clip_bound / self.scale < 1e38):
            raise InvalidDataError(f"Column {self.name!r} is out of floating-point range at its scale. Rescale it.")

    @property
    def robust_scale(self) -> float:
        """The robust scale of the training values, or `scale` if that is larger."""
        return self.clip_bound / _CLIP_BOUND_RATIO


@dataclass(frozen=True)
class CategoricalColumn:
    """A column that is one-hot encoded over `categories`, where "" is the empty cell. Other values become all zeros.

    Attributes:
        keeps_missing_markers: False in model format 1, which reads "NA" and similar markers in a file as empty cells.
    """

    name: str
    categories: tuple[str, ...]
    keeps_missing_markers: bool = False

    def encode_cells(self, cells: pd.Series) -> np.ndarray:
        """Return each cell's index in `categories`, or −1 if it matches none."""
        codes, texts = factorize_texts(cells)
        indices = match_values(texts, self.categories)
        if self.keeps_missing_markers and (markers := list(filter(is_missing_marker, self.categories))):
            # A missing value that training spelled differently: `pandas.read_csv` turns "NA" into NaN, for example.
            fallback = self.categories.index("" if "" in markers else markers[0])
            indices[[index for index in np.flatnonzero(indices < 0) if is_missing_marker(texts[index])]] = fallback
        return indices[codes]


@dataclass(frozen=True)
class TextColumn:
    """A column of free text. It has no features, so it affects no prediction."""

    name: str
    # Identifies the column's type in a saved model.
    is_free_text: ClassVar[bool] = True


type Column = NumericColumn | CategoricalColumn | DateColumn | TextColumn

_KEYS_BY_TYPE = {
    NumericColumn: NUMERIC_COLUMN_KEYS,
    CategoricalColumn: CATEGORICAL_COLUMN_KEYS,
    DateColumn: DATE_COLUMN_KEYS,
    TextColumn: TEXT_COLUMN_KEYS,
}


def serialize_column(column: Column) -> dict[str, Any]:
    return serialize_fields(column, _KEYS_BY_TYPE[type(column)])


def deserialize_column(saved: Any) -> Column:
    if isinstance(saved, dict) and CATEGORICAL_COLUMN_KEYS["categories"] in saved:
        match {"keeps_missing_markers": False, **deserialize_fields(saved, CATEGORICAL_COLUMN_KEYS)}:
            case {"name": str(name), "categories": [*categories], "keeps_missing_markers": bool(keeps_markers)}:
                if all(type(category) is str for category in categories):
                    return CategoricalColumn(name, tuple(categories), keeps_markers)
    elif isinstance(saved, dict) and DATE_COLUMN_KEYS["order"] in saved:
        return DateColumn(**deserialize_fields(saved, DATE_COLUMN_KEYS))
    elif isinstance(saved, dict) and TEXT_COLUMN_KEYS["is_free_text"] in saved:
        match deserialize_fields(saved, TEXT_COLUMN_KEYS):
            case {"name": str(name), "is_free_text": True}:
                return TextColumn(name)
    elif isinstance(saved, dict):
        fields = deserialize_fields(saved, NUMERIC_COLUMN_KEYS)
        match {"unit": None, **fields}:
            case {"name": str(), "has_missing_indicator": bool(), "unit": str() | None}:
                return NumericColumn(**fields)
    raise CorruptModelError("a column is neither numeric nor categorical")


def _round_to_power_of_ten(value: float) -> float:
    return 10.0 ** min(308, round(math.log10(value))) if 0 < value < math.inf else value


def _is_k_anonymous(value: float, values: np.ndarray) -> bool:
    return int(np.count_nonzero(values == value)) >= MIN_ROWS_PER_VALUE


def _estimate_center_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and a robust scale from the 80th percentile of the absolute deviations from it.

    The scale equals the standard deviation for normal data. Zero deviations are excluded, so a binary or sparse
    column is scaled by the values that differ from the median.

    Both results are order statistics and would disclose single rows, so each is rounded unless it is k-anonymous: to
    the second significant digit of the deviation, or to an order of magnitude where few rows determine it.
    """
    if len(values) < MIN_ROWS_PER_VALUE:
        return 0.0, _round_to_power_of_ten(float(np.abs(values).max(initial=0))) or 1.0
    center = float(np.quantile(values, 0.5, method="lower"))
    with np.errstate(over="ignore"):
        deviations = np.abs(values[values != center] - center)
    if len(deviations) == 0:
        return center, abs(center) or 1.0
    deviation = float(np.quantile(deviations, 0.8, method="lower"))
    if len(deviations) < MIN_ROWS_PER_VALUE:
        deviation = _round_to_power_of_ten(deviation)
    elif not _is_k_anonymous(deviation, deviations):
        deviation = float(f"{deviation:.2g}")
    if not _is_k_anonymous(center, values) and deviation < math.inf:
        center = round(center, 1 - math.floor(math.log10(deviation)))
    return center, deviation / 1.2816  # Φ⁻¹(0.9)


def fit_numeric_column(name: str, values: np.ndarray, scale: float | None, unit: str) -> NumericColumn:
    """Fit to `values`, which are NaN where missing. `scale` defaults to their robust scale."""
    values = values.astype(float)
    present_values = values[~np.isnan(values)]
    center, robust_scale = _estimate_center_and_scale(present_values)
    scale = scale or robust_scale
    clip_bound = _CLIP_BOUND_RATIO * max(robust_scale, scale)
    return NumericColumn(name, center, scale, clip_bound, len(present_values) < len(values), unit)


def fit_date_column(name: str, dates: np.ndarray, order: str) -> DateColumn:
    """Fit to the results of `parse_dates`."""
    days = convert_to_days(dates[~np.isnat(dates)])
    return DateColumn(name, *_estimate_center_and_scale(days), has_time_of_day=bool((days % 1).any()), order=order)


def fit_categorical_column(name: str, cells: pd.Series) -> CategoricalColumn:
    codes, texts = factorize_texts(cells)
    counts = np.bincount(codes)
    frequent_codes = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]
    categories = tuple(texts[code] for code in frequent_codes if counts[code] >= MIN_ROWS_PER_VALUE or not texts[code])
    return CategoricalColumn(name, categories, keeps_missing_markers=True)
