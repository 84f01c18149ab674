"""Grad samples: the per-sample gradients of one tensor, materialized or factored.

A factored grad sample stores the activations and output gradients whose product is the gradient. It needs less memory
than a materialized one, and its norms are ghost norms where those are cheaper: for one sample's activations A and
output gradients G, the gradient AᵀG has the squared norm ⟨AAᵀ, GGᵀ⟩, which needs only the two Gram matrices.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from qstrong.clipping.tensor_ops import (
    compute_ghost_norms,
    compute_gram_matrices,
    compute_linear_weight_grad,
    compute_row_norms,
    concatenate_chunks,
    get_row_size,
    iter_chunks,
    scale_rows,
    sum_weighted_rows,
    upcast_float16,
    upcast_to_float32,
)


class GradSample(ABC):
    """The per-sample gradients of one tensor. By default, each of `tensors` has shape (batch, rows per sample, ...)."""

    tensors: tuple[Tensor, ...]
    merge_key: tuple[object, ...] = ()  # Instances can be merged if they have the same type and `merge_key`.
    cached_norms: Tensor | None = None  # Set if the norms were a by-product of another computation.

    def compute_norms(self) -> Tensor:
        """Return the norm of each sample's gradient, in at least float32."""
        return self._compute_uncached_norms() if self.cached_norms is None else self.cached_norms

    @abstractmethod
    def _compute_uncached_norms(self) -> Tensor: ...

    @abstractmethod
    def get_sample_gradient(self, sample_index: int) -> Tensor:
        """Return the materialized gradient of one sample."""

    @abstractmethod
    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        """Return the sum of the per-sample gradients, each multiplied by its entry of `factors` (batch,)."""

    def zero_samples(self, mask: Tensor) -> None:
        """Zero the gradients of the samples in `mask` (batch,). A factor of 0 would not remove a NaN."""
        self.tensors = tuple(tensor.masked_fill(mask.view(-1, *[1] * (tensor.ndim - 1)), 0) for tensor in self.tensors)

    def merge(self, others: Sequence[GradSample]) -> Self:
        """Return the sum of this grad sample and `others`, which have the same type and `merge_key`."""
        if not others:
            return self
        merged = copy.copy(self)
        merged.tensors = tuple(map(self._merge_tensors, zip(self.tensors, *(o.tensors for o in others), strict=True)))
        merged.cached_norms = None
        return merged

    def _merge_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors), 1)


class MaterializedGradSample(GradSample):
    """Explicit per-sample `gradients` (batch, elements) of a tensor of `shape`."""

    def __init__(self, gradients: Tensor, shape: Sequence[int]) -> None:
        self.tensors = (gradients,)
        self.shape = shape

    def _compute_uncached_norms(self) -> Tensor:
        return compute_row_norms(self.tensors[0])

    def get_sample_gradient(self, sample_index: int) -> Tensor:
        return self.tensors[0][sample_index].view(self.shape)

    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        total = sum_weighted_rows(self.tensors[0], factors)
        return total if len(self.shape) == 1 else total.view(self.shape)

    def _merge_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(tensors)).sum(0)


class LinearGradSample(GradSample):
    """The factored grad sample of the (D, P) matrix in `activations @ matrix`.

    `activations` is (batch, T, D) and `output_grad` is (batch, T, P), for T rows per sample.
    """

    def __init__(self, activations: Tensor, output_grad: Tensor) -> None:
        self.tensors = (activations, output_grad)
        self.merge_key = (activations.dtype,)

    def _compute_uncached_norms(self) -> Tensor:
        (_, row_count, in_features), out_features = self.tensors[0].shape, self.tensors[1].shape[2]
        if row_count * (out_features + in_features) < out_features * in_features:  # Ghost norms need fewer products.
            norms = [
                compute_ghost_norms(compute_gram_matrices(activations), compute_gram_matrices(output_grad))
                for activations, output_grad in iter_chunks(2 * row_count**2, *self.tensors)
            ]
        else:
            norms = [
                compute_row_norms(torch.bmm(upcast_float16(activations).mT, upcast_float16(output_grad)))
                for activations, output_grad in iter_chunks(out_features * in_features, *self.tensors)
            ]
        return torch.cat(norms)

    def get_sample_gradient(self, sample_index: int) -> Tensor:
        activations, output_grad = self.tensors
        return activations[sample_index].T @ output_grad[sample_index]

    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        # The transpose of a (P, D) result has the memory layout of the weight of `nn.Linear`.
        return compute_factored_weighted_sum(compute_linear_weight_grad, self.tensors, factors).t()


