"""Ghost norms of a matrix that is used in different ways, such as an embedding that is also the output layer.

Each use contributes a gradient LᵀR, where L is an activation matrix or the one-hot rows of embedding indices. The
squared norm of their sum needs the cross terms ⟨L₁ᵀR₁, L₂ᵀR₂⟩ = ⟨L₁L₂ᵀ, R₁R₂ᵀ⟩, which are cheap in factored form.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from qstrong.clipping.grad_sample import EmbeddingGradSample, GradSample, LinearGradSample
from qstrong.clipping.tensor_ops import concatenate_chunks, iter_chunks, upcast_to_float32

TIEABLE_TYPES = (EmbeddingGradSample, LinearGradSample)  # Their `tensors` are L and R.


def compute_tied_norms(uses: Sequence[tuple[GradSample, bool]]) -> Tensor:
    """Return the norms (batch,) of the sum of `uses`. Each is a grad sample and whether it is of the transpose."""
    terms = [grad_sample.compute_norms().square() for grad_sample, _ in uses]
    factors = [
        grad_sample.tensors[::-1] if is_transposed else grad_sample.tensors for grad_sample, is_transposed in uses
    ]
    terms += [2 * _compute_inner_products(*first, *second) for first, second in itertools.combinations(factors, 2)]
    return torch.stack(terms).sum(0).abs_().sqrt_()  # Rounding can make the sum negative.


def _compute_inner_products(*factors: Tensor) -> Tensor:
    """Return ⟨L₁ᵀR₁, L₂ᵀR₂⟩ for each sample, where `factors` is L₁, R₁, L₂, R₂."""
    chunks = iter_chunks(2 * factors[0].shape[1] * factors[2].shape[1], *factors)
    return concatenate_chunks(
        [
            (_multiply_rows(left, other_left) * _multiply_rows(right, other_right)).sum((1, 2))
            for left, right, other_left, other_right in chunks
        ]
    )


def _multiply_rows(rows: Tensor, other_rows: Tensor) -> Tensor:
    """Return the (batch, T₁, T₂) inner products of rows. A (batch, T) argument holds the indices of one-hot rows."""
    match rows.ndim, other_rows.ndim:
        case 2, 2:
            return rows[:, :, None] == other_rows[:, None, :]
        case 2, _:
            return _multiply_rows(other_rows, rows).mT
        case _, 2:
            return upcast_to_float32(rows.gather(2, other_rows.long()[:, None].expand(-1, rows.shape[1], -1)))
        case _:
            dtype = torch.promote_types(torch.promote_types(rows.dtype, other_rows.dtype), torch.float32)
            return torch.bmm(rows.to(dtype), other_rows.to(dtype).mT)
