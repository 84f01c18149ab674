"""Certifying the rows of a source in chunks, in one process or under `torchrun`."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from qstrong.exceptions import InvalidDataError, InvalidParameterError, OutputConflictError
from qstrong.smoothing.certificates import Certificates, check_label_type
from qstrong.smoothing.jobs.certificate_file import OutputFile, lock_output_file
from qstrong.smoothing.jobs.certificate_log import (
    CertificateLog,
    build_certificates,
    build_csv_table,
    check_output_format,
)
from qstrong.smoothing.jobs.certifier import Certifier, ProgressCallback
from qstrong.smoothing.jobs.journal import CertificateRecord, RowId
from qstrong.smoothing.jobs.manifest import build_manifest, describe_difference, hash_json
from qstrong.smoothing.jobs.sources import LazyRow, Row, RowSource
from qstrong.smoothing.jobs.work_queue import WorkQueue
from qstrong.utils.distributed import DistributedContext
from qstrong.utils.progress import track_progress

_MAX_CHUNK_BYTES = 2**26


class JobResult(NamedTuple):
    """The certificates of all rows, of which the output already held `resumed_count`."""

    certificates: Certificates
    resumed_count: int


def run_job(
    use_certifier: Callable[[Tensor], AbstractContextManager[Certifier]],
    source: RowSource,
    seed: int | None,
    context: DistributedContext,
    output: OutputFile | None = None,
    on_table: Callable[[pd.DataFrame], None] | None = None,
    progress: bool | None = None,
) -> JobResult:
    """Certify the rows of `source` that `output` lacks. Every rank of `context` must call this, and gets the result.

    Args:
        use_certifier: Prepares the classifier for inputs like its argument.
        output: Required if `context` has several ranks.
        on_table: Receives the CSV table of each finished chunk, on rank 0.
    """
    rows = iter(source.rows)
    if (first_lazy_row := next(rows, None)) is None:
        raise InvalidDataError("The data has no rows to certify.")
    first_row = first_lazy_row.load_row()
    rows = itertools.chain([LazyRow(first_row.row_id, lambda: (first_row.inputs[0], first_row.label))], rows)
    with ExitStack() as stack:
        certifier = stack.enter_context(use_certifier(first_row.inputs))
        certifier = certifier._replace(template=replace(certifier.template, units=source.units))
        if first_row.label is not None:
            check_label_type([first_row.label], certifier.template.classes)
        job = _Job(certifier, source, first_row, seed, context, output)
        job.open_output(stack)
        resumed_count = len(job.records)
        pending_count = None if source.row_ids is None else len(source.row_ids) - resumed_count
        bar = track_progress("Certifying", pending_count, False if context.rank else progress)
        job.certify_pending_rows(rows, pending_count, stack.enter_context(bar), on_table)
        records = context.run_on_rank_zero(job.finish_output)
    certificates = build_certificates(records, certifier.template)
    labels = None if certificates.y is None else pd.Series(certificates.y).infer_objects().to_numpy(copy=True)
    return JobResult(replace(certificates, y=labels), resumed_count)


class _Job:
    """One rank's state. `records` holds the resumed rows and, on rank 0, every row that has finished since."""

    def __init__(
        self,
        certifier: Certifier,
        source: RowSource,
        first_row: Row,
        seed: int | None,
        context: DistributedContext,
        output: OutputFile | None,
    ) -> None:
        self._certifier, self._source, self._first_row = certifier, source, first_row
        self._seed, self._context, self._output = seed, context, output
        self._positions = {row_id: position for position, row_id in enumerate(source.row_ids or ())}
        self._log: CertificateLog | None = None
        self._visited_ids: set[RowId] = set()
        self.records: dict[RowId, CertificateRecord] = {}

    def open_output(self, stack: ExitStack) -> None:
        """Check that all ranks have the same job, then lock the output on `stack` and read its finished rows."""
        output, context, template = self._output, self._context, self._certifier.template
        if output is None:
            return
        check_output_format(output.path, template, has_labels=self._first_row.label is not None)
        manifest = build_manifest(self._certifier.model, self._first_row, template, self._seed)
        job_keys = context.all_gather_object((manifest, hash_json(list(self._positions))))
        for rank, (rank_manifest, row_ids_hash) in enumerate(job_keys):
            difference = describe_difference(rank_manifest, job_keys[0][0])
            if difference or row_ids_hash != job_keys[0][1]:
                raise InvalidParameterError(
                    f"Rank {rank} has {difference or 'other rows'}, compared with rank 0. Give every rank the same "
                    "model and settings, and all of the data: the job divides the rows itself."
                )

        def open_log() -> list[CertificateRecord]:
            stack.enter_context(lock_output_file(output.path))
            self._log = CertificateLog(
                output, manifest, template, self._source.row_ids, self._get_position, self._find_data_conflict
            )
            return self._log.records

        self.records = {record.row_id: record for record in context.run_on_rank_zero(open_log)}

    def certify_pending_rows(
        self,
        rows: Iterator[LazyRow],
        pending_count: int | None,
        on_progress: ProgressCallback,
        on_table: Callable[[pd.DataFrame], None] | None,
    ) -> None:
        queue = WorkQueue(self._context)

        def write_chunk(chunk: tuple[int, list[Any]]) -> None:
            rank, records = chunk[0], list(map(CertificateRecord._make, chunk[1]))
            if self._log is not None:
                self._log.append_records(records)
            if on_table is not None:
                on_table(build_csv_table(records, self._certifier.template))
            self.records |= {record.row_id: record for record in records}
            on_progress(len(records) if rank else 0)  # Rank 0 reports its own rows while it samples them.

        chunks = self._iter_reserved_chunks(self._iter_pending_rows(rows, dict(self.records)), pending_count, queue)
        results = ((self._context.rank, self._certify_chunk(chunk, on_progress)) for chunk in chunks)
        queue.gather_results(results, write_chunk)

    def finish_output(self) -> list[CertificateRecord]:
        """Sort the output, and return all records in its order."""
        if self._source.row_ids is None and (unmatched_ids := self.records.keys() ^ self._visited_ids):
            raise self._create_stream_error(f"data that differs in whether it has row {min(unmatched_ids)}")
        if self._log is not None:
            self._log.sort_records()
        return sorted(self.records.values(), key=lambda record: self._get_position(record.row_id))

    def _get_position(self, row_id: RowId) -> int:
        return int(row_id) if self._source.row_ids is None else self._positions[row_id]

    def _find_data_conflict(self, records: list[CertificateRecord]) -> str | None:
        """Read the rows of `records` again, and describe the first that differs. A stream is checked as it is read."""
        if self._source.row_ids is None:
            return next((f"the row {record.row_id}" for record in records if isinstance(record.row_id, str)), None)
        rows = {row.row_id: row for row in self._source.rows}
        differences = (_describe_row_difference(record, rows.get(record.row_id)) for record in records)
        return next(filter(None, differences), None)

    def _iter_pending_rows(
        self, rows: Iterator[LazyRow], resumed_records: Mapping[RowId, CertificateRecord]
    ) -> Iterator[LazyRow]:
        for row in rows:
            self._visited_ids.add(row.row_id)
            if (record := resumed_records.get(row.row_id)) is None:
                yield row
            elif self._source.row_ids is None and (difference := _describe_row_difference(record, row)):
                raise self._create_stream_error(difference)

    def _create_stream_error(self, difference: str) -> OutputConflictError:
        assert self._output is not None
        # The rows before the difference are consumed, so `force` cannot restart the job.
        return replace(self._output, force=None).create_conflict_error(f"was written with {difference}")

    def _iter_reserved_chunks(
        self, pending_rows: Iterator[LazyRow], pending_count: int | None, queue: WorkQueue
    ) -> Iterator[list[Row]]:
        """Load and yield the chunks of `pending_rows` that this rank reserves."""
        max_size, consumed_count = max(1, _MAX_CHUNK_BYTES // self._first_row.inputs.nbytes), 0
        for chunk_range in queue.iter_chunks(pending_count, max_size=max_size):
            lazy_rows = itertools.islice(
                pending_rows, chunk_range.start - consumed_count, chunk_range.stop - consumed_count
            )
            if not (chunk := list(map(self._load_row, lazy_rows))):
                return
            consumed_count = chunk_range.stop
            yield chunk

    def _load_row(self, lazy_row: LazyRow) -> Row:
        row, first_row = lazy_row.load_row(), self._first_row
        if (row.inputs.shape, row.inputs.dtype) != (first_row.inputs.shape, first_row.inputs.dtype):
            raise InvalidDataError(
                f"Row {row.row_id} is {row.inputs.dtype} of shape {tuple(row.inputs.shape[1:])}, but row "
                f"{first_row.row_id} is {first_row.inputs.dtype} of shape {tuple(first_row.inputs.shape[1:])}. "
                "Give all inputs one type and shape."
            )
        if (row.label is None) != (first_row.label is None):
            raise InvalidDataError(f"Only one of the rows {first_row.row_id} and {row.row_id} has a label.")
        return row

    def _certify_chunk(self, rows: list[Row], on_progress: ProgressCallback) -> list[CertificateRecord]:
        if self._seed is None:
            return self._certify_rows(rows, None, on_progress)
        # A seed per row ID makes equal inputs independent, and a result independent of chunks, ranks and restarts.
        row_seeds = (int(hash_json([int(self._seed), row.row_id]), 16) for row in rows)
        parts = (self._certify_rows([row], seed, on_progress) for row, seed in zip(rows, row_seeds, strict=True))
        return list(itertools.chain.from_iterable(parts))

    def _certify_rows(
        self, rows: list[Row], seed: int | None, on_progress: ProgressCallback
    ) -> list[CertificateRecord]:
        start_time = time.perf_counter()
        result = self._certifier.certify_batch(torch.cat([row.inputs for row in rows]), seed, on_progress)
        # The rows share batches, so each is charged in proportion to its samples.
        seconds = (time.perf_counter() - start_time) * result.samples / result.samples.sum()
        columns = (values.tolist() for values in (result.label, result.radius, result.sigma, result.samples, seconds))
        return [
            CertificateRecord(row.row_id, row.label, row.compute_input_hash(), *values)
            for row, *values in zip(rows, *columns, strict=True)
        ]


def _describe_row_difference(record: CertificateRecord, lazy_row: LazyRow | None) -> str | None:
    if lazy_row is None:
        return f"row {record.row_id}, which this data does not include"
    row = lazy_row.load_row()
    if row.compute_input_hash() != record.input_hash:
        return f"another input in row {record.row_id}, from other data or a random transform"
    return (
        None if row.label == record.label else f"the label {record.label!r} in row {record.row_id}, not {row.label!r}"
    )
