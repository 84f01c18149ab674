"""Closed-form bounds on the Hamiltonian error that a prediction tolerates. docs/hamiltonian-guarantee.md has proofs.

All tensors are float64, on the CPU.
"""

import math

import torch
from torch import Tensor

from qstrong.quantum.hermitian import unpack_hermitian
from qstrong.quantum.linalg import compute_eigenvalues
from qstrong.quantum.widths import PairwiseWidths

# sin(π/4). A larger rotation needs an error of Δ/2, which can also exchange the two lowest eigenstates.
_MAX_SINE = math.sqrt(0.5)


def compute_hamiltonian_radii(
    hamiltonians: Tensor, gaps: Tensor, logits: Tensor, class_indices: Tensor, widths: PairwiseWidths, tolerance: float
) -> Tensor:
    """Return Δ·s·√(1 − s²), (B,), with s = min(1/√2, min_c m_c / w_c) for the margins m of `class_indices` (B,).

    `gaps` Δ (B,) and `logits` (B, C) are those of the packed `hamiltonians` (B, K, K). `tolerance` bounds the rounding
    error of a logit and of a Hamiltonian, relative to a Frobenius norm. It is subtracted from the margins and from the
    radius, so a tie or a degenerate gap gives exactly 0. So does a negative margin or a non-finite value.
    """
    # The constant covers the softmax of `predict`, which does not distinguish logits that differ by less than ε.
    logit_errors = tolerance * (widths.frobenius_norms + 1)
    top_logits = logits.gather(1, class_indices[:, None]) - logit_errors[class_indices, None]
    margins = (top_logits - logits).sub_(logit_errors).scatter_(1, class_indices[:, None], torch.inf)
    is_certifiable = (margins.amin(1) > 0) & logits.sum(1).isfinite()
    sines = torch.zeros_like(gaps)
    sines[is_certifiable] = widths.compute_min_ratios(margins[is_certifiable], class_indices[is_certifiable], _MAX_SINE)
    radii = gaps * sines * (1 - sines.square()).sqrt()
    return _zero_invalid_radii(radii - tolerance * torch.linalg.matrix_norm(hamiltonians))


def compute_operator_radii(
    hamiltonian_radii: Tensor, hamiltonians: Tensor, features: Tensor, energy_scale: Tensor
) -> Tensor:
    """Return the norm ε = ‖Σₖ δAₖ²‖^½ of operator error, (B,), below which ‖δH‖₂ is below `hamiltonian_radii` r.

    The packed, finite `hamiltonians` (B, K, K) are `energy_scale` × `build_error_hamiltonian(features, A)`. With
    b² = ‖Σₖ (Aₖ − aₖI)²‖₂, ε is the positive root of ε·b + ε²/2 = r / `energy_scale`.
    """
    max_energies = compute_eigenvalues(unpack_hermitian(hamiltonians))[:, -1]
    # `build_error_hamiltonian` omits the term ½‖a‖²I.
    squared_norms = 2 * max_energies / energy_scale + features.square().sum(1)
    doubled_radii = 2 * hamiltonian_radii / energy_scale
    # This form of √(b² + 2r) − b has no cancellation.
    return _zero_invalid_radii(doubled_radii / ((squared_norms + doubled_radii).sqrt() + squared_norms.sqrt()))


def _zero_invalid_radii(radii: Tensor) -> Tensor:
    return radii.where(radii.isfinite() & (radii > 0), 0)
