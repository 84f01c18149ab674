"""The hidden file beside a job's output, which holds what resuming needs and Cohen et al.'s columns cannot.

It is in JSON Lines format: a `Manifest`, then one `CertificateRecord` per finished row. Their field names are the keys
of the file format. This module does not import PyTorch.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

lazy from qstrong.smoothing.jobs.certificate_file import split_truncated_line

JOURNAL_FORMAT = "qstrong-journal-1"

type RowId = int | str
type Label = int | float | str


class Manifest(NamedTuple):
    """The identity of a job.

    Attributes:
        settings: JSON values by name, which must be equal in every process that contributes a row.
        probe_scores: The model's outputs on fixed noise samples, which must agree up to `tolerance`.
    """

    settings: dict[str, Any]
    probe_scores: list[Any]
    tolerance: float
    format: str = JOURNAL_FORMAT


class CertificateRecord(NamedTuple):
    """A finished row. `label` is the ground truth or None, and `class_index` is the prediction or −1."""

    row_id: RowId
    label: Label | None
    input_hash: str
    class_index: int
    radius: float
    sigma: float
    sample_count: int
    seconds: float


class Journal(NamedTuple):
    manifest: Manifest
    records: list[CertificateRecord]


def get_journal_path(output_path: Path) -> Path:
    output_path = output_path.resolve()
    return output_path.with_name(f".{output_path.name}.journal")


def read_journal(output_path: Path) -> Journal | None:
    """Return the journal of `output_path` without any truncated last record, or None if it is missing or invalid."""
    try:
        complete_lines, _ = split_truncated_line(get_journal_path(output_path).read_bytes())
        header, *entries = map(json.loads, complete_lines.splitlines())
        journal = Journal(Manifest(**header), [CertificateRecord(**entry) for entry in entries])
    except FileNotFoundError, TypeError, ValueError:
        return None
    return journal if journal.manifest.format == JOURNAL_FORMAT else None


def format_journal_lines(entries: Iterable[Manifest | CertificateRecord]) -> str:
    return "".join(json.dumps(entry._asdict()) + "\n" for entry in entries)
