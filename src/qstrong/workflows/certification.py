"""`qstrong certify` for a saved model: a job that writes certificates as they finish, and can resume."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from qstrong.data import Dataset, compute_fingerprint, format_csv
from qstrong.estimators import QStrongClassifier
from qstrong.exceptions import InvalidParameterError
from qstrong.smoothing.jobs.certificate_file import CertificateFile, OutputFile, lock_output_file
from qstrong.smoothing.jobs.options import CertificationOptions
from qstrong.smoothing.jobs.work_queue import WorkQueue
from qstrong.utils.distributed import get_distributed_context
from qstrong.utils.progress import track_progress
from qstrong.workflows.outputs.formats import is_job_certificate_header, is_job_certificate_table
from qstrong.workflows.outputs.policy import OverwritePolicy
from qstrong.workflows.result_tables import build_certificate_table

_SEEDED_CHUNK_SIZE = 32


@dataclass(frozen=True)
class RowSelection:
    """Every `skip`-th row among the first `max_position`, or among all if that is None, as in Cohen et al.'s script."""

    skip: int = 1
    max_position: int | None = None

    def to_slice(self) -> slice:
        return slice(0, self.max_position, self.skip)

    def select_rows(self, dataset: Dataset) -> Dataset:
        return dataset if self == RowSelection() else dataset.take(self.to_slice())


@dataclass(frozen=True)
class _FingerprintMatcher:
    """Recognizes the records whose last column, `job`, is `fingerprint`."""

    fingerprint: str

    def is_job_header(self, fields: list[str]) -> bool:
        return is_job_certificate_header(fields)

    def is_job_record(self, fields: list[str]) -> bool:
        return fields[-1] == self.fingerprint


class CsvPrinter:
    """Writes consecutive tables to standard output, under one header. Several processes cannot share it."""

    def __init__(self) -> None:
        if get_distributed_context().world_size > 1:
            raise InvalidParameterError("Multiple processes finish rows out of order, so they need --out FILE.")
        self._has_header = False

    def print_table(self, table: pd.DataFrame) -> None:
        sys.stdout.write(format_csv(table, header=not self._has_header))
        sys.stdout.flush()
        self._has_header = True


def write_certificates(
    classifier: QStrongClassifier,
    dataset: Dataset,
    options: CertificationOptions,
    output_path: Path | None,
    policy: OverwritePolicy,
) -> int:
    """Certify `dataset`, and write CSV to `output_path` or standard output. Every rank must call this.

    Returns:
        On rank 0, the number of rows that `output_path` already held.
    """
    context = get_distributed_context()
    queue = WorkQueue(context)
    if output_path is None:
        printer = CsvPrinter()
        with track_progress("Certifying", len(dataset)) as advance:
            for _, table in _iter_certified_chunks(classifier, dataset, options, range(len(dataset)), queue):
                printer.print_table(table)
                advance(len(table))
        return 0

    fingerprint = _compute_job_fingerprint(classifier, dataset, options)
    context.check_same_fingerprint(fingerprint)
    check_path = functools.partial(policy.check_file, is_command_output=is_job_certificate_table)
    with ExitStack() as stack:
        if context.rank == 0:
            stack.enter_context(lock_output_file(output_path))
            output = OutputFile(output_path, policy.force, check_path)
            file = CertificateFile(output, dataset.rows.tolist(), _FingerprintMatcher(fingerprint))
        missing_indices = context.broadcast_object([] if context.rank else file.get_missing_indices())
        advance = stack.enter_context(track_progress("Certifying", len(missing_indices)))

        def write_chunk(chunk: tuple[list[int], str]) -> None:
            file.append_records(*chunk)
            advance(len(chunk[0]))

        chunks = _iter_certified_chunks(classifier, dataset, options, missing_indices, queue)
        csv_chunks = ((indices, format_csv(table.assign(job=fingerprint))) for indices, table in chunks)
        queue.gather_results(csv_chunks, write_chunk)
        if context.rank == 0:
            file.sort_records()
    return len(dataset) - len(missing_indices)


def _compute_job_fingerprint(classifier: QStrongClassifier, dataset: Dataset, options: CertificationOptions) -> str:
    """Return the value of the `job` column: a hash of the model, the data and `options`."""
    # These keys and their order are part of the file format: a change prevents resuming existing files.
    option_items = [
        ("alpha", options.sampling.alpha),
        ("n", options.sampling.n),
        ("radii", options.target_radii),
        ("seed", options.seed),
    ]
    row_ids, labels = (np.asarray(values).tolist() for values in (dataset.rows, dataset.y))
    encoded_inputs = classifier.preprocessor_.transform_lazily(dataset.x)
    # The prefix prevents a spreadsheet from parsing the hash as a number.
    return "j" + compute_fingerprint(encoded_inputs, classifier.checksum_, option_items, row_ids, labels)


def _iter_certified_chunks(
    classifier: QStrongClassifier,
    dataset: Dataset,
    options: CertificationOptions,
    row_indices: Sequence[int],
    queue: WorkQueue,
) -> Iterator[tuple[list[int], pd.DataFrame]]:
    """Yield the indices and the certificate table of each chunk of `row_indices` that this process reserves.

    With `options.seed` the chunk size is constant, so that the result does not depend on the number of processes.
    """
    seed, sampling = options.seed, options.sampling
    for chunk_range in queue.iter_chunks(len(row_indices), None if seed is None else _SEEDED_CHUNK_SIZE):
        indices = list(row_indices[chunk_range.start : chunk_range.stop])
        chunk = dataset.take(np.asarray(indices))
        chunk_seed = None if seed is None else seed * len(dataset) + indices[0]
        certificates = classifier.certify(
            chunk.x, n=sampling.n, alpha=sampling.alpha, radii=options.target_radii, seed=chunk_seed, progress=False
        )
        yield indices, build_certificate_table(certificates, chunk)
