"""Certificates of base classifiers whose smoothed classifier has a closed form."""

import functools

import numpy as np
import pytest
import torch
from scipy.stats import norm

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import InvalidDataError
from tests.smoothing.models import (
    PiecewiseConstantModel,
    RecordingModel,
    build_linear_model,
    build_model_with_probabilities,
    draw_piecewise_constant_model,
    has_counterexample,
    is_within_rate,
    predict_cascade,
)

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_linear_model_radius_approaches_the_distance_to_the_boundary(precision):
    x = torch.tensor([[0.3, 0.4], [-0.6, 0.1], [0.1, -0.2]])
    distance = (x @ torch.tensor([0.6, 0.8])).numpy()
    smoothed = Smoothed(build_linear_model([3.0, 4.0]), 0.5, precision=precision)
    small_sample, large_sample = (smoothed.certify(x, n=n, seed=0) for n in (2_000, 500_000))
    assert large_sample.label.tolist() == [1, 0, 0]
    assert (small_sample.radius < large_sample.radius).all()
    np.testing.assert_allclose(large_sample.radius, abs(distance) - 0.003, atol=0.003)


@pytest.mark.parametrize("radii", [None, [0, 0.25, 0.5]])
def test_linear_model_false_certificate_rate_is_within_alpha(radii):
    smoothed, x = Smoothed(build_linear_model([1.0]), 0.5), torch.full((600, 1), 0.2499)
    radius = smoothed.certify(x, n=500, alpha=0.1, radii=radii, seed=0).radius
    assert (radius > 0.2499).sum() > 0
    assert is_within_rate((radius > 0.2499).sum(), len(radius), 0.1)


def test_input_on_the_boundary_is_certified_at_a_rate_within_alpha():
    smoothed = Smoothed(build_linear_model([1.0]), 1.0)
    results = [smoothed.certify(torch.zeros(1, 1), n=200, alpha=0.1, seed=seed) for seed in range(400)]
    assert is_within_rate(sum(not result.abstained[0] for result in results), len(results), 0.1)
    assert all((result.label[0] == -1) == (result.radius[0] == 0) for result in results)


def test_plurality_class_is_certified_by_the_margin_bound():
    certificates = Smoothed(build_model_with_probabilities([0.45, 0.2, 0.2, 0.15]), 1.0).certify(
        torch.zeros(1, 1), seed=0
    )
    exact = (norm.ppf(0.45) - norm.ppf(0.2)) / 2
    assert certificates.label == 0
    assert exact - 0.03 < certificates.radius[0] < exact


@pytest.mark.parametrize("radii", [None, [0, 0.1, 0.3, 0.6]])
@pytest.mark.parametrize("beta", [-2, -1, 0, 1, 2])
def test_prediction_is_constant_within_the_certified_radius(beta, radii):
    rng = np.random.default_rng(beta + 2)
    x, levels_used, certified_count = np.linspace(-3, 3, 25), set(), 0
    for seed in range(8):
        model = draw_piecewise_constant_model(rng)
        schedule = GapSchedule((1.0, 0.5, 0.2), kappa=rng.uniform(0.4, 1.6), beta=beta)
        certificates = Smoothed(model, schedule).certify(x[:, None], n=10_000, alpha=1e-6, radii=radii, seed=seed)
        predict = functools.partial(model.predict_smoothed, schedule=schedule)
        for index in np.flatnonzero(~certificates.abstained):
            assert not has_counterexample(predict, x[index], certificates.label[index], certificates.radius[index])
        levels_used |= set(certificates.sigma)
        certified_count += (certificates.radius > 0.1).sum()
    assert certified_count > 100
    assert len(levels_used) == 3


