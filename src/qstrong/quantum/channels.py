"""Noise channels, readout error and shot noise of a quantum device.

Matrices are complex (not packed), and their size is a power of 2 (see `padding`). Each channel acts on every qubit
independently. The error probability `p` follows PennyLane's convention; Qiskit Aer's depolarizing parameter λ is 4p/3.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.quantum.linalg import compute_eigenpairs
from qstrong.quantum.padding import count_qubits


def apply_depolarizing_channel(states: Tensor, p: float) -> Tensor:
    """Apply ρ → (1 − p)ρ + p(XρX + YρY + ZρZ)/3 to each qubit of the density matrices `states` (B, K, K)."""
    return _apply_pauli_channel(states, p / 3, p / 3, p / 3)


def apply_dephasing_channel(states: Tensor, p: float) -> Tensor:
    """Apply ρ → (1 − p)ρ + pZρZ to each qubit of the density matrices `states` (B, K, K)."""
    return _apply_pauli_channel(states, 0, 0, p)


def measure_observables(states: Tensor, observables: Tensor, readout_error: float = 0) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues (C, K) of `observables` (C, K, K), and their probabilities (B, C, K) in `states`.

    The measured bits encode the index of the eigenvalue in ascending order. Each bit is flipped with probability
    `readout_error`. The probabilities are linear in `states`, so rounding can make one negative.
    """
    eigenvalues, eigenvectors = compute_eigenpairs(observables)
    probabilities = torch.einsum("cik,bij,cjk->bck", eigenvectors.conj(), states, eigenvectors).real
    bit_flip_matrix = eigenvalues.new_tensor([[1 - readout_error, readout_error], [readout_error, 1 - readout_error]])
    confusion_matrix = functools.reduce(torch.kron, [bit_flip_matrix] * count_qubits(states.shape[-1]))
    return eigenvalues, probabilities @ confusion_matrix


def sample_frequencies(probabilities: Tensor, shots: int, rng: np.random.Generator) -> Tensor:
    """Return the relative frequencies of `shots` draws from `probabilities` (..., outcomes)."""
    normalized = F.normalize(probabilities.cpu().double().clamp_min(0), p=1, dim=-1).numpy()
    frequencies = torch.from_numpy(rng.multinomial(shots, normalized) / shots)
    return frequencies.to(probabilities.dtype).to(probabilities.device)


def _apply_pauli_channel(states: Tensor, p_x: float, p_y: float, p_z: float) -> Tensor:
    """Apply X, Y or Z to each qubit, with probabilities `p_x`, `p_y` and `p_z`."""
    basis_indices = torch.arange(states.shape[-1], device=states.device)
    for qubit in range(count_qubits(states.shape[-1])):
        z_signs, flipped_indices = 1 - 2 * (basis_indices >> qubit & 1), basis_indices ^ (1 << qubit)
        z_states = states * z_signs.outer(z_signs)
        # YρY = X(ZρZ)X, so one bit flip applies to both the X and the Y term.
        xy_terms = (p_x * states + p_y * z_states)[:, flipped_indices][:, :, flipped_indices]
        states = (1 - p_x - p_y - p_z) * states + p_z * z_states + xy_terms
    return states
