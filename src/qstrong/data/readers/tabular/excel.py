"""The reader for Excel workbooks. Its time and memory are proportional to the number of filled cells."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter

# The public row iterator pads every row to its last cell, and yields a formula's value or its text but not both.
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from qstrong.data.limits import check_limit, check_table_size
from qstrong.data.parsing.numeric import CURRENCY_PATTERN, UNIT_PATTERN, detect_number_format
from qstrong.data.parsing.text import format_cell
from qstrong.data.preprocessing.units import PERCENTAGE_POINTS
from qstrong.data.readers.errors import DECODER_ERRORS, build_read_error, translate_read_errors
from qstrong.data.readers.tabular.cleaning import clean_table
from qstrong.data.readers.tabular.header_detection import SAMPLE_ROW_COUNT, find_header
from qstrong.data.readers.tabular.table import UNCACHED_FORMULA, Table, build_empty_table_error, parse_column_names
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

_HINT = "Save or copy it again."
# A sheet of more cells than this is rejected if the fraction that is filled is below the minimum.
_MAX_SPARSE_CELL_COUNT = 5_000_000
_MIN_FILLED_FRACTION = 0.02


class _FormulaAwareParser(WorkSheetParser):
    """Adds `is_formula` to each cell, and gives `UNCACHED_FORMULA` for a formula with no saved value."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        cell["is_formula"] = element.find(FORMULA_TAG) is not None
        if cell["is_formula"] and cell["value"] is None:
            is_empty_string = element.get("t") == "str" and element.find(VALUE_TAG) is not None
            cell["value"] = None if is_empty_string else UNCACHED_FORMULA
        return cell


@dataclass
class _Column:
    """The filled cells of one column. `units` has the number format's unit for a number, and None for other cells."""

    rows: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    units: list[str | None] = field(default_factory=list)


@dataclass
class _Sheet:
    """The filled cells by column index, the numbers of the non-empty rows, and the merged ranges."""

    columns: dict[int, _Column]
    rows: list[int]
    merged_ranges: list[Any]

    def get_row(self, row: int) -> dict[int, Any]:
        return {
            index: column.values[column.rows.index(row)]
            for index, column in self.columns.items()
            if row in column.rows[:SAMPLE_ROW_COUNT]
        }

    def get_filled_values(self) -> list[list[Any]]:
        """Return the filled cells of each non-empty row."""
        values: dict[int, list[Any]] = {row: [] for row in self.rows}
        for column in self.columns.values():
            for row, value in zip(column.rows, column.values, strict=True):
                values[row].append(value)
        return list(values.values())


def _parse_format_unit(format_code: str) -> str:
    """Return the unit that a number format displays: "%" for 0.0%, "€" for [$€-407]0.00, "kg" for 0 "kg"."""
    positive_section = re.sub(r"[_*].|\[[^$][^]]*\]", "", format_code.split(";")[0])
    if "%" in re.sub(r'"[^"]*"|\\.', "", positive_section):
        return "%"
    parts = re.findall(rf'\[\$([^]-]*)[^]]*\]|"([^"]*)"|\\(.)|({CURRENCY_PATTERN})', positive_section)
    literal = "".join(map("".join, parts)).strip()
    return PERCENTAGE_POINTS if literal == "%" else literal if re.fullmatch(UNIT_PATTERN, literal) else ""


def _iter_parsed_rows(path: Path, parser: WorkSheetParser) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Yield each row's number and cells. Only the parser's exceptions are translated, and not the consumer's."""
    with translate_read_errors(path, _HINT, DECODER_ERRORS):
        yield from parser.parse()


