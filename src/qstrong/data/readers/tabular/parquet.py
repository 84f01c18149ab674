"""The reader for Parquet files and directories of them."""

import re
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
lazy from pyarrow import ArrowException
lazy from pyarrow.parquet import ParquetFile, read_metadata

from qstrong.data.limits import check_limit, check_table_size
from qstrong.data.parsing.numeric import NumberFormat
from qstrong.data.readers.errors import DECODER_ERRORS, translate_read_errors
from qstrong.data.readers.tabular.table import Table, build_empty_table_error, parse_column_names
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

PARQUET_SUFFIXES = (".parquet", ".pq")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val)(ing|id|idation)?(?![a-z])")


def _iter_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory`, except hidden ones and metadata such as _SUCCESS."""

    def is_data_name(name: str) -> bool:
        return not name.startswith(".") and (not name.startswith("_") or "=" in name)

    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = filter(is_data_name, subdirectories)
        yield from (parent / name for name in names if is_data_name(name))


def is_parquet_directory(directory: Path, image_suffixes: Container[str]) -> bool:
    """Return whether `directory` holds Parquet files and no images."""
    has_parquet_file = False
    for file in _iter_data_files(directory):
        if file.suffix.lower() in image_suffixes or file.is_dir():  # `walk` lists a linked directory as a file.
            return False
        has_parquet_file |= file.suffix.lower() in PARQUET_SUFFIXES
    return has_parquet_file


def _parse_partition(directory: Path, file: Path) -> dict[str, str | None]:
    """Return the column values that the Hive-style subdirectories (name=value) above `file` stand for."""
    partition = {}
    for part in file.relative_to(directory).parent.parts:
        name, separator, value = part.partition("=")
        if not separator:
            raise InvalidDataError(
                f"{directory} has the subdirectory {part!r}, which is not a partition (name=value). "
                "Pass one Parquet file, or the directory of one table."
            )
        partition[unquote(name)] = None if value == _NULL_PARTITION else unquote(value)
    return partition


def _list_parts(directory: Path) -> tuple[dict[Path, dict[str, str | None]], list[str]]:
    """Return the Parquet files of the table in `directory` with their partitions, and notes for the user."""
    if (directory / "_delta_log").exists():
        raise InvalidDataError(f"{directory} is a Delta table, whose files include deleted rows. Export it as Parquet.")
    files = sorted(_iter_data_files(directory), key=Path.as_posix)
    parts = {file: _parse_partition(directory, file) for file in files if file.suffix.lower() in PARQUET_SUFFIXES}
    splits = {match[1]: file.name for file in parts if (match := _SPLIT_NAME.search(file.stem.lower()))}
    if len(splits) > 1:
        raise InvalidDataError(
            f"{directory} holds several splits: {format_items(splits.values())}. Pass one split's file or directory."
        )
    notes = [f"Read {len(parts):,} Parquet file(s) as one table, in the order of their paths."]
    if ignored := [file.relative_to(directory) for file in files if file not in parts]:
        notes.append(f"Ignored files that are not Parquet: {format_items(ignored, 5)}.")
    return parts, notes


def _translate_arrow_errors(file: Path) -> AbstractContextManager[None]:
    return translate_read_errors(file, "Save or copy it again.", (*DECODER_ERRORS, ArrowException))


def _read_part(file: Path, partition: dict[str, str | None]) -> pd.DataFrame:
    with _translate_arrow_errors(file), ParquetFile(file) as parquet_file:
        frame = parquet_file.read().to_pandas()
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    frame.columns, frame.attrs = parse_column_names(file, frame.columns), {}
    for name in partition:
        if name not in frame:
            frame[name] = partition[name]
    return frame


def read_parquet(path: Path) -> Table:
    """Read a Parquet file, or a directory of files that have the same columns."""
    parts, notes = _list_parts(path) if path.is_dir() else ({path: {}}, [])
    check_limit("bytes", sum(file.stat().st_size for file in parts), path)
    row_count = 0
    for file in parts:
        with _translate_arrow_errors(file):
            metadata = read_metadata(file)
        row_count += metadata.num_rows
        check_table_size(row_count, metadata.num_columns, path)
    frames = {file: frame for file, partition in parts.items() if not (frame := _read_part(file, partition)).empty}
    if not frames:
        raise build_empty_table_error(path)
    first_file, first_frame = next(iter(frames.items()))
    for file, frame in frames.items():
        if differing := first_frame.columns.symmetric_difference(frame.columns).tolist():
            raise InvalidDataError(
                f"{first_file} and {file} differ in the columns {format_items(differing)}. "
                "Pass one Parquet file, or the directory of one table."
            )
    cells = first_frame
    if len(frames) > 1:  # `concat` drops the categorical type of a column whose categories differ between files.
        cells = pd.concat(frames.values()).astype(dict.fromkeys(first_frame.select_dtypes("category"), "category"))
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    return Table(cells, NumberFormat(), tuple(notes))