@pytest.mark.parametrize("radii", [None, [0, 0.1, 0.3, 0.6]])
@pytest.mark.parametrize("pass_sigma", [False, True])
@pytest.mark.parametrize("thresholds", [(0.8, 0.7), (0.6, 0.75), (0.9, 0.5)])
def test_prediction_is_constant_within_the_certified_radius_with_thresholds(thresholds, pass_sigma, radii):
    rng, sigmas = np.random.default_rng(0), (1.0, 0.5, 0.2)
    x, levels_used, certified_count = np.linspace(-3, 3, 25), set(), 0
    for seed, beta in enumerate([0, 0, 0, 0, -1, 1]):
        model = draw_piecewise_constant_model(rng)
        models = {sigma: draw_piecewise_constant_model(rng) if pass_sigma else model for sigma in sigmas}
        schedule = GapSchedule(sigmas, kappa=rng.uniform(1, 1.6), beta=beta, thresholds=thresholds)
        base_classifier = (lambda batch, sigma, models=models: models[sigma](batch)) if pass_sigma else model
        smoothed = Smoothed(base_classifier, schedule, pass_sigma=pass_sigma)
        certificates = smoothed.certify(x[:, None], n=5_000, alpha=1e-6, radii=radii, seed=seed)
        predict = functools.partial(predict_cascade, models, schedule)
        for index in np.flatnonzero(~certificates.abstained):
            assert not has_counterexample(predict, x[index], certificates.label[index], certificates.radius[index])
        levels_used |= set(certificates.sigma)
        certified_count += (certificates.radius > 0.1).sum()
    assert certified_count > 90
    assert len(levels_used) == 3


def test_cascade_radius_approaches_the_distance_to_the_nearest_threshold_crossing():
    # The first level predicts 1 beyond Φ⁻¹(0.9) and 0 below its negative. The last level predicts 2 in between.
    def model(x, sigma):
        return torch.cat([-x, x, torch.full_like(x, -1 if sigma == 1 else 100)], 1)

    x, schedule = np.array([-2.5, -1.0, 0.2, 1.1, 1.5]), GapSchedule((1.0, 0.5), kappa=1, beta=0, thresholds=(0.9,))
    certificates = Smoothed(model, schedule, pass_sigma=True).certify(x[:, None], n=400_000, seed=0)
    assert certificates.label.tolist() == [0, 2, 2, 2, 1]
    np.testing.assert_allclose(certificates.radius, abs(abs(x) - norm.ppf(0.9)) - 0.02, atol=0.02)


def test_counterexample_search_refutes_theorem_3_of_the_paper():
    model = PiecewiseConstantModel(np.array([-1.0, 1.0]), np.array([1, 0, 1]), np.ones(3), class_count=2)

    def predict_with_input_dependent_sigma(points):
        sigmas = np.interp(abs(points), [0, 0.01], [0.4, 2.0])
        return model.compute_probabilities(points, sigmas[:, None]).argmax(1)

    p_a, p_b = model.compute_probabilities([0.0], 0.4)[0]
    theorem_radius = 0.4 / 2 * (norm.ppf(p_a) - norm.ppf(p_b))
    assert theorem_radius == pytest.approx(0.898, abs=1e-3)
    assert has_counterexample(predict_with_input_dependent_sigma, 0.0, 0, theorem_radius)
    assert not has_counterexample(
        lambda points: model.predict_smoothed(points, GapSchedule((0.4,))), 0.0, 0, theorem_radius
    )


def test_no_certify_call_changes_the_schedule():
    schedule = GapSchedule((1.0, 0.2), kappa=1.0, beta=0)
    # The first level predicts 1, although the second alone would predict 0 with a larger radius.
    smoothed = Smoothed(PiecewiseConstantModel(np.array([-0.5, 0.5]), np.array([1, 0, 1]), np.ones(3)), schedule)
    for options in ({}, {"radii": [0]}, {"radii": [0.4]}, {"n": 300}):
        certificates = smoothed.certify(torch.zeros(1, 1), seed=0, **options)
        assert certificates.label[0] in (1, -1)
        assert certificates.schedule is smoothed.schedule is schedule
    assert smoothed.predict(torch.zeros(1, 1), seed=0) == 1
    with pytest.raises(AttributeError):
        smoothed.schedule = GapSchedule((0.2,))