def _read_sheet(path: Path, worksheet: Any, is_uncalculated: bool, max_row_count: int | None = None) -> _Sheet:
    book = worksheet.parent
    columns: dict[int, _Column] = defaultdict(_Column)
    rows: list[int] = []
    style_units: dict[int, str] = {}
    formulas = []
    with worksheet._get_source() as source:
        parser = _FormulaAwareParser(
            source, worksheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        for row, cells in _iter_parsed_rows(path, parser):
            if len(rows) == max_row_count:
                break
            for cell in cells:
                value, unit, style_id = cell["value"], None, cell["style_id"] or 0
                if value is None or (isinstance(value, str) and not format_cell(value)):
                    continue
                if cell["data_type"] == "e":
                    value = np.nan
                elif type(value) in (int, float):
                    if style_id not in style_units:
                        with translate_read_errors(path, _HINT, (IndexError,)):
                            format_code = ReadOnlyCell(worksheet, row, 1, value, style_id=style_id).number_format
                        style_units[style_id] = _parse_format_unit(format_code)
                    value, unit = int(value) if value.is_integer() else value, style_units[style_id]
                column = columns[cell["column"] - 1]
                if cell["is_formula"]:
                    formulas.append((column.values, len(column.values)))
                column.rows.append(row)
                column.values.append(value)
                column.units.append(unit)
                if not rows or rows[-1] != row:
                    rows.append(row)
    if any(len(set(column.rows)) < len(column.rows) for column in columns.values()):
        raise build_read_error(path, "a cell is defined more than once", _HINT)
    # XlsxWriter saves 0 for every formula, and asks the application to calculate them on opening.
    if is_uncalculated and all(values[index] == 0 for values, index in formulas):
        for values, index in formulas:
            values[index] = UNCACHED_FORMULA
    return _Sheet(dict(columns), rows, parser.merged_cells.mergeCell if parser.merged_cells else [])


def _build_body(path: Path, sheet: _Sheet, header: dict[int, Any], header_row: int) -> pd.DataFrame:
    """Return the non-empty rows below `header_row`, in the columns that have a name or a cell."""
    rows = pd.Index([row for row in sheet.rows if row > header_row], dtype=int)
    columns = {index: column for index, column in sorted(sheet.columns.items()) if column.rows[-1] >= header_row}
    if (last_index := max(columns)) > max(header):
        raise InvalidDataError(
            f"Cell {get_column_letter(last_index + 1)}{columns[last_index].rows[-1]} of {path} is to the right of the "
            f"last column name in row {header_row}. Clear the cell, or name its column."
        )
    check_table_size(len(rows), len(columns), path)
    filled_count = sum(len(column.rows) for column in columns.values())
    if len(rows) * len(columns) > max(_MAX_SPARSE_CELL_COUNT, filled_count / _MIN_FILLED_FRACTION):
        raise InvalidDataError(
            f"{path} spans {len(rows):,} rows and {len(columns):,} columns, but only {filled_count:,} cells are "
            "filled. Delete the unused rows and columns, or save the table as .csv."
        )
    cells = {
        index: pd.Series(column.values, column.rows, dtype=object).reindex(rows) for index, column in columns.items()
    }
    for merged in sheet.merged_ranges:  # Only the first cell of a merged range stores the value.
        if merged.min_col - 1 in cells and merged.min_row < merged.max_row and merged.min_row in rows:
            column = cells[merged.min_col - 1]
            column.loc[merged.min_row : merged.max_row] = column.loc[merged.min_row]
    return pd.DataFrame(cells).infer_objects()


def _add_column_metadata(path: Path, table: Table, columns: dict[str, _Column]) -> Table:
    """Return `table` with the units of its number formats, and an error for each column that cannot be used."""
    units, errors = dict(table.units), {}
    first_row, last_row = table.cells.index[[0, -1]].tolist()
    for name, column in columns.items():
        first_row_by_unit: dict[str, int] = {}
        for row, value, unit in zip(column.rows, column.values, column.units, strict=True):
            if not first_row <= row <= last_row:
                continue
            if value is UNCACHED_FORMULA:
                errors[name] = (
                    f"Column {name!r} of {path} has formulas with no saved values, first in row {row}. "
                    "Open the workbook in a spreadsheet application, recalculate it and save it."
                )
                break
            if unit or (unit is not None and value):
                first_row_by_unit.setdefault(unit, row)
        if "%" not in first_row_by_unit:  # An unformatted number is ambiguous only beside percentages.
            first_row_by_unit.pop("", None)
        if len(first_row_by_unit) > 1:
            formats = " and ".join(f"{unit or 'none'} in row {row}" for unit, row in first_row_by_unit.items())
            message = f"Column {name!r} of {path} has number formats with different units: {formats}. Use one unit."
            errors.setdefault(name, message)
        elif first_row_by_unit:
            [units[name]] = first_row_by_unit
    return replace(table, units=units, errors=errors)


def read_workbook(path: Path, expected_columns: Sequence[str]) -> Table:
    """Read the first visible sheet among those whose header has the most of `expected_columns`."""
    check_limit("bytes of Excel", path.stat().st_size, path)
    with translate_read_errors(path, _HINT, DECODER_ERRORS):
        archive = zipfile.ZipFile(path)
    with archive:
        check_limit("bytes", sum(member.file_size for member in archive.infolist()), f"{path}, uncompressed,")
        with translate_read_errors(path, _HINT, DECODER_ERRORS):
            workbook_xml = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
    # openpyxl reports this flag as set where the file omits it.
    is_uncalculated = b'fullCalcOnLoad="1"' in workbook_xml
    # openpyxl warns about styles and extensions, which do not affect the values.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        with translate_read_errors(path, _HINT, DECODER_ERRORS):
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet_names = [worksheet.title for worksheet in book.worksheets if worksheet.sheet_state == "visible"]
        if not sheet_names:
            raise build_read_error(path, "it has no visible worksheet", _HINT)
        samples = {
            name: _read_sheet(path, book[name], False, SAMPLE_ROW_COUNT).get_filled_values() for name in sheet_names
        }
        headers = {name: find_header(sample, expected_columns) for name, sample in samples.items()}
        name = max(sheet_names, key=lambda name: headers[name][0])
        match_count, header_index = headers[name]
        if match_count < 0:
            raise build_empty_table_error(path)
        sheet = _read_sheet(path, book[name], is_uncalculated)
    header_row = sheet.rows[header_index]
    header = {index: value for index, value in sheet.get_row(header_row).items() if format_cell(value)}
    if UNCACHED_FORMULA in header.values():
        raise InvalidDataError(
            f"Row {header_row} of {path} has formulas with no saved values. Recalculate it and save it."
        )
    header_cells = [header.get(index) for index in range(max(header) + 1)]
    number_format = detect_number_format((cell for row in samples[name] for cell in row if isinstance(cell, str)), None)
    table = clean_table(path, header_cells, header_row, _build_body(path, sheet, header, header_row), number_format)
    names = parse_column_names(path, header_cells)
    columns = {names[index]: column for index, column in sheet.columns.items() if index < len(names)}
    table = _add_column_metadata(path, table, columns)
    other_names = [other for other in sheet_names if other != name and samples[other]]
    notes = [f"Read the sheet {name!r}, and not {format_items(other_names)}."] if other_names else []
    return replace(table, notes=(*notes, *table.notes))
