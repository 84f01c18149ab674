"""The packed representation: a Hermitian matrix stored as a real matrix of the same size.

The symmetric part of the packed matrix is the real part, and its antisymmetric part is the imaginary part. The map is
linear and preserves inner products, so tr(Mρ) is a dot product and a measurement is a standard linear layer.
"""

import torch
from torch import Tensor


def pack_hermitian(hermitian: Tensor) -> Tensor:
    """Return the real packed form (..., K, K) of the complex matrices `hermitian` (..., K, K)."""
    return hermitian.real + hermitian.imag


def unpack_hermitian(packed: Tensor, dims: tuple[int, int] = (-2, -1)) -> Tensor:
    """Invert `pack_hermitian`, for matrices along the axes `dims`."""
    half = packed / 2
    half_transposed = half.transpose(*dims)
    return torch.complex(half + half_transposed, half - half_transposed)


def compute_density_matrix(state: Tensor) -> Tensor:
    """Return the packed density matrices |ψ⟩⟨ψ| (..., K, K) of the complex vectors `state` (..., K)."""
    real, imag = state.real, state.imag
    return torch.addcmul(
        real[..., :, None] * (real - imag)[..., None, :], imag[..., :, None], (real + imag)[..., None, :]
    )
