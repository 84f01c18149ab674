"""The table preprocessor. Its features are scaled numbers, missing-value indicators, one-hot blocks, then dates."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from sklearn.utils import check_array

from qstrong.data.column_names import check_unique_column_names
from qstrong.data.lazy_array import LazyArray
from qstrong.data.limits import check_table_size
from qstrong.data.parsing.dates import is_date_column, parse_dates
from qstrong.data.parsing.free_text import find_text_columns
from qstrong.data.parsing.numeric import parse_numbers
from qstrong.data.parsing.text import match_names
from qstrong.data.parsing.type_inference import is_numeric_column
from qstrong.data.preprocessing.base import Preprocessor
from qstrong.data.preprocessing.columns import (
    MIN_ROWS_PER_VALUE,
    CategoricalColumn,
    Column,
    NumericColumn,
    TextColumn,
    deserialize_column,
    fit_categorical_column,
    fit_date_column,
    fit_numeric_column,
    serialize_column,
)
from qstrong.data.preprocessing.date_column import DateColumn, convert_to_days
from qstrong.data.preprocessing.json_keys import KIND_KEY, TABLE_KEYS, TABLE_KIND, deserialize_fields, serialize_fields
from qstrong.data.preprocessing.units import check_numeric_unit, check_written_unit, get_frame_units
from qstrong.data.preprocessing.validation import check_scale, to_array_or_frame
from qstrong.exceptions import CorruptModelError, InvalidDataError, InvalidParameterError
from qstrong.utils.messages import format_items

logger = logging.getLogger(__name__)

_INVALID_CELL_HINT = 'Fix the cell, drop the column, or make it categorical with .astype("category").'


@dataclass(frozen=True)
class TablePreprocessor(Preprocessor):
    """The preprocessor for frames and 2-D arrays.

    Attributes:
        has_feature_names: Whether the training columns had names. If so, a frame's columns are matched by name, and
            otherwise by index.
        has_user_scale: Whether `scale` was passed to `fit_encoding`.
    """

    columns: tuple[Column, ...]
    has_feature_names: bool
    has_user_scale: bool

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        match fields := deserialize_fields(saved, TABLE_KEYS, ignored_keys=[KIND_KEY]):
            case {"columns": [_, *_] as columns, "has_feature_names": bool(), "has_user_scale": bool()}:
                fields["columns"] = tuple(map(deserialize_column, columns))
                return cls(**fields)
        raise CorruptModelError("the table has no columns, or a flag that is not a boolean")

    def to_json(self) -> dict[str, Any]:
        return json.loads(
            json.dumps({KIND_KEY: TABLE_KIND, **serialize_fields(self, TABLE_KEYS)}, default=serialize_column)
        )

    @cached_property
    def numeric_columns(self) -> list[NumericColumn]:
        return [column for column in self.columns if isinstance(column, NumericColumn)]

    @cached_property
    def categorical_columns(self) -> list[CategoricalColumn]:
        return [column for column in self.columns if isinstance(column, CategoricalColumn)]

    @cached_property
    def date_columns(self) -> list[DateColumn]:
        return [column for column in self.columns if isinstance(column, DateColumn)]

    @cached_property
    def _indicator_indices(self) -> list[int]:
        """The indices in `numeric_columns` of the columns with a missing-value indicator."""
        return [index for index, column in enumerate(self.numeric_columns) if column.has_missing_indicator]

    @cached_property
    def _scaling_parameters(self) -> np.ndarray:
        """Three rows: the centers, the clip bounds and the scales of the numeric columns."""
        parameters = [(column.center, column.clip_bound, column.scale) for column in self.numeric_columns]
        return np.array(parameters).reshape(-1, 3).T.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        category_count = sum(len(column.categories) for column in self.categorical_columns)
        date_feature_count = sum(column.feature_count for column in self.date_columns)
        return (len(self.numeric_columns) + len(self._indicator_indices) + category_count + date_feature_count,)

    @property
    def n_features(self) -> int:
        return len(self.columns)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return tuple(column.name for column in self.columns) if self.has_feature_names else None

    @property
    def units(self) -> str:
        # These strings are stored in models and certificates. "Spread" is the docs' name for the robust scale.
        if not self.has_user_scale:
            return "spreads of each numeric column"
        is_unscaled = all(column.scale == 1 for column in self.numeric_columns)
        return "the columns' own units" if is_unscaled else "multiples of each numeric column's scale"

    @property
    def perturbation_mask(self) -> np.ndarray | None:
        mask = np.arange(self.shape[0]) < len(self.numeric_columns)
        # A categorical column whose values are all rare is in `held_fixed`, but encodes to no feature.
        return None if mask.all() else mask

    @property
    def held_fixed(self) -> tuple[str, ...]:
        indicator_names = (self.numeric_columns[index].name for index in self._indicator_indices)
        return (*(column.name for column in self.categorical_columns), *self.date_names, *indicator_names)

    @property
    def date_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.date_columns)

    @property
    def column_scales(self) -> dict[str, float]:
        return {column.name: column.scale for column in self.numeric_columns}

    @property
    def column_units(self) -> dict[str, str]:
        """The unit of each numeric column, or "" if it has none."""
        return {column.name: column.unit or "" for column in self.numeric_columns}

    def find_column_indices(self, names: list[str], source: object) -> list[int]:
        """Return the index in `names` of each training column. Raise InvalidDataError if `source` lacks one."""
        indices = match_names([column.name for column in self.columns], names)
        if missing_names := [column.name for column, index in zip(self.columns, indices, strict=True) if index is None]:
            raise InvalidDataError(
                f"{source} lacks columns that the model was trained on: {format_items(missing_names)}. Add or rename "
                f"them. Its columns are {format_items(names)}."
            )
        return [index for index in indices if index is not None]

    def _build_lazy_transform(self, x: Any) -> LazyArray:
        x = to_array_or_frame(x)
        is_frame = isinstance(x, pd.DataFrame)
        is_numeric = len(self.numeric_columns) == len(self.columns)
        if not is_frame:
            x = _check_array(x, is_numeric)
        if is_frame and self.has_feature_names and _has_column_names(x):
            x = self._align_columns(x)
        elif x.shape[1] != self.n_features:
            raise InvalidDataError(
                f"X has {x.shape[1]} features, but QStrongClassifier is expecting {self.n_features} features as "
                "input. Pass the columns that it was trained on."
            )
        if not is_frame and is_numeric:
            for index, numeric_column in enumerate(self.numeric_columns):
                check_numeric_unit(numeric_column, x[:, index], "")
            return LazyArray(partial(self._transform_rows, x, [], []), np.arange(len(x)))
        units = get_frame_units(x) if is_frame else {}
        pairs = list(zip(self.columns, _split_columns(pd.DataFrame(x)), strict=True))
        for column, cells in pairs:
            if cells.dtype.kind == "M" and not isinstance(column, DateColumn):
                raise InvalidDataError(
                    f"Column {column.name!r} has the dtype {cells.dtype}, but the model was not trained on it as "
                    "dates. Convert it to the numbers or text that it held in training."
                )
        numbers = [_parse_input(column, cells, units) for column, cells in pairs if isinstance(column, NumericColumn)]
        codes = [column.encode_cells(cells) for column, cells in pairs if isinstance(column, CategoricalColumn)]
        days = [
            convert_to_days(parse_dates(cells, column.order, infer_order=False)[0])
            for column, cells in pairs
            if isinstance(column, DateColumn)
        ]
        return LazyArray(partial(self._transform_rows, numbers, codes, days), np.arange(len(x)))

    def _align_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with its columns in the training order."""
        names = _get_column_names(frame)
        indices = self.find_column_indices(names, "X")
        if unknown_names := [names[index] for index in sorted(set(range(len(names))) - set(indices))]:
            raise InvalidDataError(
                f"X has columns that the model was not trained on: {format_items(unknown_names)}. Drop them."
            )
        return frame if indices == sorted(indices) else frame.iloc[:, indices]

    def _transform_rows(
        self, numbers: Any, category_codes: list[np.ndarray], days: list[np.ndarray], row_indices: np.ndarray
    ) -> np.ndarray:
        """Transform the rows at `row_indices`. `numbers` is a 2-D array, or a list with one array per column."""
        if isinstance(numbers, list):
            values = np.array([column[row_indices] for column in numbers], float)
            values = values.reshape(len(numbers), len(row_indices)).T
        else:
            values = numbers[row_indices].astype(float, copy=False)
        centers, clip_bounds, scales = self._scaling_parameters
        is_missing = np.isnan(values)
        with np.errstate(over="ignore"):
            values -= centers
        # Clipping is a projection, and so nonexpansive: a radius also holds for the unclipped rows.
        np.clip(values, -clip_bounds, clip_bounds, out=values)
        values /= scales
        values[is_missing] = 0
        one_hot_blocks = [
            codes[row_indices, None] == np.arange(len(column.categories))
            for column, codes in zip(self.categorical_columns, category_codes, strict=True)
        ]
        date_blocks = [
            column.encode_days(column_days[row_indices])
            for column, column_days in zip(self.date_columns, days, strict=True)
        ]
        indicators = is_missing[:, self._indicator_indices]
        return np.concatenate([values, indicators, *one_hot_blocks, *date_blocks], axis=1, dtype=np.float32)


