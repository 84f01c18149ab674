"""The output of a job of `Smoothed`: a .tsv or .csv file, and the journal from which it resumes.

A result goes to the journal first. So the journal holds every row of the file, and restores one that was cut short.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.smoothing.certificates import Certificates
from qstrong.smoothing.jobs.certificate_file import CertificateFile, OutputFile, parse_records
from qstrong.smoothing.jobs.cohen_log import ABSTAIN_LABEL, build_cohen_table
from qstrong.smoothing.jobs.journal import (
    CertificateRecord,
    Journal,
    Manifest,
    RowId,
    format_journal_lines,
    get_journal_path,
    read_journal,
)
from qstrong.smoothing.jobs.manifest import describe_difference, hash_json
from qstrong.utils.csv_export import format_csv
from qstrong.utils.io import append_durably, write_atomically
from qstrong.utils.messages import format_option

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# The leading fields of a row, which include its ID, label, prediction and radius. Later ones can vary by platform.
_COMPARED_FIELD_COUNT = 5


def get_delimiter(path: Path) -> str:
    """Return the delimiter of the format that the suffix of `path` selects."""
    if (delimiter := _DELIMITERS.get(path.suffix.lower())) is None:
        raise InvalidParameterError(
            f"{format_option('output_path', str(path))} must end in .tsv, for the columns of Cohen et al.'s logs, or "
            "in .csv, for all columns."
        )
    return delimiter


def check_output_format(path: Path, template: Certificates, has_labels: bool) -> None:
    """Raise if the format of `path` cannot represent the job's rows."""
    if get_delimiter(path) == ",":
        return
    if not has_labels:
        raise InvalidDataError(f"{path} needs the columns label and correct. Give labeled data, or a .csv file.")
    if ABSTAIN_LABEL in template.classes.tolist() or str(ABSTAIN_LABEL) in template.classes.tolist():
        raise InvalidParameterError(
            f"In {path}, a prediction of {ABSTAIN_LABEL} would mean both a class and an abstention. Give a .csv file."
        )


def build_certificates(records: Sequence[CertificateRecord], template: Certificates) -> Certificates:
    """Return `records` as certificates with the settings of `template`. Its `y` holds Python objects."""
    labels = [record.label for record in records]
    return replace(
        template,
        label=np.array([record.class_index for record in records], np.int64),
        radius=np.array([record.radius for record in records], np.float64),
        sigma=np.array([record.sigma for record in records], np.float64),
        samples=np.array([record.sample_count for record in records], np.int64),
        index=np.array([record.row_id for record in records]),
        y=None if None in labels else np.array(labels, object),
    )


def build_csv_table(records: Sequence[CertificateRecord], template: Certificates) -> pd.DataFrame:
    return build_certificates(records, template).to_frame().reset_index(names="row")


class _JournalMatcher:
    """Recognizes the header and the records of `expected_text`, which is rendered from the journal."""

    def __init__(self, expected_text: str, delimiter: str) -> None:
        self._header, *records = (record.fields for record in parse_records(expected_text, delimiter))
        self._record_keys = {tuple(fields[:_COMPARED_FIELD_COUNT]) for fields in records}

    def is_job_header(self, fields: list[str]) -> bool:
        return fields == self._header

    def is_job_record(self, fields: list[str]) -> bool:
        return len(fields) == len(self._header) and tuple(fields[:_COMPARED_FIELD_COUNT]) in self._record_keys


class CertificateLog:
    """Resumes `output`, which the caller has locked, and appends to it. `records` holds the rows of earlier runs.

    Construction raises OutputConflictError, before it changes any file, unless `output` is empty, belongs to this job
    or has `force` set.

    Args:
        get_position: Maps a row's ID to its position in the complete file.
        row_ids: As in `RowSource`.
        find_data_conflict: Returns how the data differs from that of some records, or None if it does not.
    """

    def __init__(
        self,
        output: OutputFile,
        manifest: Manifest,
        template: Certificates,
        row_ids: Sequence[RowId] | None,
        get_position: Callable[[RowId], int],
        find_data_conflict: Callable[[list[CertificateRecord]], str | None],
    ) -> None:
        self._template, self._get_position, self._delimiter = template, get_position, get_delimiter(output.path)
        output.check_path(output.path)
        journal = _read_matching_journal(output, manifest, find_data_conflict)
        self._manifest, self.records = journal or (manifest, [])
        self._job_fingerprint = "j" + hash_json(self._manifest)  # A spreadsheet does not parse this as a number.
        self._journal_path, self._is_journal_written = get_journal_path(output.path), False
        if row_ids is None:
            row_ids = range(max((get_position(record.row_id) for record in self.records), default=0) + 2)
        matcher = _JournalMatcher(self._format_records(self.records), self._delimiter)
        self._file = CertificateFile(output, row_ids, matcher, self._delimiter)
        missing_positions = set(self._file.get_missing_indices())
        if restored_records := [record for record in self.records if get_position(record.row_id) in missing_positions]:
            self._append_to_file(restored_records)

    def append_records(self, records: list[CertificateRecord]) -> None:
        if self._is_journal_written:
            append_durably(self._journal_path, format_journal_lines(records))
        else:  # This also removes a truncated record, or the journal of a replaced job.
            write_atomically(self._journal_path, format_journal_lines([self._manifest, *self.records, *records]))
            self._is_journal_written = True
        self._append_to_file(records)

    def sort_records(self) -> None:
        self._file.sort_records()

    def _append_to_file(self, records: list[CertificateRecord]) -> None:
        positions = [self._get_position(record.row_id) for record in records]
        self._file.append_records(positions, self._format_records(records))

    def _format_records(self, records: list[CertificateRecord]) -> str:
        if self._delimiter == ",":
            return format_csv(build_csv_table(records, self._template).assign(job=self._job_fingerprint))
        return format_csv(build_cohen_table(records, self._template.classes.tolist()), delimiter=self._delimiter)


def _read_matching_journal(
    output: OutputFile, manifest: Manifest, find_data_conflict: Callable[[list[CertificateRecord]], str | None]
) -> Journal | None:
    """Return the journal from which to resume, or None to start a new job, as after the user deleted the output."""
    if not output.has_content():
        return None
    journal = read_journal(output.path)
    if journal is None:
        cause = f"has no valid journal {get_journal_path(output.path).name} beside it, so its model is unknown"
    elif difference := describe_difference(journal.manifest, manifest) or find_data_conflict(journal.records):
        cause = f"was written with {difference}"
    else:
        return journal
    if not output.force:
        raise output.create_conflict_error(cause)
    return None
