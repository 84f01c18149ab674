"""Eigendecompositions stay below cuSOLVER's limit on the batch size."""

import pytest
import torch

from qstrong.quantum import (
    channels,
    compute_ground_state,
    compute_metric_eigenvalues,
    compute_metric_gap,
    unpack_hermitian,
)

MATRIX_COUNT = 40_000
CALLS = {
    "metric gap": compute_metric_gap,
    "metric eigenvalues": compute_metric_eigenvalues,
    "differentiable gap": lambda packed, operators: compute_ground_state(packed.clone().requires_grad_())[1],
    "measurement": lambda packed, operators: channels.measure_observables(
        unpack_hermitian(operators), unpack_hermitian(packed)
    )[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_large_batches_are_solved_in_chunks(name, device, monkeypatch):
    packed, operators = torch.randn(MATRIX_COUNT, 2, 2).double(), torch.randn(3, 2, 2).double()
    indices = torch.arange(0, MATRIX_COUNT, 999)
    expected = CALLS[name](packed[indices], operators)
    batch_sizes = []

    def record_batch_size(solve):
        return lambda matrices: batch_sizes.append(len(matrices)) or solve(matrices)

    for solver_name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(torch.linalg, solver_name, record_batch_size(getattr(torch.linalg, solver_name)))
    actual = CALLS[name](packed.to(device), operators.to(device))
    assert len(actual) == MATRIX_COUNT
    assert 0 < max(batch_sizes) < 16_384
    torch.testing.assert_close(actual.cpu()[indices], expected)