def _parse_input(column: NumericColumn, cells: pd.Series, frame_units: dict[str, str]) -> np.ndarray:
    """Parse `cells` as numbers, and check that they are in the unit of `column`."""
    values, unit = parse_numbers(cells, "Fix the cell.")
    if unit or pd.api.types.infer_dtype(cells) == "string":
        check_written_unit(column, values, unit)
    else:
        check_numeric_unit(column, values, frame_units.get(str(cells.name), ""))
    return values


def _check_array(x: Any, is_numeric: bool = True) -> np.ndarray:
    if is_numeric and x.dtype.kind in "US":
        raise InvalidDataError(
            "X is an array of strings. Pass numbers, or a pandas DataFrame for a table with categorical columns."
        )
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return check_array(x, dtype="numeric" if is_numeric else None, ensure_all_finite=is_numeric, input_name="X")
    except ValueError as error:
        # scikit-learn's `check_estimator` matches the text of these messages.
        raise InvalidDataError(str(error)) from error


def _has_column_names(frame: pd.DataFrame) -> bool:
    return list(frame.columns) != list(range(frame.shape[1]))


def _get_column_names(frame: pd.DataFrame) -> list[str]:
    names = [str(name) for name in frame.columns]
    check_unique_column_names(names, "X")
    return names


