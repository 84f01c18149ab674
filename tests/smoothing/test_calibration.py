"""Calibration, on classifiers with closed forms. Its choices are scored on held-out inputs."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.stats import norm

from qstrong import GapSchedule, Smoothed
from qstrong.config import SamplingConfig
from qstrong.smoothing.calibration import CalibrationTarget, procedure
from qstrong.smoothing.calibration.forecast import Forecaster, LevelProbits
from qstrong.smoothing.calibration.gates import count_gated_samples, list_candidate_gates
from qstrong.smoothing.calibration.objective import Objective
from qstrong.smoothing.calibration.search import Cascade, compute_cascade_ranks, search_cascades
from qstrong.smoothing.outputs import SamplePredictions
from tests.smoothing.models import PiecewiseConstantModel, build_linear_model

SMOOTHED = Smoothed(build_linear_model([1.0]), 0.5)
SIGMAS, RADII = (2.0, 1.0, 0.5, 0.25, 0.125, 0.06, 0.03), (0, 0.05, 0.1, 0.25, 0.5, 1, 2)


@dataclass
class GaussianMixture:
    """Class 0 is centered at 0 and class 1 at `mean`. Calling it gives the Bayes classifier under noise `sigma`."""

    prior: float
    mean: np.ndarray
    std: np.ndarray

    def __call__(self, x, sigma):
        log_odds = torch.from_numpy(self.compute_log_odds(x.numpy(), sigma)[0])
        return torch.stack([torch.zeros_like(log_odds), log_odds], 1)

    def compute_log_odds(self, x, sigma):
        """Return the log-odds of class 1 at `x`, and their standard deviation under the noise."""
        weight = self.mean / (self.std**2 + sigma**2)
        return (x - self.mean / 2) @ weight + np.log(self.prior / (1 - self.prior)), sigma * np.linalg.norm(weight)

    def draw_dataset(self, class_sizes, seed):
        labels = np.repeat([0, 1], class_sizes)
        return labels[:, None] * self.mean + self.std * np.random.default_rng(seed).normal(
            size=(len(labels), 2)
        ), labels

    def calibrate(self, row_count, seed=0, **options):
        rare_count = round(self.prior * row_count)
        x, labels = self.draw_dataset([row_count - rare_count, rare_count], seed)
        smoothed = Smoothed(self, 1.0, pass_sigma=True, device="cpu")
        return smoothed.calibrate(x, labels, RADII, levels=SIGMAS, sample_count=200, seed=seed, **options).calibration

    def compute_held_out_recalls(self, schedule):
        """Return the certified recall, of shape (classes, radii), from exact probabilities capped as at n = 100,000."""
        x, labels = self.draw_dataset([5_000, 5_000], seed=100)
        radius = np.full(len(x), np.inf)
        for level_index, sigma in reversed(list(enumerate(schedule.levels))):
            log_odds, std = self.compute_log_odds(x, sigma)
            margin, min_gap, max_gap = np.where(labels, log_odds, -log_odds), 0, np.inf
            if schedule.is_gated(level_index) and schedule.beta:
                limit = (schedule.kappa / sigma) ** (1 / schedule.beta)
                min_gap, max_gap = (limit, np.inf) if schedule.beta < 0 else (0, limit)
            top_class, runner_up = (
                norm.ppf(norm.cdf(mean - min_gap, scale=std) - norm.cdf(mean - max_gap, scale=std)).clip(-3.8, 3.8)
                for mean in (margin, -margin)
            )
            quantile = norm.ppf([*schedule.thresholds, 0.5][level_index])
            radius = np.maximum(sigma * (top_class - quantile), np.minimum(sigma * (quantile - runner_up), radius))
        return (radius[:, None] > RADII).reshape(2, -1, len(RADII)).mean(1)


ISOTROPIC_MIXTURE = GaussianMixture(0.05, np.array([3.5, 0]), np.ones(2))
# Noise above σ = 0.25 hides the first feature, which separates the classes best.
ANISOTROPIC_MIXTURE = GaussianMixture(0.025, np.array([0.8, 2]), np.array([0.2, 1]))


def test_calibration_keeps_a_fixed_sigma_when_no_schedule_is_better():
    x = torch.tensor([[-3.0], [3.0]])
    calibrated = SMOOTHED.calibrate(x, [0, 1], [0, 2.5], seed=0)
    assert calibrated.schedule.levels == (1.0,)
    assert SMOOTHED.schedule.levels == (0.5,)


def test_calibration_finds_a_gate_better_than_every_fixed_sigma():
    # The narrow interval of class 1 has a small gap and needs a small σ. Radius 2 for class 0 needs a large σ,
    # at which no threshold detects that interval.
    model = PiecewiseConstantModel(
        np.array([-3.0, -0.004, 0.004, 3.0]), np.array([0, 0, 1, 0, 0]), np.array([9, 1, 1, 1, 9.0])
    )
    x, y, radii = torch.tensor([[0.0], [8.0], [-8.0], [0.0005]]), [1, 0, 0, 1], [0, 2]
    # An improvement on one input of two is not statistically significant.
    from_two_inputs = Smoothed(model, 1.0).calibrate(x[:2], y[:2], radii, levels=[1.0, 0.002], seed=0)
    assert len(from_two_inputs.schedule.levels) == 1
    calibrated = Smoothed(model, 1.0).calibrate(x, y, radii, levels=[1.0, 0.002], seed=0)
    assert calibrated.schedule.beta < 0
    assert calibrated.certify(x, radii=radii, seed=0).accuracy(y).tolist() == [1, 0.5]
    assert (calibrated.calibration.accuracy, calibrated.calibration.best_fixed_accuracy) == (0.75, 0.5)


@pytest.mark.parametrize("mixture", [ISOTROPIC_MIXTURE, ANISOTROPIC_MIXTURE], ids=["isotropic", "anisotropic"])
def test_cascade_beats_every_fixed_sigma_on_held_out_imbalanced_data(mixture):
    calibration = mixture.calibrate(1_000)
    best_fixed_accuracy = max(mixture.compute_held_out_recalls(GapSchedule((sigma,))).mean() for sigma in SIGMAS)
    assert mixture.compute_held_out_recalls(calibration.schedule).mean() > best_fixed_accuracy + 0.03


@pytest.mark.parametrize("class_weight", ["balanced", None])
def test_sigma_that_erases_a_class_is_rejected_although_it_scores_best(class_weight):
    def model(x, sigma):
        return torch.cat([torch.zeros_like(x), x if sigma < 1 else x - 100], 1)

    x, labels = torch.tensor([[-0.4]] * 45 + [[0.4]] * 5), [0] * 45 + [1] * 5
    smoothed = Smoothed(model, GapSchedule((2.0, 0.1)), pass_sigma=True, gap=lambda logits: torch.ones(len(logits)))
    calibrated = smoothed.calibrate(x, labels, [0, 1, 2], class_weight=class_weight, sample_count=100, seed=0)
    assert calibrated.calibration.best_fixed_sigma == 2
    assert calibrated.schedule.levels == (0.1,)


def test_accuracy_loss_limit_and_shrinkage_keep_the_held_out_recall_at_radius_0(monkeypatch):
    mixture = ANISOTROPIC_MIXTURE
    reference_accuracy = mixture.compute_held_out_recalls(GapSchedule(SIGMAS[-1:]))[:, 0].mean()

    def compute_mean_loss(**options):
        schedules = [mixture.calibrate(400, seed, **options).schedule for seed in range(3)]
        assert all(len(schedule.levels) > 1 for schedule in schedules)
        return reference_accuracy - np.mean([mixture.compute_held_out_recalls(item)[:, 0] for item in schedules])

    loss = compute_mean_loss(max_accuracy_loss=0.01)
    assert loss < 0.03
    assert compute_mean_loss() > loss + 0.015
    monkeypatch.setattr(procedure, "_SHRINKAGE_FACTOR", 0.0)
    assert compute_mean_loss(max_accuracy_loss=0.01) > loss + 0.015


@pytest.mark.parametrize(("lost_label", "lost_count"), [(0, 6), (1, 1)], ids=["plain", "balanced"])
def test_accuracy_loss_limit_applies_to_plain_and_balanced_accuracy(lost_label, lost_count):
    def model(x, sigma):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :1] if sigma < 1 else x[:, 1:]], 1)

    # The large σ loses 6% of the inputs and 3.3 balanced points, or 1% of the inputs and 5 balanced points.
    labels = np.repeat([0, 1], [90, 10])
    x = np.repeat(20.0 * labels[:, None] - 10, 2, axis=1)
    x[np.flatnonzero(labels == lost_label)[:lost_count], 1] *= -1
    smoothed = Smoothed(model, GapSchedule((1.0, 0.1)), pass_sigma=True, gap=lambda logits: torch.ones(len(logits)))
    for max_loss, expected_levels in [(0.04, (0.1,)), (0.07, (1.0,))]:
        calibrated = smoothed.calibrate(x, labels, [0, 1], max_accuracy_loss=max_loss, sample_count=100, seed=0)
        assert calibrated.schedule.levels == expected_levels


@pytest.mark.parametrize(
    ("options", "expected_accuracy"),
    [
        ({}, (2 / 3 + 1) / 2),
        ({"class_weight": None}, 3 / 4),
        ({"sample_weight": [1, 1, 8, 5]}, (2 / 10 + 1) / 2),
        ({"sample_weight": torch.tensor([1, 1, 8, 5]), "class_weight": None}, 7 / 15),
        ({"sample_weight": [1, 0, 1, 0]}, 1 / 2),
    ],
)
def test_estimated_accuracy_is_weighted(options, expected_accuracy):
    x, labels = [[-5.0], [-5.0], [5.0], [5.0]], [0, 0, 0, 1]
    calibration = SMOOTHED.calibrate(x, labels, [0.1, 0.2], seed=0, **options).calibration
    assert calibration.accuracy == calibration.best_fixed_accuracy == pytest.approx(expected_accuracy)


@pytest.mark.parametrize(
    "distances",
    [np.linspace(-1, 7, 1_000), norm.ppf(np.linspace(0.001, 0.999, 1_000), 2.5, 1), np.full(1_000, 9.0)],
    ids=["uniform", "normal", "far"],
)
def test_forecast_does_not_take_unanimous_samples_for_the_maximum_radius(distances):
    # Certification with 100,000 samples loses 0.02 at radius 2, and 0.2 at radius 3.5.
    radii, required_distances = [2, 2.5, 3, 3.5], [2.02, 2.54, 3.08, 3.7]
    smoothed, labels = SMOOTHED.with_sigma(1.0), np.ones(len(distances))
    calibration = smoothed.calibrate(
        distances[:, None], labels, radii, levels=[1], sample_count=400, seed=0
    ).calibration
    assert calibration.accuracy == pytest.approx((distances[:, None] > required_distances).mean(), abs=0.02)


def test_forecast_of_a_cascade_is_within_2_points_of_its_certified_accuracy():
    x, labels = ISOTROPIC_MIXTURE.draw_dataset([130, 70], seed=0)
    smoothed, radii = Smoothed(ISOTROPIC_MIXTURE, 1.0, pass_sigma=True, device="cpu"), RADII[:-1]
    calibrated = smoothed.calibrate(x, labels, radii, levels=SIGMAS, n=10_000, sample_count=400, seed=0)
    assert len(calibrated.schedule.levels) > 1
    certificates = calibrated.certify(x, n=10_000, seed=0)
    is_certified = certificates.correct(labels)[:, None] & (certificates.radius[:, None] > radii)
    expected = np.mean([is_certified[labels == label].mean() for label in (0, 1)])
    assert calibrated.calibration.accuracy == pytest.approx(expected, abs=0.02)


def test_gated_counts_equal_those_of_the_schedule():
    rng, sigmas, labels = np.random.default_rng(0), (1.0, 0.5, 0.25), np.array([0, 1, 2, 0])
    # Equal gaps at the quantiles, invalid gaps, and non-finite logits (index 3).
    gaps = torch.tensor(rng.choice([0, 0.5, 1, 2, 4, 0.3, 1e30, -1, np.nan, np.inf], (4, 300)), dtype=torch.float32)
    class_indices = torch.tensor(rng.choice(4, (4, 300), p=[0.3, 0.15, 0.05, 0.5]))
    predictions = SamplePredictions(class_indices, gaps)
    gates = list_candidate_gates(dict.fromkeys(sigmas, predictions))
    assert {np.sign(gate.beta) for gate in gates} == {-1, 0, 1}
    for level_index, sigma in enumerate(sigmas[:-1]):
        passes = [torch.ones_like(gaps, dtype=torch.bool)]
        passes += [GapSchedule(sigmas, *gate).passes_gate(gaps, level_index) for gate in gates]
        counts = count_gated_samples(predictions, labels, 3, sigma, gates)
        for actual, classes in zip(counts, (labels, [1, 0, 0, 1]), strict=True):
            expected = (torch.stack(passes) & (class_indices == torch.tensor(classes)[:, None])).sum(2)
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("max_accuracy_loss", [None, 0.0])
def test_search_is_within_a_point_of_exhaustive_search(max_accuracy_loss):
    x, labels = ISOTROPIC_MIXTURE.draw_dataset([150, 50], seed=0)
    target = CalibrationTarget(labels, RADII, np.ones(len(labels)), "balanced", max_accuracy_loss)
    forecaster, forecasts = Forecaster(SamplingConfig(), target.radius_grid), []
    for sigma in (1.0, 0.5, 0.25, 0.06):
        log_odds, std = ISOTROPIC_MIXTURE.compute_log_odds(x, sigma)
        probits = np.tile(np.where(labels, log_odds, -log_odds) / std, (2, 1))
        forecasts.append(forecaster.forecast_level(sigma, LevelProbits(probits, probits)))
    objective = Objective(target, forecasts[-1].last_level)
    options = [item for length in range(4) for item in itertools.product(range(9), repeat=length)]
    cascades = [search_cascades(forecasts, objective), *(Cascade(0, item) for item in options)]
    scores = objective.compute_scores(np.stack([compute_cascade_ranks(forecasts, cascade) for cascade in cascades]))
    assert scores[0] > scores.max() - 0.01
