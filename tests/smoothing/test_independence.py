"""Noise is independent between inputs: within a call, between calls with one seed, and in calibration."""

import numpy as np
import pytest
import torch
from scipy import stats

from qstrong import GapSchedule, Smoothed
from qstrong.smoothing.bounds import compute_clopper_pearson_lower
from tests.smoothing.models import RecordingModel, build_linear_model, is_within_rate

pytestmark = pytest.mark.usefixtures("device")


def record_noise_directions(model, call):
    """Return the sampled noise as unit vectors, which do not depend on σ. The inputs must be 0 after column 0."""
    call()
    model.batches.clear()
    call()
    noise = torch.cat(model.batches)[:, 1:].double()
    return noise / noise.norm(dim=1, keepdim=True)


def count_repeated_samples(directions):
    """Count the samples whose noise direction equals that of an earlier sample."""
    return len(directions) - len((directions * 1e4).round().unique(dim=0))


def build_inputs(input_count):
    inputs = torch.zeros(input_count, 6)
    inputs[:, 0] = torch.linspace(0, 2, input_count)
    return inputs


@pytest.fixture
def skip_validation(monkeypatch):
    """Model validation adds one fixed noise vector to every input. Its outputs are never counted."""
    monkeypatch.setattr("qstrong.smoothing.backend_selection.BackendSelector.verify_backend", lambda self, inputs: None)


@pytest.mark.usefixtures("skip_validation")
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("radii", [None, [0, 0.5, 1.0]])
@pytest.mark.parametrize("sigma", [1.0, GapSchedule((1.0, 0.5, 0.25), kappa=1e-9, beta=0)])
def test_no_noise_repeats_across_inputs_groups_interim_analyses_and_levels(sigma, radii, seed, monkeypatch):
    monkeypatch.setattr("qstrong.smoothing.certification.choose_group_size", lambda model, sample_count: 4)
    model = RecordingModel()
    smoothed = Smoothed(model.forward, sigma, batch_size=97)
    directions = record_noise_directions(model, lambda: smoothed.certify(build_inputs(10), 500, radii=radii, seed=seed))
    assert len(directions) > 2_000
    assert count_repeated_samples(directions) == 0


@pytest.mark.usefixtures("skip_validation")
def test_no_noise_repeats_across_calls_with_one_seed_and_different_inputs():
    model = RecordingModel()
    smoothed = Smoothed(model.forward, 1.0)
    batches = build_inputs(6).split(2)
    directions = record_noise_directions(model, lambda: [smoothed.certify(batch, 200, seed=0) for batch in batches])
    assert len(directions) > 1_200
    assert count_repeated_samples(directions) == 0


@pytest.mark.usefixtures("skip_validation")
def test_no_noise_repeats_in_calibration():
    model = RecordingModel()
    smoothed = Smoothed(model.forward, 1.0)
    directions = record_noise_directions(
        model, lambda: smoothed.calibrate(build_inputs(8), [1] * 8, [0], levels=[1.0, 0.5], sample_count=64, seed=0)
    )
    assert len(directions) == 8 * 64 * 2
    assert count_repeated_samples(directions) == 0


def test_certified_accuracy_varies_between_runs_as_for_independent_inputs():
    inputs, labels = torch.linspace(0.3, 0.5, 500)[:, None], np.ones(500, dtype=int)
    smoothed = Smoothed(build_linear_model([1.0]), 1.0)
    accuracies = np.array([smoothed.certify(inputs, n=100, seed=seed).accuracy(labels)[0] for seed in range(40)])
    # An input is certified if the 25 selection samples choose class 1, and enough of the 100 samples agree.
    min_count = np.argmax(compute_clopper_pearson_lower(np.arange(101), 100, 0.001) > 0.5)
    class_probability = stats.norm.cdf(inputs[:, 0].numpy())
    certified = stats.binom.sf(12, 25, class_probability) * stats.binom.sf(min_count - 1, 100, class_probability)
    expected_std = np.sqrt((certified * (1 - certified)).sum()) / 500
    assert accuracies.mean() == pytest.approx(certified.mean(), abs=0.02)
    assert 0.6 * expected_std < accuracies.std(ddof=1) < 1.5 * expected_std


def test_false_certificates_do_not_coincide_within_a_call():
    smoothed, inputs = Smoothed(build_linear_model([1.0]), 1.0), torch.full((400, 1), 0.5)
    false_counts = [(smoothed.certify(inputs, n=100, alpha=0.1, seed=seed).radius > 0.5).sum() for seed in range(30)]
    assert min(false_counts) > 0
    assert is_within_rate(max(false_counts), 400, 0.1)
