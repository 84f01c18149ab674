"""The quantum head: features a → H(a) → ground state ψ and gap Δ → logits ⟨ψ|M_c|ψ⟩."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qstrong.clipping import register_rule
from qstrong.quantum import (
    build_error_hamiltonian,
    compute_ground_state,
    compute_hamiltonian_grad_sample,
    compute_metric_gap,
    unpack_hermitian,
)
from qstrong.quantum.padding import pad_observables


class QuantumOutput(NamedTuple):
    """(B, classes) logits and (B,) spectral gaps. `metric_gap` needs a full eigendecomposition, so it is lazy."""

    logits: Tensor
    gap: Tensor
    metric_gap: Callable[[], Tensor] | None = None


class Hamiltonian(nn.Module):
    """Features (B, m) → packed error Hamiltonians (B, K²), from m learned Hermitian operators."""

    def __init__(self, feature_count: int, dimension: int) -> None:
        super().__init__()
        self.operators = nn.Parameter(
            torch.randn(feature_count, dimension, dimension) / math.sqrt(feature_count * dimension)
        )

    def forward(self, features: Tensor) -> Tensor:
        return build_error_hamiltonian(features, self.operators).flatten(1)


@register_rule(Hamiltonian)
def _compute_grad_sample(layer: Hamiltonian, features: Tensor, output_grad: Tensor) -> dict[str, Tensor]:
    matrix_grad = output_grad.unflatten(1, layer.operators.shape[1:])
    return {"operators": compute_hamiltonian_grad_sample(features, layer.operators.detach(), matrix_grad)}


class QuantumHead(nn.Module):
    """`energy_scale` multiplies every Hamiltonian. It sets the unit of the gap and has no effect on the logits."""

    energy_scale: Tensor

    def __init__(self, feature_count: int, dimension: int, class_count: int) -> None:
        super().__init__()
        self.dimension = dimension
        self.hamiltonian = Hamiltonian(feature_count, dimension)
        # Row c of the weight is the packed observable M_c. Its bias adds a multiple of the identity to M_c.
        self.measurement = nn.Linear(dimension**2, class_count)
        self.register_buffer("energy_scale", torch.ones(()))

    def forward(self, features: Tensor, measure: Callable[[Tensor], Tensor] | None = None) -> QuantumOutput:
        """`measure` replaces `compute_logits`."""
        hamiltonians = self.compute_hamiltonians(features)
        density, gap = compute_ground_state(hamiltonians)
        logits = (measure or self.compute_logits)(density)
        return QuantumOutput(
            logits, gap, lambda: compute_metric_gap(hamiltonians / self.energy_scale, self.hamiltonian.operators)
        )

    def compute_hamiltonians(self, features: Tensor) -> Tensor:
        """Return the packed Hamiltonians, of shape (B, K, K)."""
        return (self.energy_scale * self.hamiltonian(features)).unflatten(1, (self.dimension, self.dimension))

    def compute_logits(self, density: Tensor) -> Tensor:
        """Return the logits (B, classes) of the packed density matrices `density` (B, K, K)."""
        # The factor gives the density matrix's entries unit scale, as a linear layer's initialization assumes.
        return self.measurement(density.flatten(1) * self.dimension)

    def build_qubit_observables(self) -> Tensor:
        """Return the complex observables (classes, N, N), padded to whole qubits. Their expectations are the logits."""
        packed = self.dimension * self.measurement.weight.unflatten(1, (self.dimension, self.dimension))
        return pad_observables(unpack_hermitian(packed), self.measurement.bias)
