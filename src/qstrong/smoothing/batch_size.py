"""The number of noise samples per forward pass, and its reduction after an out-of-memory error."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qstrong.smoothing.model_state import Model
from qstrong.utils.devices import translate_allocation_errors

logger = logging.getLogger(__name__)


class BatchSizer:
    """Holds the current `batch_size`, which starts at `requested_size`, or at `default_size` if that is None."""

    def __init__(self, default_size: int, requested_size: int | None) -> None:
        self._default_size = default_size
        self.batch_size = requested_size or default_size

    def split_samples(self, samples: Tensor, min_batch_count: int = 1) -> tuple[Tensor, ...]:
        """Split `samples` into at least `min_batch_count` batches of nearly equal size.

        The size limit is at least 4, so that it leaves no batch of one row, whose batch axis `squeeze()` would drop.
        """
        return samples.tensor_split(max(math.ceil(len(samples) / max(self.batch_size, 4)), min_batch_count))

    def retry_on_oom[T](self, operation: Callable[[], T]) -> T:
        """Return `operation()`, retrying with at most half of `batch_size` after each out-of-memory error.

        The partial results of a failed attempt are discarded unread, so a retry spends no α.
        """
        initial_size = self.batch_size
        while True:
            try:
                with translate_allocation_errors():
                    return operation()
            except (MemoryError, torch.OutOfMemoryError) as error:
                if self.batch_size == 1:
                    self.batch_size = initial_size  # The batch size was not the cause, so later calls keep theirs.
                    raise
                # An operating system that overcommits may grant half of an excessive batch, then kill the process.
                reduced_size = min(self.batch_size // 2, self._default_size)
                # A log record that held `error` would keep the failed batch alive through its traceback.
                logger.info(
                    "Batch size %d ran out of memory; retrying with %d: %s", self.batch_size, reduced_size, repr(error)
                )
                self.batch_size = reduced_size


def measure_activation_bytes(model: Model, batch: Tensor) -> int:
    """Return the float32 size of one row of the largest tensor whose size depends on the batch size."""
    with _TensorSizeRecorder() as full_batch:
        model(batch)
    with _TensorSizeRecorder() as small_batch:
        model(batch[:2])
    return 4 * max([batch.numel(), *(full_batch.element_counts - small_batch.element_counts)]) // len(batch)


class _TensorSizeRecorder(TorchFunctionMode):
    """Records the number of elements of every tensor that a PyTorch function returns."""

    def __init__(self) -> None:
        self.element_counts: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.element_counts.add(result.numel())
        return result
