import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qstrong.models.head import QuantumHead
from qstrong.quantum import (
    build_error_hamiltonian,
    compute_density_matrix,
    compute_ground_state,
    compute_hamiltonian_grad_sample,
    pack_hermitian,
    unpack_hermitian,
)


def compute_reference_ground_state(packed):
    eigenvalues, eigenvectors = torch.linalg.eigh(unpack_hermitian(packed.double()))
    ground_state = eigenvectors[..., :1]
    return pack_hermitian(ground_state @ ground_state.mH), eigenvalues[:, 1] - eigenvalues[:, 0]


def sample_hamiltonians(eigenvalues):
    unitary = torch.linalg.qr(torch.randn(20, len(eigenvalues), len(eigenvalues), dtype=torch.complex128))[0]
    return pack_hermitian(unitary @ torch.diag(torch.tensor(eigenvalues, dtype=torch.complex128)) @ unitary.mH)


def test_quantum_head_matches_definition():
    head, features = QuantumHead(5, 4, 3).double(), torch.randn(6, 5, dtype=torch.float64)
    errors = unpack_hermitian(head.hamiltonian.operators) - features[:, :, None, None] * torch.eye(4)
    eigenvalues, eigenvectors = torch.linalg.eigh((errors @ errors).sum(1) / 2)
    observables = 4 * unpack_hermitian(head.measurement.weight.view(3, 4, 4)) + head.measurement.bias[
        :, None, None
    ] * torch.eye(4)
    expected = torch.einsum("bi,cij,bj->bc", eigenvectors[..., 0].conj(), observables, eigenvectors[..., 0]).real
    for requires_grad in (True, False):
        with torch.set_grad_enabled(requires_grad):
            torch.testing.assert_close(head(features)[:2], (expected, eigenvalues[:, 1] - eigenvalues[:, 0]))


@given(st.integers(2, 16), st.sampled_from([1, 2, 50]), st.sampled_from([1e-6, 1.0, 1e6]))
def test_eigensolver_matches_eigh_and_preserves_input(dimension, batch_size, scale):
    packed = scale * torch.randn(batch_size, dimension, dimension)
    original = packed.clone()
    (state, gap), (expected_state, expected_gap) = compute_ground_state(packed), compute_reference_ground_state(packed)
    torch.testing.assert_close(gap.double(), expected_gap, rtol=0, atol=1e-5 * scale * dimension)
    torch.testing.assert_close(state.double(), expected_state, rtol=0, atol=2e-4)
    assert torch.equal(packed, original)


def test_eigensolver_handles_diagonal_and_block_diagonal_matrices():
    packed = torch.stack([torch.diag(torch.tensor([2.0, -1, 0, 5])), torch.block_diag(*torch.randn(2, 2, 2))])
    torch.testing.assert_close(
        compute_ground_state(packed), compute_reference_ground_state(packed), check_dtype=False, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("eigenvalues", [[0, 0, 1, 2], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 1]])
def test_degenerate_spectrum_gives_ground_state_and_finite_gradient(eigenvalues):
    for requires_grad in (False, True):
        packed = sample_hamiltonians(eigenvalues).float().requires_grad_(requires_grad)
        state, gap = compute_ground_state(packed)
        torch.testing.assert_close((state * packed).sum((1, 2)), torch.full((20,), float(eigenvalues[0])))
        torch.testing.assert_close(gap, torch.full((20,), float(eigenvalues[1] - eigenvalues[0])))
    ((state * torch.randn(4, 4)).sum() + gap.sum()).backward()
    assert packed.grad.abs().max() < 1e4


def test_gradients_match_finite_differences():
    features, operators = torch.randn(3, 4).double().requires_grad_(), torch.randn(4, 5, 5).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *inputs: compute_ground_state(build_error_hamiltonian(*inputs)), (features, operators)
    )


def test_state_gradient_with_degenerate_excited_states():
    assert torch.autograd.gradcheck(
        lambda h: compute_ground_state(h)[0], sample_hamiltonians([0, 2, 2, 2])[:2].requires_grad_()
    )


def test_hamiltonian_grad_sample_matches_autograd():
    features, operators, output_grad = torch.randn(3, 4), torch.randn(4, 5, 5, requires_grad=True), torch.randn(3, 5, 5)
    totals = (build_error_hamiltonian(features, operators) * output_grad).sum((1, 2))
    expected = torch.stack([torch.autograd.grad(total, operators, retain_graph=True)[0] for total in totals])
    torch.testing.assert_close(compute_hamiltonian_grad_sample(features, operators, output_grad), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_nonfinite_matrix_affects_only_its_row(requires_grad):
    packed = torch.randn(3, 4, 4)
    packed[1, 0, 0] = torch.nan
    state, _ = compute_ground_state(packed.requires_grad_(requires_grad))
    assert state.isfinite().all((1, 2)).tolist() == [True, False, True]


def test_density_matrix_is_invariant_to_global_phase():
    state = torch.randn(4, dtype=torch.complex64)
    torch.testing.assert_close(compute_density_matrix(1j * state), pack_hermitian(torch.outer(state, state.conj())))
