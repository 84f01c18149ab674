"""Certificates on a modeled quantum device."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, norm
from sklearn.datasets import make_blobs
from torch import nn

import qstrong
from qstrong import DeviceNoise, QStrongClassifier, Smoothed
from qstrong.estimators.inference import replace_device_noise
from qstrong.exceptions import InvalidDataError, InvalidParameterError, OutputConflictError, UnsupportedModelError
from qstrong.models.head import QuantumHead
from qstrong.quantum import channels, compute_density_matrix, unpack_hermitian
from qstrong.quantum.device import measure_device_logits
from qstrong.quantum.padding import pad_states
from qstrong.smoothing import BackboneHeadModel
from tests.smoothing.models import is_within_rate, needs_int8

SIGMA = 0.5
NOISE = DeviceNoise(depolarizing=0.15, dephasing=0.3, readout_error=0.1, shots=3)


@torch.no_grad()
def build_qubit_classifier(noise, **options):
    """The ground state is |0⟩ for a positive input and |1⟩ otherwise. The logits are 0 and ⟨Z⟩."""
    head, pauli_z = QuantumHead(1, 2, 2), torch.tensor([[1.0, 0], [0, -1]])
    head.hamiltonian.operators.copy_(pauli_z)
    head.measurement.weight.copy_(torch.stack([0 * pauli_z, pauli_z / 2]).flatten(1))
    head.measurement.bias.zero_()
    return replace_device_noise(Smoothed(BackboneHeadModel(nn.Identity(), head), SIGMA, **options), noise)


def compute_exact_bound(x):
    """Return σ·Φ⁻¹(p) of class 1 under `NOISE`. X and Y errors flip the qubit, and the majority of 3 shots decides."""
    channel_flip, readout_flip = 2 * NOISE.depolarizing / 3, NOISE.readout_error
    majority_flip = binom.sf(1, 3, channel_flip + readout_flip - 2 * channel_flip * readout_flip)
    return SIGMA * norm.ppf(majority_flip + (1 - 2 * majority_flip) * norm.cdf(x / SIGMA))


def test_radius_approaches_the_closed_form():
    x = np.array([0.3, 1.0, 5.0])
    certificates = build_qubit_classifier(NOISE).certify(x[:, None], n=50_000, seed=0)
    assert certificates.label.tolist() == [1, 1, 1]
    np.testing.assert_allclose(certificates.radius, compute_exact_bound(x) - 0.011, atol=0.011)


@pytest.mark.parametrize("radii", [None, [0, 0.4, 0.68]])
def test_false_certificate_rate_is_within_alpha(radii):
    # So far from the boundary, only the shots are random. Shots that samples shared would overdisperse the counts.
    radius = build_qubit_classifier(NOISE).certify(np.full((600, 1), 5.0), 300, 0.1, radii, seed=0).radius
    false_count = (radius > compute_exact_bound(5.0)).sum()
    assert false_count > 0 and is_within_rate(false_count, len(radius), 0.1)


def test_shots_follow_the_seed_and_are_otherwise_new():
    smoothed, x = build_qubit_classifier(NOISE), np.full((20, 1), 5.0)
    first, second, third, fourth = (smoothed.certify(x, 200, seed=seed).radius for seed in (0, 0, None, None))
    assert np.array_equal(first, second) and not np.array_equal(third, fourth)


def test_margin_gate_reads_the_measured_logits():
    # One shot gives a margin of exactly 1. Its expectation under this readout error is 0.2.
    smoothed = build_qubit_classifier(DeviceNoise(readout_error=0.4, shots=1), gap="margin")
    schedule = qstrong.GapSchedule((1.0, 0.5), kappa=2.0, beta=-1)
    assert schedule.passes_gate(torch.tensor([1.0, 0.2]), 0).tolist() == [True, False]
    assert smoothed.with_sigma(schedule).certify([[9.0]], n=20_000, seed=0).sigma == 1


@pytest.mark.parametrize("dimension", [4, 5])
def test_logits_equal_those_of_the_channels_applied_to_each_state(dimension):
    head, rng = QuantumHead(1, dimension, 3).double(), np.random.default_rng(0)
    density = compute_density_matrix(nn.functional.normalize(torch.randn(6, dimension, dtype=torch.complex128)))
    observables = head.build_qubit_observables().detach()
    states = channels.apply_depolarizing_channel(pad_states(unpack_hermitian(density)), 0.1)
    outcomes, probabilities = channels.measure_observables(
        channels.apply_dephasing_channel(states, 0.2), observables, 0.05
    )
    density[0, 0, 0] = torch.nan
    for shots, tolerance in ((None, 1e-12), (10**10, 1e-3)):
        actual = measure_device_logits(density, observables, DeviceNoise(0.1, 0.2, 0.05, shots), rng)
        assert actual[0].isnan().all()
        torch.testing.assert_close(actual[1:], (probabilities * outcomes).sum(2)[1:], atol=tolerance, rtol=0)


def test_log_resumes_only_on_the_same_device(tmp_path):
    path = tmp_path / "log.csv"
    build_qubit_classifier(NOISE).certify([[1.0]], n=100, output_path=path)
    assert pd.read_csv(path)["device_noise"].tolist() == [str(NOISE)]
    for other_noise in (None, DeviceNoise(shots=3)):
        with pytest.raises(OutputConflictError):
            build_qubit_classifier(other_noise).certify([[1.0]], n=100, output_path=path)


def test_hook_that_would_bypass_the_device_is_rejected():
    smoothed = build_qubit_classifier(NOISE)
    smoothed.certify([[1.0]], n=100)
    smoothed.model.register_forward_hook(lambda module, inputs, output: output)
    with pytest.raises(UnsupportedModelError, match="hooks"):
        smoothed.certify([[1.0]], n=100)


@pytest.mark.parametrize(
    "arguments", [{"depolarizing": 0.8}, {"dephasing": -0.1}, {"readout_error": np.nan}, {"shots": 0}, {"shots": 2.5}]
)
def test_invalid_noise_is_rejected(arguments):
    with pytest.raises(InvalidParameterError, match=next(iter(arguments))):
        DeviceNoise(**arguments)


@pytest.fixture(scope="module", params=["float32", pytest.param("int8", marks=needs_int8)])
def fitted(request):
    x, class_indices = make_blobs(180, centers=6 * np.eye(3), random_state=0)
    y = np.array(["u", "v", "w"])[class_indices]
    classifier = QStrongClassifier(epochs=20, sigma=0.25, precision=request.param, random_state=0)
    return classifier.fit(x[:120], y[:120]), x[120:], y[120:]


def test_calibrated_classifier_saves_and_names_its_device(fitted, tmp_path):
    classifier, x, y = fitted
    noise = DeviceNoise(np.float32(0.25), readout_error=0.2, shots=np.int64(2))
    on_device = classifier.calibrate_for_device(x[:40], y[:40], noise)
    on_device.save(tmp_path)
    loaded = qstrong.load(tmp_path)
    expected, actual, noiseless = (item.certify(x[40:], n=500, seed=0) for item in (on_device, loaded, classifier))
    assert np.array_equal(actual.radius, expected.radius) and actual.device_noise == str(noise)
    assert (loaded.device_noise_, classifier.device_noise_, noiseless.device_noise) == (noise, None, None)
    assert loaded.smoothed_.calibration == on_device.smoothed_.calibration
    assert json.loads((tmp_path / "model.json").read_text())["smoothing"]["device_noise"]["shots"] == 2
    assert (actual.radius / actual.sigma).mean() < 0.7 * (noiseless.radius / noiseless.sigma).mean()
    assert np.array_equal(loaded.predict_proba(x), classifier.predict_proba(x))


def test_calibration_samples_under_the_noise(fitted):
    classifier, x, y = fitted
    ideal, erasing = (
        classifier.calibrate_for_device(x, y, noise).smoothed_.calibration.accuracy
        for noise in (DeviceNoise(), DeviceNoise(depolarizing=0.75))
    )
    assert erasing <= 1 / 3 + 1e-6 and ideal > 0.6


def test_invalid_calibration_arguments_are_rejected(fitted):
    classifier, x, y = fitted
    with pytest.raises(InvalidParameterError, match="must be a DeviceNoise"):
        classifier.calibrate_for_device(x, y, {"shots": 10})
    with pytest.raises(InvalidDataError, match="only labels from classes_"):
        classifier.calibrate_for_device(x, np.zeros(len(x)), NOISE)
    with pytest.raises(InvalidDataError, match="one label for each"):
        classifier.calibrate_for_device(x, y[1:], NOISE)
