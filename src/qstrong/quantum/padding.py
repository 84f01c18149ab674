"""Padding a K-dimensional head to whole qubits, without changing its ground state, gap or logits.

Matrices are complex (not packed). N is the smallest power of 2 that is at least K, and the new basis states come last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.quantum.linalg import compute_eigenvalues


def count_qubits(dimension: int) -> int:
    """Return the smallest number of qubits whose Hilbert space has at least `dimension` basis states."""
    return (dimension - 1).bit_length()


def pad_states(states: Tensor) -> Tensor:
    """Return the density matrices `states` (B, K, K) as (B, N, N), with probability 0 on the new basis states."""
    return _pad_with_zeros(states)


def pad_observables(observables: Tensor, biases: Tensor) -> Tensor:
    """Return (M_c ⊕ 0) + b_c·I, of shape (C, N, N), for `observables` M (C, K, K) and `biases` b (C,)."""
    padded = _pad_with_zeros(observables)
    return padded + torch.diag_embed(biases[:, None].expand(-1, padded.shape[-1]))


def pad_hamiltonians(hamiltonians: Tensor) -> Tensor:
    """Return H ⊕ λ_K·I, of shape (B, N, N), where λ_K is the largest eigenvalue of H in `hamiltonians` (B, K, K).

    Any energy below λ₂, such as that of zero padding, would change the gap or the ground state. λ_K also preserves the
    spectral width.
    """
    padded = _pad_with_zeros(hamiltonians)
    is_new_state = torch.arange(padded.shape[-1], device=padded.device) >= hamiltonians.shape[-1]
    return padded + torch.diag_embed(compute_eigenvalues(hamiltonians)[:, -1:] * is_new_state)


def _pad_with_zeros(matrices: Tensor) -> Tensor:
    padding = 2 ** count_qubits(matrices.shape[-1]) - matrices.shape[-1]
    return F.pad(matrices, (0, padding, 0, padding))
