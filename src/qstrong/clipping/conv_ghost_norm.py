"""Ghost norms of a convolution weight, without unfolding the input into patches.

The squared norm is the inner product of two Gram matrices over the output positions: that of the output gradient and
that of the input patches. The second equals the Gram matrix of the *pixels* summed over the kernel offsets, which takes
a ninth of the multiplications for a 3×3 kernel. A stride splits the pixels into phases (a polyphase decomposition),
each with its own Gram matrix.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.clipping.tensor_ops import ConvOptions, compute_ghost_norms, compute_gram_matrices


class ConvGhostNorm:
    """The ghost norm for one convolution shape. `grid_size` covers both the output and one phase of the input."""

    def __init__(
        self, input_size: Sequence[int], output_size: Sequence[int], kernel_size: Sequence[int], options: ConvOptions
    ) -> None:
        self._strides = options.stride
        self.grid_size = [
            max(math.ceil(input_length / stride), output_length)
            for input_length, output_length, stride in zip(input_size, output_size, self._strides, strict=True)
        ]
        self._shifts: list[dict[int, list[int]]] = []  # For each axis and phase, the grid shift of each kernel offset.
        for kernel_length, stride, padding, dilation in zip(kernel_size, *options[:3], strict=True):
            self._shifts.append(defaultdict(list))
            for kernel_index in range(kernel_length):
                shift, phase = divmod(kernel_index * dilation - padding, stride)
                self._shifts[-1][phase].append(shift)
        self.phase_count = math.prod(map(len, self._shifts))

    def compute_norms(self, activations: Tensor, output_grad: Tensor) -> Tensor:
        """Return the norms (batch,). Both arguments have shape (batch, rows per sample, *size, channels)."""
        padded_size = [length * stride for length, stride in zip(self.grid_size, self._strides, strict=True)]
        patch_grams = self._compute_patch_grams(_pad_to_size(activations, padded_size), 0)
        output_grad_grams = compute_gram_matrices(_pad_to_size(output_grad, self.grid_size).flatten(1, -2))
        return compute_ghost_norms(patch_grams, output_grad_grams)

    def _compute_patch_grams(self, pixels: Tensor, axis: int) -> Tensor:
        """Return the Gram matrices of `pixels`, summed over the kernel offsets along `axis` and all later axes."""
        if axis == len(self.grid_size):
            return compute_gram_matrices(pixels.flatten(1, -2))
        total = None
        for phase, shifts in sorted(self._shifts[axis].items()):
            phase_slices = (slice(None),) * (2 + axis) + (slice(phase, None, self._strides[axis]),)
            grams = self._compute_patch_grams(pixels[phase_slices], axis + 1)
            if total is None and 0 in shifts:
                total = grams if shifts == [0] else grams.clone()
                shifts = [shift for shift in shifts if shift]
            elif total is None:
                total = torch.zeros_like(grams)
            for shift in shifts:
                self._add_shifted_grams(total, grams, axis, shift)
        assert total is not None
        return total

    def _add_shifted_grams(self, total: Tensor, grams: Tensor, axis: int, shift: int) -> None:
        """Add `grams` to `total`, with both positions of each entry moved by `shift` along `axis`.

        This is a shift along the diagonal. It is applied to one slice of the flattened matrix, so that it vectorizes.
        """
        axis_length, axis_stride = self.grid_size[axis], math.prod(self.grid_size[axis + 1 :])
        position_count = math.isqrt(grams.shape[1])
        if abs(shift) < axis_length:
            offset = shift * axis_stride * (position_count + 1)
            start, end = max(-offset, 0), position_count**2 - max(offset, 0)
            mask = _build_bounds_mask(position_count, axis_stride, axis_length, shift, grams.dtype, grams.device)
            total[:, start:end].addcmul_(grams[:, start + offset : end + offset], mask[start:end])


@lru_cache(maxsize=64)
def _build_bounds_mask(
    position_count: int, axis_stride: int, axis_length: int, shift: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return a flat mask over pairs of positions: 1 if both are within the grid after `shift`, else 0."""
    coordinates = torch.arange(position_count, device=device) // axis_stride % axis_length + shift
    is_in_bounds = ((coordinates >= 0) & (coordinates < axis_length)).to(dtype)
    return torch.outer(is_in_bounds, is_in_bounds).flatten()


def _pad_to_size(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Zero-pad the end of each spatial axis of `tensor` (batch, rows, *spatial axes, channels) to `size`."""
    pad_lengths = [expected - actual for expected, actual in zip(size, tensor.shape[2:-1], strict=True)]
    padding = [length for pad_length in reversed(pad_lengths) for length in (0, pad_length)]
    return F.pad(tensor, [0, 0, *padding]) if any(padding) else tensor
