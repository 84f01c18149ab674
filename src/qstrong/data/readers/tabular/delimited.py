"""The reader for CSV, TSV and other delimited text files."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from qstrong.data.limits import check_table_size
from qstrong.data.parsing.missing_values import MISSING_MARKERS
from qstrong.data.parsing.numeric import GROUPED_INTEGER, NumberFormat, detect_number_format
from qstrong.data.parsing.text import format_cell, match_names
from qstrong.data.readers.errors import build_read_error, translate_read_errors
from qstrong.data.readers.tabular.cleaning import clean_table
from qstrong.data.readers.tabular.header_detection import HEADER_SEARCH_ROW_COUNT, SAMPLE_ROW_COUNT, find_header
from qstrong.data.readers.tabular.table import Table, build_empty_table_error
from qstrong.exceptions import InvalidDataError

_HINT = "Look for an open quote or a stray separator."
_IMPLIED_DECIMAL_MARKS = {",": ".", ";": ","}
_PLAIN_NUMBER = re.compile(r"[\d\s.,eE+-]*(inf)?")
_BLANK_CHARACTERS = " \t\n\x00\xa0\u200b\ufeff"


def _read_sample(file: TextIO, separator: str, row_count: int = SAMPLE_ROW_COUNT) -> list[list[str]]:
    """Return the first rows, stopping at an overlong cell, which an incorrect separator or a stray quote causes."""
    file.seek(0)
    sample: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(iter(file.readline, ""), delimiter=separator, skipinitialspace=True)
        sample.extend(islice(reader, row_count))
    return sample


def _detect_separator(file: TextIO, expected_columns: Sequence[str]) -> str:
    """Return the separator that finds the most `expected_columns`, else that gives the most rows of equal width."""

    def score_separator(separator: str) -> tuple[int, int, int]:
        sample = _read_sample(file, separator, HEADER_SEARCH_ROW_COUNT)
        widths = Counter(len(row) for row in sample if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return max(0, find_header(sample, expected_columns)[0]), count, width

    return max(",;\t|", key=score_separator)


def _quotes_affect_cells(line: str, separator: str) -> bool:
    """Return whether a quote in `line` may enclose a separator or the line break."""
    parts = line.split('"')
    return len(parts) % 2 == 0 or separator in "".join(parts[1::2])


def _read_record(first_line: str, file: TextIO, separator: str) -> tuple[list[str] | None, list[str]]:
    """Return the cells and the lines of the record that starts at `first_line`. An overlong cell gives None."""
    lines = [first_line]

    def iter_lines() -> Iterator[str]:
        yield first_line
        for line in file:
            lines.append(line)
            yield line

    try:
        return next(csv.reader(iter_lines(), delimiter=separator, skipinitialspace=True)), lines
    except csv.Error:
        return None, lines


def _resemble_rows(lines: list[str], previous_line: str, separator: str, column_count: int) -> bool:
    """Return whether most `lines` of a record have a full row's separators, as when a stray quote joins rows."""
    # In prose a comma precedes a space or a line break, so those count only where they also occur between cells.
    lookahead = r"(?! )" if column_count > 2 else r"(?!\s)"
    if f"{separator} " in previous_line or separator == "\t":
        lookahead = ""
    counts = [len(re.findall(re.escape(separator) + lookahead, line)) for line in lines if line.strip()]
    # Some writers omit a row's trailing empty cells, so a row may be as short as the previous one.
    min_count = min(column_count - 1, previous_line.count(separator) or column_count)
    return sum(count >= min_count for count in counts) > max(1, len(counts) / 2)


def _scan_rows(
    path: Path, file: TextIO, separator: str, header_row: int, column_count: int
) -> tuple[list[int], list[int]]:
    """Return the numbers of the empty rows and of the rows with too few cells. Raise at a stray quote.

    pandas reports none of these: it pads short rows, reads "NA,NA" as an empty row, and lets a quote span any lines.
    """
    empty_rows, short_rows = [], []
    # In a single column, "" is how a missing value is written.
    blank_characters, previous_line = _BLANK_CHARACTERS + separator + '"' * (column_count > 1), ""
    file.seek(0)
    for row, line in enumerate(file, start=1):
        if '"' in line and _quotes_affect_cells(line, separator):
            cells, lines = _read_record(line, file, separator)
            cell_count = column_count if cells is None else len(cells)
            if len(lines) > 1:
                has_stray_quote = cells is None or _resemble_rows(lines, previous_line, separator, column_count)
            else:
                has_stray_quote = 1 < cell_count < column_count == line.count(separator) + 1
            if has_stray_quote:
                extent = f"{len(lines):,} lines" if len(lines) > 1 else "several cells"
                raise InvalidDataError(
                    f"Row {row} of {path} has an open quote that joins {extent} into one cell. Remove the stray "
                    'quote, or write it as "" inside a quoted cell. If the cell is intended, save the table as .xlsx.'
                )
            is_empty = cells is not None and not any(map(format_cell, cells))
        else:
            cell_count, is_empty = line.count(separator) + 1, not line.strip(blank_characters)
            previous_line = line
        if is_empty:
            empty_rows.append(row)
        elif cell_count < column_count and row > header_row:
            short_rows.append(row)
    return empty_rows, short_rows


