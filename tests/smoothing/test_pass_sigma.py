"""Base classifiers that take the noise level: every path runs each level with its own σ, and validates it."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing import BackboneHeadModel
from qstrong.smoothing.backends import EagerBackend, FusedBackend
from tests.smoothing.models import ShiftedBoundaryModel, build_linear_model

pytestmark = pytest.mark.usefixtures("device")

# No gate rejects a sample, so with a boundary at 4σ the first level predicts outside 4 ± Φ⁻¹(0.9).
SCHEDULE = GapSchedule((1.0, 0.5), kappa=1, beta=0, thresholds=(0.9,))


class ShiftLayer(nn.Module):
    """Applies a linear layer to x − `shift`."""

    def __init__(self):
        super().__init__()
        self.linear_layer, self.shift = build_linear_model([1.0]), 0.0

    def forward(self, x):
        return self.linear_layer(x - self.shift)


class AttributeSigmaModel(nn.Module):
    """An untraceable `ShiftedBoundaryModel`, which passes σ to a traceable submodule through an attribute."""

    def __init__(self):
        super().__init__()
        self.layer = ShiftLayer()

    def forward(self, x, sigma):
        self.layer.shift = 4 * sigma
        return self.layer(x) if x.sum() == x.sum() else None


class HookSigmaModel(nn.Module):
    """A traceable `ShiftedBoundaryModel`, which passes σ to a hook through an attribute."""

    def __init__(self):
        super().__init__()
        self.first_layer, self.last_layer, self.shift = nn.Linear(1, 1, bias=False), build_linear_model([1.0]), 0.0
        nn.init.ones_(self.first_layer.weight)
        self.first_layer.register_forward_hook(lambda module, inputs, output: output - self.shift)

    def forward(self, x, sigma):
        self.shift = 4 * sigma
        return self.last_layer(self.first_layer(x))


def get_backend_types(smoothed):
    return [type(smoothed._prepared_model.get_backend(sigma)) for sigma in smoothed.schedule.levels]


def assert_certifies_the_shifted_boundaries(smoothed):
    certificates = smoothed.certify([[2.0], [3.0], [1.0]], n=20_000, seed=0)
    assert certificates.label.tolist() == [0, 1, 0]
    assert certificates.sigma.tolist() == [1, 0.5, 1]
    np.testing.assert_allclose(certificates.radius, np.array([0.718, 0.282, 1.718]) - 0.15, atol=0.15)


@pytest.mark.parametrize(
    ("build_model", "backend_type"),
    [
        (ShiftedBoundaryModel, FusedBackend),
        (AttributeSigmaModel, FusedBackend),
        (HookSigmaModel, FusedBackend),
        (lambda: BackboneHeadModel(ShiftedBoundaryModel(), nn.Identity(), reads_sigma=True), FusedBackend),
        (lambda: lambda x, sigma: torch.cat([4 * sigma - x, x - 4 * sigma], 1), EagerBackend),
    ],
    ids=["traceable", "attribute", "hook", "backbone and head", "function"],
)
def test_model_receives_the_sigma_of_each_level(build_model, backend_type):
    smoothed = Smoothed(build_model(), SCHEDULE, pass_sigma=True)
    assert_certifies_the_shifted_boundaries(smoothed)
    assert get_backend_types(smoothed) == [backend_type] * 2


def test_sigma_is_a_python_float_that_matches_the_noise():
    calls = []

    def model(x, sigma):
        calls.append((x, sigma))
        return torch.cat([-x, x], 1)

    smoothed, x = Smoothed(model, GapSchedule(np.array([2, 1], np.float32)), pass_sigma=True), torch.zeros(1, 1)
    smoothed.certify(x, n=10)
    for call, expected_sigmas in [
        (lambda: smoothed.certify(x, n=2_000, seed=0), {2, 1}),
        (lambda: smoothed.sample_class_counts(x.repeat(2, 1), [1, 0.3], 2_000), {1, 0.3}),
        (lambda: smoothed.calibrate(x, [0], [0], levels=[4, 0.5], sample_count=2_000), {4, 0.5}),
    ]:
        calls.clear()
        call()
        assert {type(sigma) for _, sigma in calls} == {float}
        sampling_calls = [(batch, sigma) for batch, sigma in calls if 100 <= len(batch) <= 2_048]
        assert {sigma for _, sigma in sampling_calls} == expected_sigmas
        assert all(0.7 < batch.std() / sigma < 1.3 for batch, sigma in sampling_calls)


def test_cached_levels_are_not_reused_for_other_levels():
    smoothed = Smoothed(ShiftedBoundaryModel(), SCHEDULE, pass_sigma=True)
    calibrated = smoothed.calibrate([[0.0], [2.0]], [0, 1], [0], levels=[2.0, 0.25], seed=0)
    assert calibrated.pass_sigma and calibrated.predict([[0.5], [1.5]]).tolist() == [0, 1]
    assert_certifies_the_shifted_boundaries(smoothed)
    assert_certifies_the_shifted_boundaries(pickle.loads(pickle.dumps(smoothed)))


def test_level_that_fails_the_equivalence_check_falls_back_alone():
    class MistracedModel(ShiftedBoundaryModel):
        def forward(self, x, sigma):
            is_traced = not isinstance(x, torch.Tensor)
            return super().forward(x.clamp_min(2) if is_traced and sigma == 0.5 else x, sigma)

    smoothed = Smoothed(MistracedModel(), SCHEDULE, pass_sigma=True)
    assert_certifies_the_shifted_boundaries(smoothed)
    assert get_backend_types(smoothed) == [FusedBackend, EagerBackend]


@pytest.mark.parametrize("reads_sigma", [True, False])
def test_split_model_equals_its_forward_pass_with_the_default_sigma(reads_sigma):
    backbone = ShiftedBoundaryModel() if reads_sigma else build_linear_model([1.0])
    model, x = BackboneHeadModel(backbone, nn.Identity(), reads_sigma), torch.tensor([[-1.0], [1.0]])
    smoothed = Smoothed(model, 0.5, pass_sigma=not reads_sigma)
    assert smoothed.predict(x, seed=0).tolist() == model(x).argmax(1).tolist() == [0, 1]


def test_model_that_overrides_compute_features_is_not_split():
    class NegatedModel(BackboneHeadModel):
        def compute_features(self, x, sigma=0.0):
            return -super().compute_features(x, sigma)

    assert Smoothed(NegatedModel(build_linear_model([1.0]), nn.Identity()), 0.5).predict([[2.0]]) == 0


@pytest.mark.parametrize("invalid_sigma", [1.0, 0.5, 0.25])
@pytest.mark.parametrize(
    ("invalid_model", "message"),
    [
        (F.dropout, "different outputs for the same input"),
        (lambda x: x - x.mean(0), "depends on the other rows"),
        (lambda x: x / 255 if x.max() > 20 else x, "depends on the other rows"),  # Only at the second input.
        (lambda x: F.pad(x, (0, 1)), "same number of classes"),
        (lambda x: nn.BatchNorm1d(2)(x), "is in training mode"),
    ],
)
def test_model_is_validated_at_every_level(invalid_model, message, invalid_sigma):
    def model(x, sigma):
        return invalid_model(x) if sigma == invalid_sigma else x

    with pytest.raises(UnsupportedModelError, match=message):
        Smoothed(model, GapSchedule((1.0, 0.5, 0.25)), pass_sigma=True).certify([[0.0, 0.0], [40.0, 0.0]], n=100)


def test_model_that_uses_the_sigma_of_the_previous_call_is_rejected():
    sigmas = [1.0]

    def model(x, sigma):
        sigmas.append(sigma)
        return x + sigmas[-2]

    with pytest.raises(UnsupportedModelError, match="different outputs for the same input"):
        Smoothed(model, SCHEDULE, pass_sigma=True).certify(torch.zeros(1, 2), n=100)


def test_model_that_stores_sigma_in_a_buffer_is_rejected():
    class BufferSigmaModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sigma", torch.tensor(0.5))

        def forward(self, x, sigma):
            return x + self.sigma.fill_(sigma)

    with pytest.raises(UnsupportedModelError, match="changes its own weights or buffers"):
        Smoothed(BufferSigmaModel(), SCHEDULE, pass_sigma=True).certify(torch.zeros(1, 2), n=100)


@pytest.mark.parametrize(
    ("model", "pass_sigma", "message"),
    [
        (nn.Linear(2, 2), True, r"calls model\(x, sigma\), but the model's parameters are \(input\)"),
        (lambda x: x, True, r"parameters are \(x\)"),
        (lambda *arguments: torch.neg(*arguments), True, "the float 0.5 as its second argument"),
        (lambda x, sigma: x * sigma.view(-1, 1), True, "the float 0.5 as its second argument"),
        (lambda x, noise_level: x, False, "'noise_level'. If that is the noise level, set pass_sigma=True"),
    ],
)
def test_parameters_that_contradict_pass_sigma_are_reported(model, pass_sigma, message):
    with pytest.raises(UnsupportedModelError, match=message):
        Smoothed(model, 0.5, pass_sigma=pass_sigma).certify(torch.zeros(1, 2), n=100)
