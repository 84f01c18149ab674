"""The work queue of a distributed certification job. No rank blocks on another to reserve rows or to put a result."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qstrong.utils.distributed import DistributedContext

# TCPStore rejects a value above 8 MiB, and a character takes at most 4 bytes in UTF-8.
_MAX_PART_LENGTH = 2**20
# Bounds the memory of one result (about 8 MB for 100 numeric columns) and the rows that a killed rank loses.
_MAX_CHUNK_SIZE = 4_096
_WRITE_INTERVAL_SECONDS = 10


class WorkQueue:
    """Guided self-scheduling: ranks reserve consecutive chunks of one list of rows, so a faster rank reserves more."""

    def __init__(self, context: DistributedContext) -> None:
        self._context, self._store, self._world_size = context, context.store, context.world_size
        self._reserved_count = self._drained_count = 0

    def iter_chunks(
        self, row_count: int | None, fixed_size: int | None = None, max_size: int = _MAX_CHUNK_SIZE
    ) -> Iterator[range]:
        """Reserve and yield chunks of `range(row_count)`, without end if `row_count` is None.

        Unless `fixed_size` is set, the size doubles while the caller finishes chunks quickly, up to `max_size`, and
        decreases as the queue empties.
        """
        row_limit, chunk_size = sys.maxsize if row_count is None else row_count, fixed_size or 1
        while (start := self.reserve_chunk(chunk_size)) < row_limit:
            start_time = time.monotonic()
            yield range(start, min(start + chunk_size, row_limit))
            if fixed_size is None:
                if time.monotonic() - start_time < _WRITE_INTERVAL_SECONDS / 2:
                    chunk_size *= 2
                chunk_size = min(chunk_size, max_size, self.compute_max_chunk_size(row_limit))

    def gather_results(self, results: Iterable[Any], write_result: Callable[[Any], None]) -> None:
        """Call `write_result` on rank 0 for the `results` of every rank, which travel as JSON. Blocks until all end."""
        if self._context.rank:
            for result in results:
                self.put_result(json.dumps(result, ensure_ascii=False))
            self._context.barrier()
            return

        def write_queued_results() -> None:
            for text in self.drain_results():
                write_result(json.loads(text))

        for result in results:
            write_result(result)
            write_queued_results()
        try:
            self._context.barrier()
        finally:
            write_queued_results()

    def reserve_chunk(self, chunk_size: int) -> int:
        """Atomically reserve the next `chunk_size` indices, and return the first. It may exceed the list's length."""
        if self._store is None:
            self._reserved_count += chunk_size
        else:
            self._reserved_count = self._store.add("reserved-count", chunk_size)
        return self._reserved_count - chunk_size

    def compute_max_chunk_size(self, row_count: int) -> int:
        """Return about half of the unreserved rows per rank, clipped to the range from 1 to `_MAX_CHUNK_SIZE`."""
        unreserved_count = row_count - self.reserve_chunk(0)
        return max(1, min(unreserved_count // (2 * self._world_size - 1), _MAX_CHUNK_SIZE))

    def put_result(self, text: str) -> None:
        """Store `text`, of any length. Its parts are written first, so `drain_results` sees only complete results."""
        assert self._store is not None
        offsets = range(0, len(text), _MAX_PART_LENGTH)
        first_index = self._store.add("part-count", len(offsets)) - len(offsets)
        for index, offset in enumerate(offsets, first_index):
            self._store.set(f"part-{index}", text[offset : offset + _MAX_PART_LENGTH])
        self._store.set(f"result-{self._store.add('result-count', 1)}", f"{first_index} {first_index + len(offsets)}")

    def drain_results(self) -> Iterator[str]:
        """Yield and delete the stored results, with one in memory at a time. Only one process may call this."""
        while self._store is not None and self._store.check([key := f"result-{self._drained_count + 1}"]):
            self._drained_count += 1
            start, stop = map(int, self._pop_value(key).split())
            yield "".join(self._pop_value(f"part-{index}") for index in range(start, stop))

    def _pop_value(self, key: str) -> str:
        assert self._store is not None
        value = self._store.get(key).decode()
        self._store.delete_key(key)
        return value
