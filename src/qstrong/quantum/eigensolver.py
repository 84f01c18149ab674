"""A batched eigensolver for the ground state and the spectral gap of many small Hermitian matrices.

`torch.linalg.eigh` solves one matrix at a time, for all eigenpairs. Here the batch is the last axis, so each step is
one vectorized operation over the batch: Householder tridiagonalization, Sturm bisection for the two lowest eigenvalues,
and inverse iteration for one eigenvector. The iteration counts are fixed, so a result does not depend on the other
matrices of its batch, and a GPU never synchronizes with the host.
"""

import math

import torch
from torch import Tensor

from qstrong.quantum.hermitian import unpack_hermitian

# Prevents 0/0. It is far below the float32 rounding error of a matrix of norm 1.
_EPSILON = 1e-15


def solve_ground_state(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the complex ground states (B, K) and the spectral gaps (B,) of the matrices `packed` (B, K, K)."""
    matrices = packed.flatten(1).T.clone(memory_format=torch.contiguous_format).unflatten(0, packed.shape[1:])
    diagonal = matrices.diagonal().T
    diagonal -= diagonal.mean(0)
    norm = matrices.square().sum((0, 1)).sqrt_().clamp_min_(_EPSILON)
    diagonal, off_diagonal, phases, reflectors = _reduce_to_tridiagonal(
        unpack_hermitian(matrices.div_(norm), dims=(0, 1))
    )
    eigenvalues = _bisect_lowest_eigenvalues(diagonal, off_diagonal.square())

    state = _run_inverse_iteration(diagonal, off_diagonal, eigenvalues[0]) * phases
    for reflector in reversed(reflectors):
        tail = state[-len(reflector) :]
        tail.addcmul_(reflector, (reflector.conj() * tail).sum(0), value=-1)
    return state.T, (eigenvalues[1] - eigenvalues[0]) * norm


def _reduce_to_tridiagonal(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """Factor `matrices` (K, K, B) as H = U T U†, with T real and tridiagonal. This overwrites `matrices`.

    Return the diagonal of T, its negated off-diagonal, the phases and the Householder vectors v. U is the product of
    the reflections I − vv† and the diagonal matrix of the phases.
    """
    off_diagonal, reflectors = [], []
    phases = [torch.ones_like(matrices[0, 0])]
    for index in range(len(matrices) - 1):
        column, submatrix = matrices[index + 1 :, index], matrices[index + 1 :, index + 1 :]
        column[0] += _EPSILON
        squared_moduli = (column * column.conj()).real
        column_norm, first_modulus = squared_moduli.sum(0).sqrt_(), squared_moduli[0].sqrt()
        phase = column[0] * first_modulus.reciprocal()
        column[0].addcmul_(phase, column_norm)
        reflector = column * (column_norm * (column_norm + first_modulus)).rsqrt_()
        conjugate_reflector = reflector.conj_physical()
        # The reflection of both sides is the rank-2 update A − vw† − wv†, with w = Av − ½(v†Av)v.
        update_vector = (submatrix * reflector).sum(1)
        update_vector.addcmul_(reflector, (conjugate_reflector * update_vector).sum(0), value=-0.5)
        submatrix.addcmul_(reflector[:, None], update_vector.conj_physical(), value=-1)
        submatrix.addcmul_(update_vector[:, None], conjugate_reflector, value=-1)
        off_diagonal.append(column_norm)
        reflectors.append(reflector)
        phases.append(phases[-1] * phase)
    return matrices.diagonal().T.real.contiguous(), torch.stack(off_diagonal), torch.stack(phases), reflectors


def _bisect_lowest_eigenvalues(diagonal: Tensor, squared_off_diagonal: Tensor) -> Tensor:
    """Return the two lowest eigenvalues (2, B) of T, whose spectrum is within [−1, 1].

    The LDLᵀ factorization of T − μI has one negative pivot for each eigenvalue below μ (the Sturm count).
    """
    dimension, batch_size = diagonal.shape
    eigenvalues = diagonal.new_zeros(2, batch_size)
    pivots = diagonal.new_empty(dimension, 2, batch_size)
    recurrence = list(zip(pivots[1:], -squared_off_diagonal, pivots[:-1], strict=True))
    # The sum of the pivots' signs is below this threshold if and only if μ is above the eigenvalue.
    thresholds = torch.arange(dimension - 1, dimension - 4, -2, dtype=diagonal.dtype, device=diagonal.device)[:, None]
    one = diagonal.new_ones(())
    for iteration in range(1, round(-math.log2(torch.finfo(diagonal.dtype).eps)) + 1):
        torch.sub(diagonal[:, None], eigenvalues, out=pivots)
        for pivot, numerator, previous_pivot in recurrence:
            pivot.addcdiv_(numerator, previous_pivot)
        eigenvalues.add_(torch.copysign(one, pivots, out=pivots).sum(0).sub_(thresholds).sign_(), alpha=0.5**iteration)
    return eigenvalues


def _run_inverse_iteration(diagonal: Tensor, off_diagonal: Tensor, eigenvalue: Tensor) -> Tensor:
    """Return the eigenvector (K, B) of T for its lowest `eigenvalue`. `off_diagonal` is negated.

    The shift μ is slightly below `eigenvalue`, so T − μI is positive definite and needs no pivoting. The off-diagonal
    of T is negative, so the eigenvector is positive and cannot be orthogonal to the initial vector of ones.
    """
    pivots = diagonal - (eigenvalue - 8 * torch.finfo(diagonal.dtype).eps)
    multipliers = torch.empty_like(off_diagonal)
    for multiplier, entry, pivot, next_pivot in zip(multipliers, off_diagonal, pivots, pivots[1:], strict=False):
        next_pivot.addcmul_(torch.div(entry, pivot, out=multiplier), entry, value=-1)
    vector = torch.ones_like(diagonal)
    recurrence = list(zip(vector[:-1], multipliers, vector[1:], strict=True))
    for _ in range(2):
        for entry, multiplier, next_entry in recurrence:  # Forward substitution.
            next_entry.addcmul_(multiplier, entry)
        vector /= pivots
        for entry, multiplier, next_entry in reversed(recurrence):  # Back substitution.
            entry.addcmul_(multiplier, next_entry)
        vector *= vector.square().sum(0).rsqrt_()
    return vector