def compute_factored_weighted_sum(
    compute_weight_grad: Callable[[Tensor, Tensor], Tensor], tensors: Sequence[Tensor], factors: Tensor
) -> Tensor:
    """Return `compute_weight_grad(activations, output_grad)` over all rows, with each sample scaled by its factor.

    `tensors` holds the activations and the output gradient, grouped by sample. The smaller of the two is scaled.
    """
    total = None
    min_size = min(tensors[0].numel(), tensors[1].numel())
    # Each chunk costs a pass over the result, so chunks are large. An unbounded scaled copy would cause page faults.
    for activations, output_grad, chunk_factors in iter_chunks(min_size // factors.numel() // 2, *tensors, factors):
        if tensors[0].numel() < tensors[1].numel():
            activations = scale_rows(activations, chunk_factors)
        else:
            output_grad = scale_rows(output_grad, chunk_factors)
        if activations.shape[1] > 1 and activations.stride(0) < activations.stride(1):
            # Restore the memory order, so that `flatten` does not copy.
            activations, output_grad = activations.transpose(0, 1), output_grad.transpose(0, 1)
        chunk_sum = compute_weight_grad(activations.flatten(0, 1), output_grad.flatten(0, 1))
        total = chunk_sum if total is None else upcast_to_float32(total).add_(chunk_sum)
    assert total is not None
    return total


class EmbeddingGradSample(GradSample):
    """The factored grad sample of an embedding weight. `indices` is (batch, T) and `output_grad` is (batch, T, D)."""

    def __init__(self, indices: Tensor, output_grad: Tensor, num_embeddings: int, is_sparse: bool) -> None:
        self.tensors = (indices, upcast_to_float32(output_grad))
        self.num_embeddings, self.is_sparse = self.merge_key = (num_embeddings, is_sparse)

    def _compute_uncached_norms(self) -> Tensor:
        chunks = iter_chunks(get_row_size(self.tensors[1]), *self.tensors)
        return concatenate_chunks([_compute_embedding_norms(*chunk) for chunk in chunks])

    def get_sample_gradient(self, sample_index: int) -> Tensor:
        indices, output_grad = self.tensors
        return torch.ops.aten.embedding_dense_backward(
            output_grad[sample_index], indices[sample_index], self.num_embeddings, -1, False
        )

    def compute_weighted_sum(self, factors: Tensor) -> Tensor:
        indices, output_grad = self.tensors
        return torch.ops.aten.embedding_backward(
            scale_rows(output_grad, factors), indices, self.num_embeddings, -1, False, self.is_sparse
        )


def _compute_embedding_norms(indices: Tensor, output_grad: Tensor) -> Tensor:
    """Add up the rows of `output_grad` that have the same sample and index, and return each sample's norm."""
    offsets = torch.arange(len(indices), device=indices.device)[:, None] * indices.shape[1]
    row_grads = output_grad.new_zeros(indices.numel(), output_grad.shape[2])
    row_grads.index_add_(0, (group_equal_indices(indices)[0] + offsets).flatten(), output_grad.flatten(0, 1))
    return compute_row_norms(row_grads.view(len(indices), -1))


def group_equal_indices(indices: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `indices` (batch, T), return the start and the length of its run in the sorted row.

    Unlike `torch.unique`, this has a fixed output shape, so it does not wait for an accelerator.
    """
    indices = indices.contiguous()
    sorted_indices = indices.sort(1).values
    starts = torch.searchsorted(sorted_indices, indices)
    return starts, torch.searchsorted(sorted_indices, indices, right=True) - starts
