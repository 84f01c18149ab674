"""The backend that uses `torch.compile`, with CUDA graphs on a GPU.

The sampler draws the noise outside the compiled code. A replayed graph reads it as its input, so no noise repeats.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qstrong.smoothing.backends.base import Backend
from qstrong.smoothing.backends.eager import EagerBackend
from qstrong.smoothing.batch_size import BatchSizer
from qstrong.smoothing.device_policy import choose_head_block_size, supports_cuda_graphs
from qstrong.smoothing.outputs import Gap, OutputReader, read_gap, read_logits, uses_margin

# Each batch size is compiled separately, so there are only two: the full size divided by each of these.
_BATCH_SIZE_DIVISORS = (1, 16)


class CompiledBackend(Backend):
    """Compiles `eager` with Inductor. On a GPU it also captures the head of `reader` in a CUDA graph."""

    name = "compiled"

    def __init__(self, eager: EagerBackend, reader: OutputReader, sizer: BatchSizer, device: torch.device) -> None:
        has_cuda_graphs = supports_cuda_graphs(device)

        def compile_backbone(run: Callable[[Tensor], Any]) -> _StaticFunction:
            function = run if reader.head is not None else functools.partial(_compute_scores, run, reader.gap)
            mode = "reduce-overhead" if has_cuda_graphs else "default"
            return _StaticFunction(function, lambda: sizer.batch_size, mode=mode)

        self._run_batch = self._run_full_precision = compile_backbone(eager.run_full_precision)
        if eager.autocast_dtype is not None:
            self._run_batch = compile_backbone(eager.run_batch)
        self._reader = reader
        if reader.head is None:
            self._reader = replace(reader, gap=None)
        elif has_cuda_graphs and not (callable(reader.gap) or reader.gap == "metric" or reader.readout):
            # Inductor has no complex arithmetic, so the quantum head's own kernels are captured. The metric gap and a
            # readout synchronize with the host, which a graph cannot, and a function might.
            head = _StaticFunction(
                functools.partial(_compute_scores, reader.head, reader.gap),
                lambda: choose_head_block_size(sizer.batch_size, device),
                backend="cudagraphs",
            )
            self._reader = replace(reader, head=head, gap=None)

    def run_batch(self, batch: Tensor) -> Any:
        return self._run_batch(batch)

    def run_full_precision(self, batch: Tensor) -> Any:
        return self._run_full_precision(batch)

    def list_variants(self) -> list[Backend]:
        return [self._with_divisor(divisor) for divisor in _BATCH_SIZE_DIVISORS]

    def _with_divisor(self, divisor: int) -> Backend:
        backend = copy.copy(self)
        backend._run_full_precision = self._run_full_precision.with_divisor(divisor)
        if isinstance(self._reader.head, _StaticFunction):
            backend._reader = replace(self._reader, head=self._reader.head.with_divisor(divisor))
        return backend

    def adapt_reader(self, reader: OutputReader) -> OutputReader:
        return self._reader


def _compute_scores(run: Callable[[Tensor], Any], gap: Gap, batch: Tensor) -> dict[str, Tensor]:
    """Return the logits of `run(batch)`, and its gap unless that is the margin of the logits."""
    output = run(batch)
    logits = read_logits(output, len(batch))
    return {"logits": logits} | ({} if uses_margin(output, gap) else {"gap": read_gap(output, len(batch), gap)})


class _StaticFunction:
    """`function`, compiled for two batch sizes. Other batches are divided and padded.

    If `function` returns a dict of tensors, the result has them as attributes.
    """

    def __init__(self, function: Callable[[Tensor], Any], get_batch_size: Callable[[], int], **options: Any) -> None:
        self._get_batch_size = get_batch_size
        self._divisors: tuple[int, ...] = _BATCH_SIZE_DIVISORS
        # With `fullgraph`, code that cannot be compiled raises instead of running eagerly for some batches.
        options |= {"fullgraph": True, "dynamic": False, "isolate_recompiles": True}
        self._compiled = torch.compile(function, **options)

    def with_divisor(self, divisor: int) -> _StaticFunction:
        """Return a copy that runs every batch through the graph of the full batch size divided by `divisor`."""
        function = copy.copy(self)
        function._divisors = (divisor,)
        return function

    def __call__(self, batch: Tensor) -> Any:
        full_size, outputs = max(self._get_batch_size(), 2), []
        for chunk in batch.split(full_size):
            size = max(full_size // self._divisors[0 if 2 * len(chunk) > full_size else -1], 2)
            outputs += [self._run_padded(rows, size) for rows in chunk.split(size)]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs)
        return SimpleNamespace(**{name: torch.cat([output[name] for output in outputs]) for name in outputs[0]})

    def _run_padded(self, rows: Tensor, size: int) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        output = self._compiled(torch.cat([rows, rows[-1:].expand(size - len(rows), *rows.shape[1:])]))
        # The next replay of a CUDA graph overwrites its outputs, so copy them.
        if isinstance(output, Tensor):
            return output[: len(rows)].clone()
        return {name: values[: len(rows)].clone() for name, values in output.items()}
