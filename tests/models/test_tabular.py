import numpy as np
import pytest
import torch

from qstrong import GapSchedule, QStrongClassifier, Smoothed
from qstrong.exceptions import InvalidParameterError
from qstrong.models import QStrongNetwork
from qstrong.models.tabular import TableEmbedding

IS_PERTURBED = np.array([True, True, False, False])


def generate_rows(row_count=2_000):
    """Return a normal, a sparse, an unperturbed continuous and an indicator column."""
    rng = np.random.default_rng(0)
    normal, uniform = rng.normal(size=(2, row_count)), rng.random((2, row_count))
    return np.column_stack([normal[0], normal[1] * (uniform[0] < 0.1), *uniform[:1], uniform[1] < 0.3]).astype("f")


def fit_embedding(rows):
    embedding = TableEmbedding(4)
    embedding.fit(rows, np.ones(4, np.float32), IS_PERTURBED)
    return embedding


def get_bin_mask(embedding, column):
    return (embedding.bin_columns == column) & (embedding.bin_weights > 0)


def test_bins_interpolate_between_quantiles_at_zero_noise():
    rows = generate_rows()
    embedding = fit_embedding(rows)
    is_selected = get_bin_mask(embedding, 0)
    bins = embedding(torch.from_numpy(rows), 0.0)[:, 4:-3] / embedding.bin_weights
    np.testing.assert_allclose(bins[:, is_selected].mean(1) + 0.5, rows[:, 0].argsort().argsort() / 2_000, atol=0.03)


def test_sparse_column_has_distinct_bins_and_an_indicator_has_none():
    embedding = fit_embedding(generate_rows())
    assert get_bin_mask(embedding, 1).sum() > 10 and not get_bin_mask(embedding, 3).any()


def test_only_the_bins_of_perturbed_columns_widen_with_sigma():
    embedding, x = fit_embedding(generate_rows()), torch.from_numpy(generate_rows(50))
    is_changed = (embedding(x, 0.0) != embedding(x, 1.0)).any(0)[4:-3]
    assert is_changed.equal(get_bin_mask(embedding, 0) | get_bin_mask(embedding, 1))


def test_sigma_per_row_equals_a_float_sigma():
    embedding, x = fit_embedding(generate_rows()), torch.from_numpy(generate_rows(2))
    expected = torch.cat([embedding(x[:1], 0.0), embedding(x[1:], 0.5)])
    torch.testing.assert_close(embedding(x, torch.tensor([[0.0], [0.5]])), expected)


def test_embedding_does_not_depend_on_the_units():
    rows = generate_rows()
    expected = fit_embedding(rows)(torch.from_numpy(rows), 0.5)
    torch.testing.assert_close(fit_embedding(64 * rows)(torch.from_numpy(64 * rows), 32.0), expected)


def test_bin_edges_disclose_no_training_value():
    rows = generate_rows(60)
    embedding = fit_embedding(rows)
    is_selected = get_bin_mask(embedding, 0)
    edges = (embedding.bin_centers + embedding.bin_widths / 2)[is_selected].numpy()
    assert np.abs(edges[:, None] - rows[:, 0]).min() > 1e-5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="The fused CPU kernels need oneDNN.")
def test_fused_backend_matches_the_eager_one_at_each_level():
    rows = generate_rows(400)
    network = QStrongClassifier(sigma=(1, 0.05), epochs=10, random_state=0).fit(rows, rows[:, 0] > 1).network_
    schedule, x = GapSchedule((1, 0.05), 1, 0, (0.99,)), torch.tensor([[-3.0, 0, 0, 0], [0.3, 0, 0, 0]])
    smoothed = Smoothed(network, schedule, pass_sigma=True, device="cpu")
    reference = Smoothed(lambda batch, sigma: network(batch, sigma), schedule, pass_sigma=True, device="cpu")
    smoothed.certify(x, n=100_000, seed=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profiler:
        actual = smoothed.certify(x, n=100_000, seed=0)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profiler.key_averages()}
    expected = reference.certify(x, n=100_000, seed=0)
    assert actual.sigma.tolist() == expected.sigma.tolist() == [1, 0.05]
    np.testing.assert_allclose(actual.radius, expected.radius, rtol=0.1)


def test_tabular_backbone_rejects_images():
    with pytest.raises(InvalidParameterError, match="takes a table"):
        QStrongNetwork.from_backbone("tabular", (1, 8, 8), 2)
