"""The resumable output file of a certification job. Records arrive in any order, and start with their row's ID."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pandas as pd
from filelock import Timeout

from qstrong.exceptions import InvalidDataError, InvalidParameterError, OutputConflictError
from qstrong.utils.csv_export import format_csv
from qstrong.utils.io import append_durably, check_parent_directories, hold_lock, write_atomically
from qstrong.utils.messages import format_option

_INVALID_INDEX = -1


class Record(NamedTuple):
    """A CSV record: its parsed fields, and its source text, which may span lines."""

    fields: list[str]
    text: str


class RecordMatcher(Protocol):
    """Recognizes the content that one job writes."""

    def is_job_header(self, fields: list[str]) -> bool: ...

    def is_job_record(self, fields: list[str]) -> bool: ...


@dataclass(frozen=True)
class OutputFile:
    """Where a job writes, and what it may replace.

    Attributes:
        force: Whether to replace content of another job. None if the caller has no such option.
        check_path: Raises OutputConflictError if the caller's overwrite policy protects the path.
    """

    path: Path
    force: bool | None = None
    check_path: Callable[[Path], None] = check_parent_directories

    def create_conflict_error(self, cause: str) -> OutputConflictError:
        remedy = "delete the file" if self.force is None else f"replace it with {format_option('force', True)}"
        return OutputConflictError(f"{self.path} {cause}. Choose another {format_option('output_path')}, or {remedy}.")

    def has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0


@contextmanager
def lock_output_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, without blocking. Two jobs on one file would each write every row."""
    if path.exists() and not path.is_file():
        raise InvalidParameterError(
            f"{format_option('output_path', str(path))} must be a regular file, from which the job can resume."
        )
    check_parent_directories(path)
    path = path.resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(path.with_name(f".{path.name}.lock"), blocking=False))
        except Timeout:
            raise OutputConflictError(
                f"Another job is writing {path}. To distribute one job over several processes, use torchrun."
            ) from None
        yield


class CertificateFile:
    """Tracks which of `row_ids` have a record in `output`, and appends the others.

    Construction deletes a truncated last record. If the file holds any content that `matcher` rejects, it raises
    OutputConflictError or, with `output.force`, the first write replaces the file.
    """

    def __init__(
        self, output: OutputFile, row_ids: Sequence[Any], matcher: RecordMatcher, delimiter: str = ","
    ) -> None:
        id_text = format_csv(pd.DataFrame({"row": row_ids}), header=False, delimiter=delimiter)
        id_records = parse_records(id_text, delimiter)
        self._index_by_row_id = {record.fields[0]: index for index, record in enumerate(id_records)}
        if len(self._index_by_row_id) < len(id_records):
            raise InvalidDataError("Two rows have the same ID after escaping for a CSV file. Rename one of them.")
        self._output, self._delimiter, self._header = output, delimiter, ""
        self._written_indices: list[int] = []
        output.check_path(output.path)
        is_resumable = not output.has_content() or self._resume_from_content(matcher, id_records)
        if not (is_resumable or output.force):
            raise output.create_conflict_error("has content other than certificates of this model, data and settings")

    def get_missing_indices(self) -> list[int]:
        return sorted(set(self._index_by_row_id.values()).difference(self._written_indices))

    def append_records(self, indices: Sequence[int], csv_text: str) -> None:
        """Write `csv_text`: a header, then one record for each of `indices`, by which `sort_records` orders them."""
        header, path = parse_records(csv_text, self._delimiter)[0].text, self._output.path
        if not self._written_indices:
            self._output.check_path(path)
            if not self._output.force and self._output.has_content():
                raise self._output.create_conflict_error("was written after this job started")
            write_atomically(path, csv_text)
            self._header = header
        elif header.rstrip() == self._header.rstrip():
            append_durably(path, csv_text.removeprefix(header))
        else:
            raise OutputConflictError(
                f"Cannot resume {path}: its columns differ from those that this release writes for this job. "
                f"Choose another {format_option('output_path')}, or delete the file."
            )
        self._written_indices += indices

    def sort_records(self) -> None:
        """Rewrite the file in the order of the records' indices, unless it is in that order."""
        if self._written_indices != sorted(self._written_indices):
            path = self._output.path
            header, *texts = (record.text for record in parse_records(path.read_bytes().decode(), self._delimiter))
            sorted_texts = (text for _, text in sorted(zip(self._written_indices, texts, strict=True)))
            write_atomically(path, header + "".join(sorted_texts))

    def _resume_from_content(self, matcher: RecordMatcher, id_records: list[Record]) -> bool:
        """Return whether the file holds only records of the job. If so, register them and delete a truncated one."""
        complete_lines, tail = split_truncated_line(self._output.path.read_bytes())
        try:
            records = parse_records(complete_lines.decode(errors="replace"), self._delimiter)
        except csv.Error:
            return False
        if not (records and matcher.is_job_header(records[0].fields)):
            return False
        indices = [
            self._index_by_row_id.get(fields[0], _INVALID_INDEX) if matcher.is_job_record(fields) else _INVALID_INDEX
            for fields, _ in records[1:]
        ]
        index_set = set(indices)
        # A truncated record starts like the record of a missing row. Any other trailing text was added by the user.
        missing_ids = (text[:-1] for index, (_, text) in enumerate(id_records) if index not in index_set)
        prefixes = ((row_id + self._delimiter).encode() for row_id in missing_ids)
        can_delete_tail = not tail or any(prefix[: len(tail)] == tail[: len(prefix)] for prefix in prefixes)
        if _INVALID_INDEX in index_set or len(index_set) < len(indices) or not can_delete_tail:
            return False
        self._written_indices, self._header = indices, records[0].text
        os.truncate(self._output.path, len(complete_lines) if indices else 0)
        return True


def split_truncated_line(content: bytes) -> tuple[bytes, bytes]:
    """Return the complete lines of `content`, and the text after the last line feed."""
    complete_length = content.rfind(b"\n") + 1
    return content[:complete_length], content[complete_length:]


def parse_records(csv_text: str, delimiter: str) -> list[Record]:
    lines = io.StringIO(csv_text, newline="").readlines()
    reader, records, start = csv.reader(lines, delimiter=delimiter), [], 0
    for fields in reader:
        if fields:
            records.append(Record(fields, "".join(lines[start : reader.line_num])))
        start = reader.line_num
    return records
