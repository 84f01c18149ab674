"""Tensor operations for grad samples and ghost norms, each in its fastest form."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The target number of temporary elements per chunk. On a CPU, this many stay in the cache.
_CPU_CHUNK_SIZE = 2**20
_GPU_CHUNK_SIZE = 2**26
# The number of multiplications from which a matrix product is sent to oneDNN.
_MIN_ONEDNN_PRODUCT_SIZE = 2**24
_HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# torch.mm dispatches to MKL, which is half as fast as oneDNN on AMD processors. On Intel's, oneDNN is slower, because
# PyTorch copies both transposed operands for it.
IS_MKL_SLOW = _HAS_MKL_AND_ONEDNN and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


class ConvOptions(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def iter_chunks(elements_per_row: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split `tensors` along axis 0, for a computation that allocates `elements_per_row` temporary elements per row."""
    row_count = tensors[0].shape[0]
    chunk_count = round(row_count * elements_per_row / (_CPU_CHUNK_SIZE if tensors[0].is_cpu else _GPU_CHUNK_SIZE))
    if chunk_count <= 1:
        return iter([tensors])
    rows_per_chunk = 2 * math.ceil(row_count / chunk_count / 2)  # An even count divides evenly between threads.
    return zip(*(tensor.split(rows_per_chunk) for tensor in tensors), strict=True)


def concatenate_chunks(chunks: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(chunks)`, without copying a single chunk."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def get_row_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:])


def is_on_host(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` can be read without waiting for an accelerator."""
    return tensor.is_cpu


def may_be_nonfinite(norms: Tensor) -> bool:
    """Return False only if all `norms` are known to be finite without waiting for an accelerator."""
    return not is_on_host(norms) or not math.isfinite(norms.sum())


def compute_finite_quantile(norms: Tensor, quantile: float) -> Tensor:
    """Return the `quantile` of the finite `norms`, interpolated as in `torch.quantile`, or NaN if none is finite."""
    if not is_on_host(norms):
        return norms.nan_to_num(math.nan, math.nan).nanquantile(quantile)
    # `nanquantile` dispatches a dozen operations, which takes a tenth of a small network's step on a CPU.
    if not (sorted_norms := sorted(filter(math.isfinite, norms.tolist()))):
        return norms.new_full((), math.nan)
    position = quantile * (len(sorted_norms) - 1)
    lower, upper = sorted_norms[math.floor(position)], sorted_norms[math.ceil(position)]
    return norms.new_full((), lower + (upper - lower) * (position % 1))


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Cast float16 and bfloat16 to float32, and leave other dtypes unchanged."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def upcast_float16(tensor: Tensor) -> Tensor:
    """Cast float16, in which products of gradients overflow, to float32. bfloat16 has the range and is faster."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def compute_row_norms(rows: Tensor) -> Tensor:
    """Return the L2 norm over all axes but the first, in at least float32."""
    return torch.linalg.vector_norm(upcast_to_float32(rows), dim=1 if rows.ndim == 2 else tuple(range(1, rows.ndim)))


def scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Return `rows` with `rows[i]` multiplied by `factors[i]`."""
    if rows.dtype != factors.dtype:
        factors = factors.to(rows.dtype)
    return rows * factors.view(-1, *[1] * (rows.ndim - 1))


def sum_weighted_rows(matrix: Tensor, factors: Tensor) -> Tensor:
    """Return Σᵢ factors[i]·matrix[i]."""
    return torch.mv(matrix.t(), factors if factors.dtype == matrix.dtype else factors.to(matrix.dtype))


def compute_gram_matrices(rows: Tensor) -> Tensor:
    """Return the flattened Gram matrices (N, T·T) of `rows` (N, T, D)."""
    rows = upcast_float16(rows)
    return upcast_to_float32(torch.bmm(rows, rows.mT)).flatten(1)


def compute_ghost_norms(activation_grams: Tensor, output_grad_grams: Tensor) -> Tensor:
    """Return the ghost norms ‖AᵀG‖ = √⟨AAᵀ, GGᵀ⟩ from flattened Gram matrices. This overwrites `activation_grams`."""
    return activation_grams.mul_(output_grad_grams).sum(1).abs_().sqrt_()  # Rounding can make the sum negative.


def compute_conv_weight_grad(activations: Tensor, output_grad: Tensor, weight: Tensor, options: ConvOptions) -> Tensor:
    """Return PyTorch's gradient for a convolution weight that has the shape and memory format of `weight`."""
    stride, padding, dilation, groups = options
    transposed, output_padding, output_mask = False, [0] * len(stride), [False, True, False]
    _, weight_grad, _ = torch.ops.aten.convolution_backward.default(
        output_grad,
        activations,
        weight,
        None,
        stride,
        padding,
        dilation,
        transposed,
        output_padding,
        groups,
        output_mask,
    )
    return weight_grad


def compute_linear_weight_grad(activations: Tensor, output_grad: Tensor) -> Tensor:
    """Return output_gradᵀ·activations, for `activations` (N, D) and `output_grad` (N, P)."""
    is_large = activations.numel() * output_grad.shape[1] >= _MIN_ONEDNN_PRODUCT_SIZE
    if is_large and IS_MKL_SLOW and activations.is_cpu and activations.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise.default(output_grad.t(), activations.t(), None, "none", [], "")
    return torch.mm(output_grad.t(), activations)
