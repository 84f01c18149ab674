"""The ground state and the spectral gap, with a gradient that remains finite for degenerate eigenvalues.

For a Hamiltonian with eigenvalues λ₁ ≤ λ₂ ≤ …, the ground state ψ is the eigenvector of λ₁, and the spectral gap is
Δ = λ₂ − λ₁. To first order, a perturbation δH moves ψ by at most ‖δH‖₂ / Δ, so a large gap means a stable state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qstrong.quantum.eigensolver import solve_ground_state
from qstrong.quantum.hermitian import compute_density_matrix, pack_hermitian, unpack_hermitian
from qstrong.quantum.linalg import compute_eigenpairs

# Lorentzian broadening ε: the gradient uses Δ/(Δ² + ε²) instead of 1/Δ. The gaps of trained models are of order 1.
_BROADENING = 1e-3


def compute_ground_state(hamiltonian: Tensor) -> tuple[Tensor, Tensor]:
    """Return the packed density matrices |ψ⟩⟨ψ| (B, K, K) of the ground states, and the spectral gaps λ₂ − λ₁ (B,).

    `hamiltonian` is packed, (B, K, K). Unlike ψ, the density matrix has no arbitrary global phase.
    """
    if hamiltonian.requires_grad:
        return _GroundState.apply(hamiltonian)
    state, gap = solve_ground_state(hamiltonian)
    return compute_density_matrix(state), gap


def compute_spectrum(hamiltonian: Tensor) -> tuple[Tensor, Tensor]:
    """Return the excitation energies λₙ − λ₁ (B, K − 1) and the eigenvectors as columns (B, K, K).

    `hamiltonian` is packed, (B, K, K). The results for a non-finite matrix are NaN.
    """
    # LAPACK raises on a non-finite matrix, which would fail the entire batch.
    is_finite = hamiltonian.isfinite().all(dim=(1, 2))
    eigenvalues, eigenvectors = compute_eigenpairs(unpack_hermitian(hamiltonian.where(is_finite[:, None, None], 0)))
    energies = eigenvalues[:, 1:] - eigenvalues[:, :1]
    return energies.where(is_finite[:, None], torch.nan), eigenvectors.where(is_finite[:, None, None], torch.nan)


class _GroundState(torch.autograd.Function):
    """`compute_ground_state` with a gradient from first-order perturbation theory, which divides only by λₙ − λ₁.

    The backward of `eigh` divides by the difference of every pair of eigenvalues.
    """

    # Declares to `QuantileClipper` that the rows are independent, which it would otherwise infer at every step.
    rowwise = True

    @staticmethod
    def forward(ctx: Any, hamiltonian: Tensor) -> tuple[Tensor, Tensor]:
        excitation_energies, eigenvectors = compute_spectrum(hamiltonian)
        ctx.save_for_backward(excitation_energies, eigenvectors)
        return compute_density_matrix(eigenvectors[..., 0]), excitation_energies[:, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, density_grad: Tensor, gap_grad: Tensor) -> Tensor:
        excitation_energies, eigenvectors = ctx.saved_tensors
        ground_state, excited_states = eigenvectors[..., 0], eigenvectors[..., 1:]
        # For G = `density_grad`, the gradient is −(P + P†) with P = Σₙ |n⟩⟨n|G|ψ⟩⟨ψ| / (λₙ − λ₁).
        state_grad = (unpack_hermitian(density_grad) * ground_state[:, None]).sum(2)
        inverse_energies = excitation_energies / (excitation_energies**2 + _BROADENING**2)
        coefficients = (excited_states.conj() * state_grad[..., None]).sum(1) * inverse_energies
        perturbation = (excited_states * coefficients[:, None]).sum(2)[..., None] * ground_state.conj()[:, None]
        # By the Hellmann–Feynman theorem, the gradient of an eigenvalue is the density matrix of its eigenvector.
        gap_derivative = compute_density_matrix(excited_states[..., 0]) - compute_density_matrix(ground_state)
        return gap_grad[:, None, None] * gap_derivative - pack_hermitian(perturbation + perturbation.mH)
