"""Reading a table for a fitted model, with the column types and units of its `TablePreprocessor`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.dataset import Dataset
from qstrong.data.parsing.categorical import normalize_categories, parse_categories
from qstrong.data.parsing.dates import parse_dates
from qstrong.data.parsing.free_text import parse_texts
from qstrong.data.parsing.missing_values import is_missing_marker, mask_missing_markers
from qstrong.data.parsing.text import format_cell, match_names, match_values
from qstrong.data.parsing.type_inference import infer_typed_labels
from qstrong.data.preprocessing.columns import MAX_CATEGORY_COUNT, CategoricalColumn, NumericColumn
from qstrong.data.preprocessing.date_column import DateColumn
from qstrong.data.preprocessing.table import TablePreprocessor
from qstrong.data.preprocessing.units import check_written_unit, set_frame_units
from qstrong.data.readers.tabular.formats import read_table
from qstrong.data.readers.tabular.table import Table
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items, format_option


def _parse_numeric_input(column: NumericColumn, table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    values, unit = table.parse_numeric_column(name, "Fix or empty the cell.")
    check_written_unit(column, values, unit)
    notes, missing_count = [], int(np.isnan(values).sum())
    if column.unit and not unit and missing_count < len(values):
        notes.append(f"Column {name!r} states no unit; its values are read in {column.unit!r}, as in training.")
    if missing_count and not column.has_missing_indicator:
        notes.append(
            f"Column {name!r} has {missing_count:,} missing value(s), and had none in training; they are imputed as "
            f"{column.center:g}."
        )
    return values, notes


def _parse_categorical_input(column: CategoricalColumn, cells: pd.Series) -> tuple[pd.Categorical, list[str]]:
    if column.keeps_missing_markers:
        values = parse_categories(cells)
    else:
        values = mask_missing_markers(normalize_categories(cells)[0])
    texts = [*values.categories, *([""] if values.isna().any() else [])]
    indices = column.encode_cells(pd.Series(texts))
    spellings = [column.categories[index] if index >= 0 else text for text, index in zip(texts, indices, strict=True)]
    notes = [
        f"In column {cells.name!r}, read {text!r} as {spelling!r}, the missing-value marker of the training data."
        for text, spelling in zip(texts, spellings, strict=True)
        if spelling and is_missing_marker(text) and text != spelling
    ]
    unknown_texts = [text for text, index in zip(texts, indices, strict=True) if index < 0 and text]
    if unknown_texts and len(column.categories) < MAX_CATEGORY_COUNT:
        notes.append(
            f"Column {cells.name!r} has values that were rare or absent in training: {format_items(unknown_texts, 5)}."
        )
    # Code -1, the empty cell, selects the last spelling.
    return pd.Categorical([spelling or None for spelling in spellings]).take(values.codes), notes


def _parse_labels(cells: pd.Series, classes: Any) -> tuple[np.ndarray | None, list[str]]:
    """Return the labels, or None if any is missing. A marker such as "NA" is a label if it is among `classes`."""
    labels = normalize_categories(cells)[0] if classes is None else parse_categories(cells)
    class_names = [] if classes is None else [format_cell(label) for label in classes]
    unknown_labels = labels.categories[match_values(labels.categories, class_names) < 0]
    is_missing = labels.isna() | labels.isin(list(filter(is_missing_marker, unknown_labels)))
    if not is_missing.any():
        return infer_typed_labels(labels), []
    if labels.isna().all():
        return None, []
    row = cells.index[is_missing][0]
    suffix = f" ({text!r})" if (text := format_cell(cells[row])) else ""
    return None, [f"Column {cells.name!r} has no label in row {row}{suffix}, so its labels are not used."]


def _select_feature_names(path: Path, names: list[str], preprocessor: TablePreprocessor) -> list[str]:
    """Return the name among `names` of each training column, matched by name if it had one, else by index."""
    if preprocessor.has_feature_names:
        return [names[index] for index in preprocessor.find_column_indices(names, path)]
    if len(names) != preprocessor.n_features:
        raise InvalidDataError(
            f"{path} has {len(names)} columns, but the model was trained on {preprocessor.n_features} without names. "
            f"Provide those columns in the same order, and pass {format_option('target')} for any label column."
        )
    if not any(character.isalpha() for name in names for character in name) and names[:1] != ["0"]:
        raise InvalidDataError(f"{path} starts with numbers instead of column names. Add a header row above them.")
    return names


def read_table_inputs(path: Path, preprocessor: TablePreprocessor, target: str | None, classes: Any) -> Dataset:
    """Read the table at `path`. `load_inputs` describes the parameters."""
    target_names = [] if target is None else [target]
    table = read_table(
        path,
        expected_columns=[*target_names, *(preprocessor.feature_names or ())],
        text_columns=[*target_names, *(column.name for column in preprocessor.categorical_columns)],
    )
    names, notes = list(table.cells.columns), table.describe_layout()
    target = next((names[index] for index in match_names(target_names, names) if index is not None), None)
    feature_names = _select_feature_names(path, [name for name in names if name != target], preprocessor)

    features = {}
    for column, name in zip(preprocessor.columns, feature_names, strict=True):
        if isinstance(column, NumericColumn):
            features[column.name], column_notes = _parse_numeric_input(column, table, name)
        elif isinstance(column, CategoricalColumn):
            features[column.name], column_notes = _parse_categorical_input(column, table.get_column(name))
        elif isinstance(column, DateColumn):
            features[column.name], column_notes = (
                parse_dates(table.get_column(name), column.order, infer_order=False)[0],
                [],
            )
        else:
            features[column.name], column_notes = parse_texts(table.cells[name]), []
        notes += column_notes
    y, label_notes = (None, []) if target is None else _parse_labels(table.get_column(target), classes)
    x = set_frame_units(pd.DataFrame(features, copy=False), preprocessor.column_units)
    return Dataset(x, y, np.arange(len(x)), target=target, notes=(*notes, *label_notes))
