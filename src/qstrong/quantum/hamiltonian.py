"""The error Hamiltonian H(a) = ½ Σₖ (Aₖ − aₖI)² of Candelori et al. (2024). All matrices are packed."""

import torch
from torch import Tensor

from qstrong.quantum.hermitian import pack_hermitian, unpack_hermitian


def build_error_hamiltonian(features: Tensor, operators: Tensor) -> Tensor:
    """Return H(a) (B, K, K) for `features` a (B, m) and `operators` A (m, K, K).

    The term ½‖a‖²I is omitted, because it affects neither the eigenvectors nor the spectral gap.
    """
    matrices = unpack_hermitian(operators)
    constant_term = pack_hermitian((matrices @ matrices).sum(0)) / 2
    return constant_term.flatten().addmm(features, operators.flatten(1), alpha=-1).unflatten(1, constant_term.shape)


def compute_hamiltonian_grad_sample(features: Tensor, operators: Tensor, output_grad: Tensor) -> Tensor:
    """Return the per-row gradients (B, m, K, K) of `build_error_hamiltonian` with respect to `operators`.

    For `output_grad` G (B, K, K), the gradient with respect to Aₖ is ½(AₖG + GAₖ) − aₖG.
    """
    products = torch.einsum("kij,bjl->bkil", unpack_hermitian(operators), unpack_hermitian(output_grad / 2))
    # The packed form of P + P† is (Re P + Im P) + (Re P − Im P)ᵀ.
    gradients = pack_hermitian(products) + (products.real - products.imag).mT
    return gradients.addcmul_(features[:, :, None, None], output_grad[:, None], value=-1)