@pytest.mark.parametrize("is_module", [True, False], ids=["fused", "eager"])
@pytest.mark.parametrize(("precision", "expected_label"), [("float32", 1), ("bfloat16", 0)])
def test_precision_is_fixed_and_independent_of_the_other_inputs(precision, expected_label, is_module, device):
    # The logits 1 and 1.001 are equal in bfloat16, where the tie goes to class 0.
    model = torch.nn.Sequential(build_linear_model([0.0], 1.001)).to(device)
    model[0].bias.data[0] = 1
    smoothed = Smoothed(model if is_module else model.forward, 1.0, precision=precision)
    for inputs in ([[0.0]], [[1_000.0], [0.0]]):
        assert smoothed.predict(torch.tensor(inputs), n=100).tolist() == [expected_label] * len(inputs)
    with pytest.raises(AttributeError):
        smoothed.precision = "float32"


@pytest.mark.parametrize("radii", [None, [0], [0.3]])
def test_gate_and_all_levels_apply_for_any_target_radii(radii):
    # Without the gate, the first level would predict 1. All its samples fail the gate, so the second predicts 0.
    model = PiecewiseConstantModel(np.array([-0.5, 0.5]), np.array([1, 0, 1]), np.full(3, 0.1))
    smoothed = Smoothed(model, GapSchedule((1.0, 0.2), kappa=1.0, beta=-1))
    assert smoothed.certify(torch.zeros(1, 1), radii=radii, seed=0).label == 0


def test_abstention_is_not_retried():
    model = RecordingModel()
    smoothed = Smoothed(model, 1.0, batch_size=4)
    samples = model.record_samples(lambda: smoothed.certify(torch.zeros(1, 1), n=400, seed=0))
    assert smoothed.certify(torch.zeros(1, 1), n=400, seed=0).abstained
    assert len(samples) == 100 + 400


@pytest.mark.parametrize("sign", [1, -1])
def test_input_magnitude_is_limited_to_4096_times_the_smallest_sigma(sign):
    smoothed = Smoothed(build_linear_model([1.0]), GapSchedule((8.0, 1.0)))
    assert not smoothed.certify(torch.tensor([[sign * 4_095.0]]), n=100).abstained
    with pytest.raises(InvalidDataError, match="float32 is too coarse"):
        smoothed.certify(torch.tensor([[0.0], [sign * 4_097.0]]), n=100)


def test_input_too_large_for_float32_noise_is_rejected():
    smoothed = Smoothed(lambda x: torch.cat([x - 2**24 - 1, 2**24 + 1 - x], 1), 0.25)
    with pytest.raises(InvalidDataError, match="float32 is too coarse"):
        smoothed.certify(np.array([[2**24 + 0.9]]))


def test_float32_rounding_distance_is_subtracted_from_the_radius():
    smoothed, x = Smoothed(build_linear_model([1.0]), 0.25), np.array([[1000.00002]])
    exact, rounded = smoothed.certify(x, n=100), smoothed.certify(x.astype(np.float32), n=100)
    assert rounded.radius - exact.radius == pytest.approx(abs(x - x.astype(np.float32))[0])


def test_radius_is_in_the_units_of_the_input(monkeypatch):
    monkeypatch.setattr("qstrong.smoothing.certification.derive_seed", lambda seed, inputs: seed)
    x = torch.tensor([[0.3]])
    small, large = (
        Smoothed(build_linear_model([1.0]), 0.5 * scale).certify(x * scale, n=2_000, seed=1) for scale in (1, 255)
    )
    assert large.radius == pytest.approx(255 * small.radius)
    assert small.radius > 0.2
    assert large.units == "the input's own units"
    assert large.to_frame()["units"].tolist() == [large.units]


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_non_finite_logits_count_toward_no_class(non_finite_value):
    def model(x):
        return torch.cat([torch.where(x > 1, 1.0, non_finite_value), torch.zeros_like(x)], 1)

    certificates = Smoothed(model, 1.0).certify(torch.tensor([[-10.0], [2.0]]), n=5_000, seed=0)
    assert certificates.abstained.tolist() == [True, False]
    # If the non-finite samples counted toward class 0, the radius would be the maximum of 3.
    assert certificates.radius[1] < 2.1


def test_non_finite_gap_never_passes_the_gate():
    gaps = torch.tensor([torch.nan, torch.inf, -1.0, 2.0])
    for beta in (-2, 0):
        assert GapSchedule((1.0, 0.5), kappa=1, beta=beta).passes_gate(gaps, 0).tolist() == [False, False, False, True]
