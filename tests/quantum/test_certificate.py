import numpy as np
import pytest
import torch

from qstrong.estimators.hamiltonian import _ROUNDING_EPSILON_COUNT
from qstrong.quantum import pack_hermitian, unpack_hermitian, widths
from qstrong.quantum.eigensolver import solve_ground_state
from qstrong.quantum.padding import pad_hamiltonians


def sample_hermitian_matrices(count, dimension):
    return unpack_hermitian(torch.randn(count, dimension, dimension, dtype=torch.float64))


def sample_margins(row_count, class_count):
    class_indices = torch.randint(class_count, (row_count,))
    margins = 30 * torch.rand(row_count, class_count, dtype=torch.float64)
    return margins.scatter(1, class_indices[:, None], torch.inf), class_indices


@pytest.mark.parametrize("spread", [1, 1e-9], ids=["distinct observables", "nearly equal observables"])
def test_pruned_ratios_match_exhaustive_search_for_every_cache_state(spread):
    observables = sample_hermitian_matrices(1, 4) + spread * sample_hermitian_matrices(30, 4)
    exact_widths = np.ptp(np.linalg.eigvalsh((observables[:, None] - observables).numpy()), axis=-1)
    pairwise_widths = widths.PairwiseWidths(observables)
    for row_count in (1, 0, 5, 300, 300):
        margins, class_indices = sample_margins(row_count, 30)
        margins *= spread
        expected = (margins / torch.from_numpy(exact_widths)[class_indices]).amin(1).clamp_max(0.3)
        torch.testing.assert_close(
            pairwise_widths.compute_min_ratios(margins, class_indices, 0.3), expected, rtol=1e-12, atol=0
        )


def test_few_widths_are_computed_and_none_twice(monkeypatch):
    pair_counts = []

    def record_eigenvalues(matrices):
        pair_counts.append(len(matrices))
        return torch.linalg.eigvalsh(matrices)

    monkeypatch.setattr(widths, "compute_eigenvalues", record_eigenvalues)
    pairwise_widths, arguments = widths.PairwiseWidths(sample_hermitian_matrices(200, 8)), sample_margins(50, 200)
    pairwise_widths.compute_min_ratios(*arguments, 0.7)
    first_call_count = sum(pair_counts)
    assert 0 < first_call_count < 3 * 50
    pairwise_widths.compute_min_ratios(*arguments, 0.7)
    assert sum(pair_counts) == first_call_count


@pytest.mark.parametrize("dimension", [2, 8, 10])
@pytest.mark.parametrize("offset", [-20, 20])
def test_padding_repeats_the_largest_eigenvalue(dimension, offset):
    hamiltonians = sample_hermitian_matrices(3, dimension) + offset * torch.eye(dimension)
    padded, eigenvalues = pad_hamiltonians(hamiltonians), np.linalg.eigvalsh(hamiltonians.numpy())
    expected = np.pad(eigenvalues, [(0, 0), (0, 6 if dimension == 10 else 0)], mode="edge")
    np.testing.assert_allclose(np.linalg.eigvalsh(padded.numpy()), expected)
    assert torch.equal(padded[:, :dimension, :dimension], hamiltonians)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dimension", [4, 10, 16])
def test_eigensolver_backward_error_is_within_the_rounding_allowance(dimension, dtype):
    """Gaps range from 1 to below ε, and the eigenvectors from dense to nearly the standard basis."""
    count, epsilon = 600, torch.finfo(dtype).eps
    energies = torch.rand(count, dimension, dtype=torch.float64).sort().values
    energies[:, 1] = energies[:, 0] + (epsilon / 10) ** torch.rand(count, dtype=torch.float64)
    generators = sample_hermitian_matrices(count, dimension) * 10 ** (-20 * torch.rand(count, 1, 1) ** 3)
    bases = torch.matrix_exp(1j * generators)[:, torch.randperm(dimension)]
    packed = pack_hermitian((bases * energies[:, None]) @ bases.mH).to(dtype)
    states, gaps = solve_ground_state(packed)

    hamiltonians, states = unpack_hermitian(packed.double()), states.to(torch.complex128)[..., None]
    eigenvalues = torch.linalg.eigvalsh(hamiltonians)
    residuals = torch.linalg.matrix_norm(hamiltonians @ states - eigenvalues[:, :1, None] * states)
    gap_errors = (gaps - eigenvalues.diff()[:, 0]).abs()
    allowances = _ROUNDING_EPSILON_COUNT * epsilon * torch.linalg.matrix_norm(hamiltonians)
    # The radius changes by at most the residual plus half of the gap's error. Half of the allowance is a safety margin.
    assert ((residuals + gap_errors / 2) / allowances).max() < 0.5
