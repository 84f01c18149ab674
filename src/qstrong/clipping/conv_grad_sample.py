"""Grad samples of a convolution weight.

In this module, `activations` is (batch, rows per sample, C, *input size) and `output_grad` is
(batch, rows per sample, P, *output size). The grad sample of a small weight on a large feature map is materialized.
That of a large weight on a small feature map is factored: its norms are ghost norms, and its weighted sum is one
standard weight gradient.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.clipping.conv_ghost_norm import ConvGhostNorm
from qstrong.clipping.grad_sample import GradSample, compute_factored_weighted_sum
from qstrong.clipping.tensor_ops import (
    IS_MKL_SLOW,
    ConvOptions,
    compute_conv_weight_grad,
    compute_row_norms,
    concatenate_chunks,
    get_row_size,
    iter_chunks,
    sum_weighted_rows,
    upcast_float16,
    upcast_to_float32,
)

# The number of output positions from which unfolding all axes costs more than rearranging the result of another method.
_MIN_LARGE_MAP_POSITIONS = 100
# The time to sum one Gram matrix entry over the kernel offsets, as an approximate number of multiplications.
_GRAM_SHIFT_COST = 100


def compute_conv_grad_sample(
    activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions
) -> GradSample:
    """Return a materialized grad sample if it is no larger than its factors, which can then be freed."""
    factored_size = get_row_size(activations) + get_row_size(output_grad)
    grad_sample_type = MaterializedConvGradSample if weight.numel() <= factored_size else FactoredConvGradSample
    return grad_sample_type(activations, output_grad, weight, options)


class MaterializedConvGradSample(GradSample):
    """`tensors` holds the per-sample gradients in the chunks that were computed, each flattened in memory order."""

    def __init__(self, activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions) -> None:
        chunks, norms = [], []
        for chunk in _iter_materialized_chunks(activations, output_grad, weight, options):
            self._is_channels_last = chunk.stride(2) == 1
            chunks.append(upcast_to_float32(chunk.movedim(2, -1) if self._is_channels_last else chunk).flatten(1))
            norms.append(compute_row_norms(chunks[-1]))  # While the chunk is in the CPU cache.
        self.tensors, self._weight_shape = tuple(chunks), weight.shape
        self.cached_norms = concatenate_chunks(norms)
        self._chunk_size = len(chunks[0])
        self.merge_key = (self._chunk_size, self._is_channels_last)

    def _compute_uncached_norms(self) -> Tensor:
        return concatenate_chunks([compute_row_norms(chunk) for chunk in self.tensors])

    def get_sample_gradient(self, sample_index: int) -> Tensor:
        return self._view_as_weight(self.tensors[sample_index // self._chunk_size][sample_index % self._chunk_size])

    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        chunk_sums = map(sum_weighted_rows, self.tensors, factors.split(self._chunk_size), strict=True)
        return self._view_as_weight(reduce(Tensor.add_, chunk_sums))

    def zero_samples(self, mask: Tensor) -> None:
        for chunk, chunk_mask in zip(self.tensors, mask.split(self._chunk_size), strict=True):
            chunk.masked_fill_(chunk_mask[:, None], 0)

    def _merge_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        return reduce(Tensor.add_, tensors[2:], tensors[0] + tensors[1])

    def _view_as_weight(self, flat_gradient: Tensor) -> Tensor:
        if not self._is_channels_last:
            return flat_gradient.view(self._weight_shape)
        out_channels, in_channels, *kernel_size = self._weight_shape
        return flat_gradient.view(out_channels, *kernel_size, in_channels).movedim(-1, 1)


class FactoredConvGradSample(GradSample):
    """`tensors` holds the activations and the output gradient."""

    def __init__(self, activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions) -> None:
        self.tensors = (activations, output_grad)
        self.weight, self.options = weight, options
        self.merge_key = (activations.shape[2:], output_grad.shape[2:], activations.dtype, options)

    def _compute_uncached_norms(self) -> Tensor:
        activations, output_grad = self.tensors
        ghost_norm = ConvGhostNorm(activations.shape[3:], output_grad.shape[3:], self.weight.shape[2:], self.options)
        position_count, groups = activations.shape[1] * math.prod(ghost_norm.grid_size), self.options.groups
        cost_per_entry = (
            ghost_norm.phase_count * activations.shape[2] + output_grad.shape[2] + groups * _GRAM_SHIFT_COST
        )
        if position_count * cost_per_entry > self.weight.numel():  # Materializing is cheaper than ghost norms.
            chunks = _iter_materialized_chunks(activations, output_grad, self.weight, self.options)
            return concatenate_chunks([compute_row_norms(chunk) for chunk in chunks])
        group_norms = [
            ghost_norm.compute_norms(_split_groups(activation_chunk, groups), _split_groups(grad_chunk, groups))
            for activation_chunk, grad_chunk in iter_chunks(groups * position_count**2, activations, output_grad)
        ]
        return compute_row_norms(concatenate_chunks(group_norms).view(-1, groups))

    def get_sample_gradient(self, sample_index: int) -> Tensor:
        activations, output_grad = self.tensors
        return compute_conv_weight_grad(activations[sample_index], output_grad[sample_index], self.weight, self.options)

    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        compute_weight_grad = partial(compute_conv_weight_grad, weight=self.weight, options=self.options)
        return compute_factored_weighted_sum(compute_weight_grad, self.tensors, factors)


def _split_groups(tensor: Tensor, groups: int) -> Tensor:
    """Rearrange (batch, rows, C, *size) to (batch·groups, rows, *size, C / groups)."""
    if groups == 1:
        return tensor.movedim(2, -1)
    return tensor.unflatten(2, (groups, -1)).movedim((2, 3), (1, -1)).flatten(0, 1)


def _iter_materialized_chunks(
    activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions
) -> Iterator[Tensor]:
    """Yield the per-sample gradients in chunks of shape (samples, *weight.shape)."""
    kernel_volume, position_count = math.prod(weight.shape[2:]), get_row_size(output_grad) // len(weight)
    is_large_cpu_float32 = (
        kernel_volume > 1
        and position_count >= _MIN_LARGE_MAP_POSITIONS
        and activations.is_cpu
        and activations.dtype == torch.float32
    )
    if is_large_cpu_float32 and options.groups == options.stride[0] == 1 and not IS_MKL_SLOW:
        materialize, sample_size = _materialize_by_partial_unfold, position_count * get_row_size(weight[:, :, 0])
    elif is_large_cpu_float32 or options.groups > 1:
        materialize, sample_size = _materialize_by_grouped_conv, get_row_size(activations) + get_row_size(output_grad)
    else:
        materialize, sample_size = _materialize_by_unfold, position_count * get_row_size(weight)
    for activation_chunk, grad_chunk in iter_chunks(max(sample_size, weight.numel()), activations, output_grad):
        yield materialize(upcast_float16(activation_chunk), upcast_float16(grad_chunk), weight, options)


def _materialize_by_grouped_conv(
    activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions
) -> Tensor:
    """Compute the per-sample gradients as the weight gradient of one convolution with separate groups per sample."""
    batch_size = len(activations)
    grouped_shape = (batch_size * len(weight), *weight.shape[1:])
    if output_grad.stride(2) == 1:  # Channels last.
        activations, output_grad = (
            tensor.movedim((0, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
            for tensor in (activations, output_grad)
        )
        weight_template = activations.new_empty(grouped_shape[0], *grouped_shape[2:], grouped_shape[1]).movedim(-1, 1)
    else:
        activations, output_grad = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (activations, output_grad))
        weight_template = activations.new_empty(grouped_shape)
    grouped_options = options._replace(groups=batch_size * options.groups)
    gradients = compute_conv_weight_grad(activations, output_grad, weight_template, grouped_options)
    return gradients.unflatten(0, (batch_size, -1))


def _materialize_by_unfold(activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions) -> Tensor:
    """Compute the per-sample gradients as the product of `output_grad` and the unfolded (im2col) `activations`."""
    patches = _unfold_patches(activations, weight, options, 0).reshape(len(activations), -1, get_row_size(weight))
    gradients = torch.bmm(output_grad.transpose(1, 2).flatten(2), patches)
    return gradients.unflatten(2, (*weight.shape[2:], -1)).movedim(-1, 2)


def _materialize_by_partial_unfold(
    activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions
) -> Tensor:
    """Like `_materialize_by_unfold`, but with one product per kernel offset along the first axis, whose stride is 1.

    These products read shifted views of the same patches, so a 3×3 kernel copies a third of the data.
    """
    patches = _unfold_patches(activations, weight, options, 1).transpose(1, 2).contiguous()
    grad_matrices, output_length = output_grad.movedim(1, 3).flatten(2), output_grad.shape[3]
    matrix_shape = (len(activations), grad_matrices.shape[2], -1)
    gradients = [
        torch.bmm(grad_matrices, patches.narrow(1, offset * options.dilation[0], output_length).view(matrix_shape))
        for offset in range(weight.shape[2])
    ]
    return torch.stack(gradients, 2).unflatten(3, (*weight.shape[3:], -1)).movedim(-1, 2)


def _unfold_patches(activations: Tensor, weight: Tensor, options: ConvOptions, first_axis: int) -> Tensor:
    """Pad all spatial axes, and unfold those from `first_axis` on to (batch, rows, *size, *kernel size, C)."""
    strides, paddings, dilations, _ = options
    patches = activations.movedim(2, -1)
    if any(paddings):
        patches = F.pad(patches, [0, 0, *(padding for padding in reversed(paddings) for _ in range(2))])
    for axis in range(first_axis, len(strides)):
        span = dilations[axis] * (weight.shape[2 + axis] - 1) + 1
        patches = patches.unfold(2 + axis, span, strides[axis])[..., :: dilations[axis]]
    return patches.movedim(2 + len(strides), -1)
