"""Choosing the reader for a CSV, TSV, Excel or Parquet table."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from qstrong.data.limits import check_limit
from qstrong.data.readers.tabular.delimited import read_delimited
from qstrong.data.readers.tabular.parquet import PARQUET_SUFFIXES, read_parquet
from qstrong.data.readers.tabular.table import Table
from qstrong.exceptions import MissingDependencyError
lazy from qstrong.data.readers.tabular.excel import read_workbook

_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_EXCEL_SUFFIXES, *PARQUET_SUFFIXES)


def _check_installed(module: str, extra: str, path: Path) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingDependencyError(
            f'Reading {path} needs the {extra} extra. Install it with: pip install ".[{extra}]"'
        )


def read_table(path: Path, expected_columns: Sequence[str], text_columns: Sequence[str]) -> Table:
    """Read the table whose header has `expected_columns`. The cells of `text_columns` stay as written."""
    check_limit("bytes", path.stat().st_size, path)
    if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        _check_installed("pyarrow", "parquet", path)
        return read_parquet(path)
    if path.suffix.lower() in _EXCEL_SUFFIXES:
        _check_installed("openpyxl", "excel", path)
        return read_workbook(path, expected_columns)
    return read_delimited(path, expected_columns, text_columns)
