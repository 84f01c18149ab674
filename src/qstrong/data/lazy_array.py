"""Arrays that are too large for memory, and whose rows are computed on demand."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

MAX_IN_MEMORY_BYTES = 500_000_000
_BLOCK_VALUE_COUNT = 1 << 18


def fits_in_memory(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize <= MAX_IN_MEMORY_BYTES


def iter_row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Partition the rows of an array into blocks that fit the CPU cache.

    Args:
        shape: The array's shape. The first axis indexes the rows.

    Returns:
        Consecutive slices of at least 64 rows each. The last slice may extend past the last row.

    Examples:
        >>> list(iter_row_slices((500, 1024)))
        [slice(0, 256, None), slice(256, 512, None)]
    """
    block_size = max(64, _BLOCK_VALUE_COUNT // max(1, math.prod(shape[1:])))
    return (slice(start, start + block_size) for start in range(0, shape[0], block_size))


class LazyArray:
    """A read-only array whose row i is `read_rows(row_indices)[i]`, computed when it is indexed."""

    def __init__(self, read_rows: Callable[[np.ndarray], np.ndarray], row_indices: np.ndarray) -> None:
        self._read_rows, self._row_indices = read_rows, row_indices
        empty_batch = read_rows(row_indices[:0])
        self.shape = (len(row_indices), *empty_batch.shape[1:])
        self.dtype, self.ndim = empty_batch.dtype, empty_batch.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        row_indices = self._row_indices[index]
        return self._read_rows(row_indices[None])[0] if row_indices.ndim == 0 else self._read_rows(row_indices)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, dtype or self.dtype)
        for block in iter_row_slices(self.shape):
            array[block] = self[block]
        return array

    def materialize_if_small(self) -> np.ndarray | LazyArray:
        """Return a NumPy array if it takes at most `MAX_IN_MEMORY_BYTES`, else `self`."""
        return np.asarray(self) if fits_in_memory(self.shape, self.dtype) else self
