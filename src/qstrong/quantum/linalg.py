"""Batched Hermitian eigendecomposition, within the limits of each device."""

import torch
from torch import Tensor

# cuSOLVER's batched solver is reported to fail above about 32,000 matrices, and its workspace grows with the batch.
_MAX_MATRIX_COUNT = 2**13


def compute_eigenpairs(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.linalg.eigh` of (B, K, K) `matrices`, for any B."""
    eigenvalues, eigenvectors = zip(*map(torch.linalg.eigh, _split_batch(matrices)), strict=True)
    return torch.cat(eigenvalues).to(matrices.device), torch.cat(eigenvectors).to(matrices.device)


def compute_eigenvalues(matrices: Tensor) -> Tensor:
    """Return `torch.linalg.eigvalsh` of (B, K, K) `matrices`, for any B."""
    return torch.cat([torch.linalg.eigvalsh(chunk) for chunk in _split_batch(matrices)]).to(matrices.device)


def _split_batch(matrices: Tensor) -> tuple[Tensor, ...]:
    """Return chunks of at most `_MAX_MATRIX_COUNT` matrices. Only CUDA and the CPU are assumed to have a solver."""
    return (matrices if matrices.is_cuda else matrices.cpu()).split(_MAX_MATRIX_COUNT)
