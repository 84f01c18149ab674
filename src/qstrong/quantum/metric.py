"""The quantum metric g_μν = 2 Re Σₙ ⟨ψ|A_μ|n⟩⟨n|A_ν|ψ⟩ / (λₙ − λ₁), summed over the excited states n.

It is the Jacobian of yₖ = ⟨ψ|Aₖ|ψ⟩ with respect to the features a, and not the Fubini–Study metric. Its rank is at most
2(K − 1). Each function takes a packed `hamiltonian` (B, K, K) and packed `operators` (m, K, K).
"""

import torch
from torch import Tensor

from qstrong.quantum.ground_state import compute_spectrum
from qstrong.quantum.hermitian import unpack_hermitian
from qstrong.quantum.linalg import compute_eigenvalues


def compute_quantum_metric(hamiltonian: Tensor, operators: Tensor) -> Tensor:
    """Return g, of shape (B, m, m)."""
    factor = _compute_metric_factor(hamiltonian, operators)
    return factor @ factor.mT


def compute_metric_eigenvalues(hamiltonian: Tensor, operators: Tensor) -> Tensor:
    """Return the min(m, 2(K − 1)) largest eigenvalues of each g, in ascending order. The others are 0."""
    factor = _compute_metric_factor(hamiltonian, operators)
    factor = factor if factor.shape[1] <= factor.shape[2] else factor.mT
    return compute_eigenvalues(factor @ factor.mT)


def compute_metric_gap(hamiltonian: Tensor, operators: Tensor) -> Tensor:
    """Return 1 / tr g, (B,). Like the spectral gap, it is large where the state is insensitive to the features."""
    return _compute_metric_factor(hamiltonian, operators).square().sum((1, 2)).reciprocal()


def _compute_metric_factor(hamiltonian: Tensor, operators: Tensor) -> Tensor:
    """Return R, of shape (B, m, 2(K − 1)), such that g = R Rᵀ."""
    excitation_energies, eigenvectors = compute_spectrum(hamiltonian)
    ground_state, excited_states = eigenvectors[..., 0], eigenvectors[..., 1:]
    matrix_elements = torch.einsum("kij,bj->bki", unpack_hermitian(operators), ground_state) @ excited_states.conj()
    weights = (2 / excitation_energies.clamp_min(torch.finfo(excitation_energies.dtype).eps)).sqrt()
    return torch.view_as_real(matrix_elements * weights[:, None]).flatten(2)