def _needs_text(column: pd.Series, sample_cells: list[str], number_format: NumberFormat) -> bool:
    """Return whether parsing may have changed the meaning of `column`: "NA" among categories, or 1.748 for 1748."""
    if column.dtype.kind != "f":
        return column.hasnans
    matches = [GROUPED_INTEGER.fullmatch(cell) for cell in sample_cells if cell not in MISSING_MARKERS]
    if not all(matches):
        return False
    magnitudes = np.abs(column.dropna().to_numpy())
    is_integer = magnitudes == magnitudes.round()
    if (magnitudes >= 1000).any() or (is_integer.all() and not any(match and match["group"] for match in matches)):
        return False
    # With three decimals, 1 value in 1,000 is an integer by chance.
    is_large = magnitudes >= 100
    return (
        not (number_format.is_confirmed or number_format.is_implied)
        or (is_integer & is_large).sum() > 0.005 * is_large.sum()
    )


def _is_mostly_text(cells: list[str]) -> bool:
    filled_cells = [cell for cell in cells if cell not in MISSING_MARKERS][:20]
    return sum(not _PLAIN_NUMBER.fullmatch(cell) for cell in filled_cells) > len(filled_cells) / 2


def read_delimited(path: Path, expected_columns: Sequence[str], text_columns: Sequence[str]) -> Table:
    """Read a UTF-8 file, detecting its separator, header row and number format. See `read_table` for the parameters."""
    with translate_read_errors(path, _HINT, (OSError, pd.errors.ParserError, pd.errors.EmptyDataError)):
        try:
            return _parse_file(path, expected_columns, text_columns)
        except UnicodeDecodeError:
            raise InvalidDataError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None


def _parse_file(path: Path, expected_columns: Sequence[str], text_columns: Sequence[str]) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        separator = _detect_separator(file, expected_columns)
        sample = _read_sample(file, separator)
        match_count, header_index = find_header(sample, expected_columns)
        if match_count < 0:
            _scan_rows(path, file, separator, header_row=1, column_count=1)  # A stray quote empties the sample.
            raise build_empty_table_error(path)
        header, first_rows, header_row = sample[header_index], sample[header_index + 1 :], header_index + 1
        width = max(map(len, sample[header_index:]))
        line_count = sum(block.count("\n") for block in iter(lambda: file.read(1 << 20), ""))
        check_table_size(len(first_rows) + line_count, width, path)
        column_count = max(index for index, cell in enumerate(header) if cell.strip()) + 1
        empty_rows, short_rows = _scan_rows(path, file, separator, header_row, column_count)
        number_format = detect_number_format(
            (cell for row in first_rows for cell in row[:200]), _IMPLIED_DECIMAL_MARKS.get(separator)
        )

        def parse_body(text_indices: set[int]) -> pd.DataFrame:
            """Parse plain numbers quickly, and leave the cells of the columns at `text_indices` as written."""
            file.seek(0)
            chunks = pd.read_csv(
                file,
                sep=separator,
                skiprows=header_row,
                names=range(width + 1),  # The spare column catches rows with one extra cell.
                dtype=dict.fromkeys(text_indices, object),
                decimal=number_format.decimal_mark,
                keep_default_na=False,
                na_values={index: [""] if index in text_indices else MISSING_MARKERS for index in range(width + 1)},
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(1000, 2_000_000 // width),
            )
            return pd.concat(chunks)

        sample_columns = [[row[index].strip() for row in first_rows if index < len(row)] for index in range(width)]
        text_indices = {index for index in match_names(text_columns, map(format_cell, header)) if index is not None}
        text_indices |= {index for index, cells in enumerate(sample_columns) if _is_mostly_text(cells)}
        body = parse_body(text_indices)
        if not isinstance(body.index, pd.RangeIndex):  # The parser makes an index of any cells past the names.
            raise build_read_error(path, "a row has more cells than the header", _HINT)
        parsed_indices = set(range(width)) - text_indices
        if misparsed_indices := {
            index for index in parsed_indices if _needs_text(body[index], sample_columns[index], number_format)
        }:
            body = parse_body(text_indices | misparsed_indices)
    body.index = pd.RangeIndex(header_row + 1, header_row + 1 + len(body))
    body = body.drop(empty_rows, errors="ignore") if empty_rows else body
    table = clean_table(path, header, header_row, body, number_format)
    if short_rows and len(padded_rows := table.cells.index.intersection(short_rows)):
        note = (
            f"{len(padded_rows):,} row(s), first row {padded_rows[0]}, have fewer cells than the header has names. "
            "Their last columns count as empty."
        )
        return replace(table, notes=(*table.notes, note))
    return table
