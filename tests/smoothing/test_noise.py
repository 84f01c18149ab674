"""The noise is Gaussian, unclipped, independent of global seeds, and never reused."""

import functools
import random

import numpy as np
import pytest
import torch
from scipy import stats

from qstrong import Smoothed
from qstrong.smoothing.noise import NoisePurpose, NoiseStream, apply_box_muller
from tests.smoothing.models import RecordingModel


@functools.cache
def draw_normals(device):
    return NoiseStream(0, NoisePurpose.CERTIFICATION, torch.device(device)).draw_normal((20_000_000,)).cpu()


@pytest.fixture
def normals(device):
    return draw_normals(device)


def test_noise_is_standard_normal(normals):
    assert normals.dtype == torch.float32
    for half in (normals[:500_000], normals[-500_000:]):
        assert stats.kstest(half.numpy(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("threshold", [2, 3, 4, 4.5, 5])
@pytest.mark.parametrize("sign", [1, -1])
def test_tail_probabilities_are_gaussian(normals, threshold, sign):
    actual = int((sign * normals > threshold).sum())
    assert stats.binomtest(actual, len(normals), stats.norm.sf(threshold)).pvalue > 1e-3


def test_box_muller_is_exact_and_finite_for_extreme_integers():
    integers = np.array([0, -1, 1, 5, 1000, 2**31 - 1, -(2**31)], dtype=np.int32)
    magnitudes = apply_box_muller(torch.tensor(np.stack([integers, integers[::-1]]))).norm(dim=0)
    np.testing.assert_allclose(magnitudes, np.sqrt(-2 * np.log(abs(integers + 0.5) / 2**31)), atol=1e-4)
    assert magnitudes[0] > 6.6


@pytest.mark.parametrize("lag", [1, 2, 3, 784, 10_000_000])
def test_lagged_values_and_box_muller_pairs_are_independent(normals, lag):
    edges = torch.tensor(stats.norm.ppf(np.linspace(0, 1, 17)[1:-1]), dtype=torch.float32)
    first, second = (torch.bucketize(normals[offset : offset + 2_000_000], edges) for offset in (0, lag))
    assert stats.chi2_contingency((16 * first + second).bincount().view(16, 16)).pvalue > 1e-3


@pytest.mark.parametrize("radii", [None, [0, 2.0]])
def test_no_sample_is_reused_across_selection_batches_and_interim_analyses(radii, device):
    model = RecordingModel()
    smoothed, x = Smoothed(model, 1.0, batch_size=37), torch.tensor([[2.0, 0, 0]])
    samples = model.record_samples(lambda: smoothed.certify(x, n=5_000, radii=radii, seed=0))
    assert (
        len(samples) == len(samples.unique(dim=0)) >= smoothed.certify(x, n=5_000, radii=radii, seed=0).samples[0] > 200
    )


def test_calibration_and_certification_noise_differ_for_one_seed(device):
    model, x = RecordingModel(), torch.zeros(1, 4)
    smoothed = Smoothed(model, 1.0)
    calibration_samples = model.record_samples(
        lambda: smoothed.calibrate(x, [0], [0], levels=[1.0], sample_count=100, seed=0)
    )
    certification_samples = model.record_samples(lambda: smoothed.certify(x, n=400, seed=0))
    assert 100 <= len(calibration_samples) <= 128
    assert not np.isin(calibration_samples, certification_samples).any()


def test_streams_differ_between_purposes(device):
    values = torch.cat([NoiseStream(0, purpose, torch.device(device)).draw_normal((8,)) for purpose in NoisePurpose])
    assert len(values.unique()) == 8 * len(NoisePurpose)


def test_noise_neither_reads_nor_changes_global_generators(device):
    def record_last_batch(seed):
        for set_global_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_global_seed(0)
        model, state = RecordingModel(), torch.get_rng_state()
        Smoothed(model, 1.0).certify(torch.zeros(1, 4), n=100, seed=seed)
        assert torch.equal(state, torch.get_rng_state())
        return model.batches[-1]

    assert torch.equal(record_last_batch(seed=0), record_last_batch(seed=0))
    assert not torch.equal(record_last_batch(seed=None), record_last_batch(seed=None))


def test_seed_reproduces_the_noise_and_is_not_truncated_to_32_bits(device):
    def draw_noise(seed):
        return NoiseStream(seed, NoisePurpose.CERTIFICATION, torch.device(device)).draw_normal((3, 5))

    assert torch.equal(draw_noise(7), draw_noise(7))
    assert not torch.equal(draw_noise(7), draw_noise(7 + 2**32))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_model_receives_unclipped_float32_noise_with_std_sigma(precision, device):
    model = RecordingModel()
    smoothed = Smoothed(model, 0.25, precision=precision)
    samples = model.record_samples(lambda: smoothed.certify(torch.zeros(1, 1, 8, 8), n=10_000, seed=0))
    assert samples.dtype == torch.float32
    assert stats.kstest(samples.flatten(), stats.norm(0, 0.25).cdf).pvalue > 1e-3
    # The Kolmogorov–Smirnov test detects neither clipped tails nor 16-bit noise, which has at most 2¹⁶ distinct values.
    tail_count = int((samples.abs() > 4 * 0.25).sum())
    assert stats.binomtest(tail_count, samples.numel(), 2 * stats.norm.sf(4)).pvalue > 1e-3
    assert len(samples.unique()) > 0.9 * samples.numel()


def test_masked_features_are_not_perturbed(device):
    model = RecordingModel()
    smoothed = Smoothed(model, 1.0, mask=[True, False, False])
    samples = model.record_samples(lambda: smoothed.certify(torch.tensor([[0.0, 1e9, 0.5]]), n=100))
    assert samples[:, 0].std() > 0.5
    # Rounding would hide noise on the large feature, which checks only that the magnitude limit does not apply.
    assert (samples[:, 1:] == torch.tensor([1e9, 0.5])).all()


def test_batch_memory_is_independent_of_n_and_input_count():
    model, max_batch_bytes = RecordingModel(), []
    for input_count, n in [(2, 3_000), (2, 30_000), (300, 200)]:
        model.batches.clear()
        Smoothed(model, 1.0, device="cpu").certify(torch.ones(input_count, 3, 16, 16), n=n)
        max_batch_bytes.append(max(batch.nbytes for batch in model.batches))
    assert max(max_batch_bytes) < 2**23
