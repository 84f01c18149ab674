import pytest
import torch

from qstrong import GapSchedule, Smoothed
from qstrong.models import QStrongNetwork
from qstrong.quantum import (
    build_error_hamiltonian,
    compute_ground_state,
    compute_metric_eigenvalues,
    compute_metric_gap,
    compute_quantum_metric,
)


def test_metric_is_jacobian_of_expectation_values():
    operators, features = torch.randn(5, 4, 4).double(), torch.randn(3, 5).double()

    def compute_expectations(a):
        return compute_ground_state(build_error_hamiltonian(a, operators))[0].flatten(1) @ operators.flatten(1).T

    steps = 1e-6 * torch.eye(5).double()
    jacobian = (
        torch.stack(
            [compute_expectations(features + step) - compute_expectations(features - step) for step in steps], 2
        )
        / 2e-6
    )
    hamiltonian = build_error_hamiltonian(features, operators)
    torch.testing.assert_close(compute_quantum_metric(hamiltonian, operators), jacobian, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(compute_metric_gap(hamiltonian, operators), 1 / torch.einsum("bkk->b", jacobian))


def test_metric_is_finite_for_degenerate_eigenvalues():
    assert compute_quantum_metric(torch.zeros(2, 4, 4), torch.randn(3, 4, 4)).isfinite().all()


def test_gap_schedule_uses_metric_gap():
    network, x = QStrongNetwork.from_backbone("mlp", (3,), 2).eval(), torch.randn(6, 3)
    with torch.no_grad():
        gaps = network(x).metric_gap()
    # The noise is negligible, so the first level predicts if and only if the clean input's gap exceeds `threshold`.
    threshold = float(gaps.sort().values[2:4].mean())
    schedule = GapSchedule((2e-3, 1e-3), kappa=2e-3 / threshold, beta=-1)
    certificates = Smoothed(network, schedule, gap="metric").certify(x, n=200)
    assert (certificates.sigma == 2e-3).tolist() == (gaps > threshold).tolist()
    with pytest.raises(ValueError, match="metric_gap"):
        Smoothed(torch.nn.Linear(3, 2), schedule, gap="metric").certify(x, n=200)


@pytest.mark.parametrize("feature_count", [3, 9])
def test_metric_eigenvalues_match_eigvalsh(feature_count):
    operators = torch.randn(feature_count, 4, 4, dtype=torch.float64)
    hamiltonian = build_error_hamiltonian(torch.randn(5, feature_count, dtype=torch.float64), operators)
    expected = torch.linalg.eigvalsh(compute_quantum_metric(hamiltonian, operators))[:, -6:]
    torch.testing.assert_close(compute_metric_eigenvalues(hamiltonian, operators), expected)