def _split_columns(frame: pd.DataFrame) -> list[pd.Series]:
    """Return the columns of `frame`, after checking that it is not empty and that their dtypes are supported."""
    if frame.empty:
        raise InvalidDataError(f"X has {len(frame)} rows and {frame.shape[1]} columns. It needs at least one of each.")
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "mc":
            raise InvalidDataError(
                f"Column {name!r} has the dtype {dtype}. Convert it to real numbers or text, or drop it."
            )
    # pandas deep-copies `attrs` into each column, which is quadratic in the column count. The constructor drops them.
    return [column for _, column in pd.DataFrame(frame).items()]


def _resolve_column_scales(scale: Any, names: list[str], numeric_names: list[str]) -> dict[str, float]:
    """Convert the parameter `scale` to a mapping from column names to scales."""
    if scale is None:
        return {}
    if isinstance(scale, Mapping | pd.Series):
        scales = {str(name): value for name, value in scale.items()}
        if unknown_names := [name for name in scales if name not in numeric_names]:
            raise InvalidParameterError(
                f"scale names {format_items(unknown_names)}, but the numeric columns are {format_items(numeric_names)}."
            )
        return dict(zip(scales, check_scale(list(scales.values())).tolist(), strict=True))
    values = check_scale(scale)
    if values.ndim == 0:
        return dict.fromkeys(numeric_names, values.item())
    if len(values) not in (len(names), len(numeric_names)):
        raise InvalidParameterError(
            f"scale has {len(values)} numbers for {len(numeric_names)} numeric columns. Pass one, or one per column."
        )
    return dict(zip(names if len(values) == len(names) else numeric_names, values.tolist(), strict=True))


def fit_table_preprocessor(x: Any, scale: Any) -> TablePreprocessor:
    is_frame = isinstance(x, pd.DataFrame)
    frame = x if is_frame else pd.DataFrame(_check_array(x), copy=False)
    check_table_size(len(frame), frame.shape[1], "X")
    has_feature_names = _has_column_names(frame)
    names = _get_column_names(frame) if has_feature_names else [f"x{index}" for index in range(frame.shape[1])]
    cells = dict(zip(names, _split_columns(frame), strict=True))
    text_names = find_text_columns(frame.set_axis(names, axis=1))
    date_names = [name for name in names if is_frame and is_date_column(cells[name])]
    non_numeric_names = {*text_names, *date_names}
    numeric_names = [
        name for name in names if not is_frame or (name not in non_numeric_names and is_numeric_column(cells[name]))
    ]
    scales = _resolve_column_scales(scale, names, numeric_names)
    units = get_frame_units(frame)
    fitted_columns: dict[str, Column] = {name: TextColumn(name) for name in map(str, text_names)}
    for name in date_names:
        fitted_columns[name] = fit_date_column(name, *parse_dates(cells[name], units.get(name, "")))
    for name in numeric_names:
        values, unit = parse_numbers(cells[name], _INVALID_CELL_HINT) if is_frame else (cells[name].to_numpy(), "")
        fitted_columns[name] = fit_numeric_column(name, values, scales.get(name), unit or units.get(name, ""))
    columns = tuple(fitted_columns.get(name) or fit_categorical_column(name, cells[name]) for name in names)
    preprocessor = TablePreprocessor(columns, has_feature_names, has_user_scale=scale is not None)
    if preprocessor.shape == (0,) and text_names:
        raise InvalidDataError(
            f"X has no usable column but the free text in {format_items(text_names)}, which the classifier cannot use. "
            "Pass text embeddings as numeric columns or, to find label issues, call find_label_issues with texts=."
        )
    if text_names:
        logger.warning("Did not use the free text in %s: the classifier cannot use it.", format_items(text_names))
    if preprocessor.shape == (0,):
        raise InvalidDataError(
            f"X has no numeric column, and no value of {format_items(names)} occurs in {MIN_ROWS_PER_VALUE} or more "
            "rows. Provide more rows, or group the values into fewer categories."
        )
    return preprocessor
