"""The mapping from the elements of a tensor to the samples of a batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qstrong.clipping.tensor_ops import is_on_host, upcast_to_float32


class BatchLayout(NamedTuple):
    """In row-major order, consecutive blocks of `block_size` elements belong to the samples in cyclic order.

    For B samples with D features, `block_size` is D for the shapes (B, D) and (T, B, D), and for T noise samples
    stacked by `cat`. It is T·D for (B, T, D), for (B·T, D), and for T noise samples stacked by `repeat_interleave`.
    A reshape does not change it.

    If rows are shuffled or filtered, or their number differs between samples, `sample_indices` holds the sample index
    of each block in one period. In a *row layout*, `block_size` counts rows instead of elements.
    """

    batch_size: int
    block_size: int
    sample_indices: tuple[int, ...] = ()

    @property
    def period(self) -> int:
        """The number of elements after which the mapping repeats."""
        return self.block_size * (len(self.sample_indices) or self.batch_size)

    def find_batch_axis(self, shape: Sequence[int]) -> int | None:
        """Return the axis of `shape` whose index alone determines the sample, or None if there is no such axis."""
        if 0 in shape:
            return None
        stride = 1
        for axis in reversed(range(len(shape))):
            outer_stride = stride * shape[axis]
            if self.block_size % stride == 0 and outer_stride % self.period == 0:
                return axis
            stride = outer_stride
        return None

    def move_batch_axis(self, shape: Sequence[int], axis: int, new_shape: Sequence[int], new_axis: int) -> BatchLayout:
        """Return the layout of a tensor of `new_shape` whose `new_axis` corresponds to `axis` of `shape`."""
        block_size = self.block_size // math.prod(shape[axis + 1 :]) * math.prod(new_shape[new_axis + 1 :])
        return BatchLayout(self.batch_size, block_size, self.sample_indices)

    def to_row_layout(self, row_size: int) -> BatchLayout | None:
        """Return the row layout for rows of `row_size` elements, or None if a row spans several samples."""
        if row_size == 0 or self.block_size % row_size:
            return None
        return BatchLayout(self.batch_size, self.block_size // row_size, self.sample_indices)

    def group_rows(self, rows: Tensor) -> Tensor:
        """Rearrange (rows, ...) to (batch, rows per sample, ...), for a row layout. Shorter groups are zero-padded."""
        row_count, *row_shape = rows.shape
        if self.sample_indices:
            return self._group_rows_by_index(rows)
        if row_count == self.batch_size * self.block_size:
            return rows.view(self.batch_size, self.block_size, *row_shape)
        return rows.view(-1, self.batch_size, self.block_size, *row_shape).transpose(0, 1).flatten(1, 2)

    def sum_rows(self, rows: Tensor) -> Tensor:
        """Sum (rows, ...) over each sample's rows to (batch, row size), in at least float32, for a row layout."""
        rows = upcast_to_float32(rows)
        if self.sample_indices or rows.shape[0] != self.batch_size:
            groups = self.group_rows(rows)
            sums = rows.new_empty(self.batch_size, *rows.shape[1:])  # Contiguous for any strides of `rows`.
            # `add` is several times faster than `sum` over an axis of length 2.
            rows = torch.add(*groups.unbind(1), out=sums) if groups.shape[1] == 2 else torch.sum(groups, 1, out=sums)
        return rows if rows.ndim == 2 else rows.reshape(self.batch_size, -1)

    def broadcast_values(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Return a tensor that broadcasts to `shape`, with each element equal to its sample's entry of `values`."""
        if self.sample_indices:
            values = values[list(self.sample_indices)]
        block_size = self.block_size
        if (axis := self.find_batch_axis(shape)) is not None:
            block_size //= math.prod(shape[axis + 1 :])
            shape = [shape[axis], *[1] * (len(shape) - axis - 1)]
        return values[:, None].expand(math.prod(shape) // (len(values) * block_size), -1, block_size).reshape(shape)

    def scale_samples(self, tensor: Tensor, factors: Tensor) -> Tensor:
        """Return `tensor` with each element multiplied by its sample's entry of `factors` (batch,)."""
        return tensor * self.broadcast_values(factors.to(tensor.dtype), tensor.shape)

    def _group_rows_by_index(self, rows: Tensor) -> Tensor:
        sample_indices = self.broadcast_values(torch.arange(self.batch_size, device=rows.device), rows.shape[:1])
        row_counts = sample_indices.bincount(minlength=self.batch_size)
        group_offsets = row_counts.cumsum(0) - row_counts
        indices_in_group = sample_indices.argsort(stable=True).argsort() - group_offsets[sample_indices]
        groups = rows.new_zeros(self.batch_size, int(row_counts.max()), *rows.shape[1:])
        groups[sample_indices, indices_in_group] = rows
        return groups


def scale_output_grads(
    output_grads: Sequence[Tensor | None], layouts: dict[int, BatchLayout], factors: Tensor
) -> list[Tensor | None]:
    """Multiply each of a node's `output_grads` by `factors` (batch,). A factor of 0 also removes a NaN."""
    scaled_grads = list(output_grads)
    for index, layout in layouts.items():
        if (gradient := scaled_grads[index]) is not None:
            scaled_grad = scaled_grads[index] = layout.scale_samples(gradient, factors)
            if not is_on_host(factors) or not factors.all():
                scaled_grad.masked_fill_(layout.broadcast_values(factors == 0, gradient.shape), 0)
    return scaled_grads
