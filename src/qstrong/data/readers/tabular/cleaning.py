"""Separating a table's data rows from a row of units above them and from totals and remarks below them."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import is_missing_number
from qstrong.data.parsing.numeric import CURRENCY_PATTERN, UNIT_PATTERN, NumberFormat, parse_numbers
from qstrong.data.parsing.text import format_cell, normalize_text
from qstrong.data.parsing.type_inference import is_numeric_column
from qstrong.data.preprocessing.units import PERCENTAGE_POINTS
from qstrong.data.readers.tabular.table import UNCACHED_FORMULA, Table, build_empty_table_error, parse_column_names
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

# The maximum number of notes, which bounds the number of skipped footer rows.
_MAX_NOTE_COUNT = 10
_TOTAL = re.compile(
    r"((grand |sub)?total[se]?|sum|summe|gesamt(summe)?|somme|suma|soma|totaal|итого|всего|合计|总计|合計|합계)\b.*"
)
# A footnote mark, a "key: value" pair or a sentence, as opposed to a row's name.
_REMARK = re.compile(r"^\W|:\s|(\s\S+){3}")


def _is_unique_text(body: pd.DataFrame, row_index: int, column_index: int) -> bool:
    """Return whether the cell is text that does not start with a number and occurs only once in its column."""
    cell = body.iat[row_index, column_index]
    return isinstance(cell, str) and not re.match(r"\W*\d", cell) and (body.iloc[:, column_index] == cell).sum() == 1


def _is_placeholder(text: str) -> bool:
    """Return whether `text` marks a missing number, as "-" does. A lone currency symbol is a unit."""
    return is_missing_number(text) and not re.fullmatch(CURRENCY_PATTERN, text)


def _is_units_row(body: pd.DataFrame) -> bool:
    """Return whether the first row has only unique text, some of it above numeric columns."""
    filled_indices = [index for index, cell in enumerate(body.iloc[0]) if format_cell(cell)]
    if len(body) < 3 or not all(_is_unique_text(body, 0, index) for index in filled_indices):
        return False
    descriptions = [
        format_cell(body.iat[0, index]) for index in filled_indices if is_numeric_column(body.iloc[1:100, index])
    ]
    return len(descriptions) > 1 and not all(map(_is_placeholder, descriptions))


def _parse_units_row(row: pd.Series) -> dict[str, str]:
    texts = {name: unicodedata.normalize("NFKC", format_cell(cell)).strip("()[]") for name, cell in row.items()}
    return {
        name: PERCENTAGE_POINTS if text == "%" else text
        for name, text in texts.items()
        if re.fullmatch(UNIT_PATTERN, text) and not _is_placeholder(text)
    }


def _ends_with_sum(column: pd.Series, number_format: NumberFormat) -> bool:
    """Return whether the last cell of `column` is the non-zero sum of the others."""
    if format_cell(column.iloc[-1]) == UNCACHED_FORMULA:
        return True
    try:
        values, _ = parse_numbers(column, "", number_format)
    except InvalidDataError:
        return False
    with np.errstate(all="ignore"):
        return bool(values[-1] and np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3, atol=0))


def _is_footer(path: Path, body: pd.DataFrame, number_format: NumberFormat) -> bool:
    """Return whether the last row is a remark, or is labeled as a total. A matching sum alone can be a coincidence."""
    filled_indices = [index for index, cell in enumerate(body.iloc[-1]) if format_cell(cell)]
    if len(body) < 2 or not filled_indices or not _is_unique_text(body, -1, filled_indices[0]):
        return False
    text = format_cell(body.iat[-1, filled_indices[0]])
    is_named_total = bool(_TOTAL.fullmatch(normalize_text(text)))
    if len(filled_indices) == 1:
        follows_empty_row = body.index[-1] > body.index[-2] + 1
        is_remark = is_named_total or follows_empty_row or bool(_REMARK.search(text))
        return is_remark and filled_indices[0] == 0 and body.shape[1] > 2 and not is_missing_number(text)
    if not is_named_total:
        return False
    numeric_indices = [index for index in filled_indices[1:] if is_numeric_column(body.iloc[:, index])]
    if any(not _is_unique_text(body, -1, index) for index in set(filled_indices[1:]) - set(numeric_indices)):
        return False  # It has a label or a category that other rows have.
    if any(_ends_with_sum(body.iloc[:, index], number_format) for index in filled_indices[1:]):
        return True
    if len(filled_indices) < body.shape[1]:
        raise InvalidDataError(
            f"Row {body.index[-1]} of {path} starts with {format_items([text])}, but holds no column's sum, so it "
            "could be a total or data. Remove the row if it is a total; otherwise move it above the last row."
        )
    return False


def _is_sum_row(body: pd.DataFrame, number_format: NumberFormat) -> bool:
    """Return whether the last row has two or more non-zero numbers, each the sum of the five or more rows above."""
    last_row = body.iloc[-1].tolist()
    numeric_indices = [
        index
        for index, dtype in enumerate(body.dtypes)
        if (dtype.kind in "iuf" or type(last_row[index]) in (int, float)) and abs(last_row[index]) > 0
    ]
    return (
        len(body) > 5
        and len(numeric_indices) > 1
        and all(_ends_with_sum(body.iloc[:, index], number_format) for index in numeric_indices)
    )


def clean_table(
    path: Path, header: list[Any], header_row: int, body: pd.DataFrame, number_format: NumberFormat
) -> Table:
    """Name the columns of `body`, and remove the rows that are not data.

    `body` has no empty rows. Its index holds row numbers, from 1, and its columns are indices into `header`.
    """
    named_indices = [index for index, cell in enumerate(header) if format_cell(cell)]
    is_filled = body.drop(columns=named_indices, errors="ignore").notna()
    for index in is_filled.columns[is_filled.any()]:
        is_filled[index] &= ~body[index].isin([cell for cell in body[index].unique() if not format_cell(cell)])
    has_extra_cells = is_filled.loc[:, is_filled.columns > named_indices[-1]].any(axis=1)
    if has_extra_cells.any():
        raise InvalidDataError(
            f"Row {has_extra_cells.idxmax()} of {path} has more cells than the header in row {header_row} has names. "
            "Name every column, and put quotes around cells that contain the separator."
        )
    used_indices = sorted({*named_indices, *is_filled.columns[is_filled.any()]})
    names = parse_column_names(path, header[: named_indices[-1] + 1])
    body = body[used_indices].set_axis([names[index] for index in used_indices], axis=1)
    if body.empty:
        raise build_empty_table_error(path)
    notes = [f"The column names are in row {header_row}; the rows above it were skipped."] if header_row > 1 else []
    units = {}
    if _is_units_row(body):
        notes.append(f"Skipped row {body.index[0]}, which describes the columns.")
        units, body = _parse_units_row(body.iloc[0]), body.iloc[1:]
    while len(notes) < _MAX_NOTE_COUNT and _is_footer(path, body, number_format):
        notes.append(f"Skipped row {body.index[-1]}, a total or remark below the table.")
        body = body.iloc[:-1]
    sum_row = int(body.index[-1]) if _is_sum_row(body, number_format) else None
    return Table(body, number_format, tuple(notes), units, sum_row=sum_row)
