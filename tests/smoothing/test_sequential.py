"""Bounds, the selection sample, alpha spending and futility stopping, on simulated counts with a known radius."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binom, norm

from qstrong import GapSchedule
from qstrong.config import SamplingConfig
from qstrong.smoothing.alpha_spending import AlphaSpendingSchedule, build_spending_schedule
from qstrong.smoothing.bounds import (
    BoundType,
    compute_clopper_pearson_lower,
    compute_max_radius,
    compute_radius_bound,
    compute_required_sample_count,
)
from qstrong.smoothing.sequential import certify_from_counts
from tests.smoothing.models import is_within_rate

TRIAL_COUNT = 20_000
SINGLE_LEVEL = GapSchedule((1.0,))


def simulate_certification(
    probabilities, sigmas, sampling, radii=None, trial_count=TRIAL_COUNT, requests=None, thresholds=()
):
    """Certify with class probabilities `probabilities[l]` at level l. The remaining probability fails the gate."""
    rng = np.random.default_rng(0)

    def draw_class_counts(input_indices, level_index, sample_count):
        if requests is not None:
            requests.append((input_indices, level_index, sample_count))
        return rng.multinomial(
            sample_count, [*probabilities[level_index], max(0, 1 - sum(probabilities[level_index]))], len(input_indices)
        )[:, :-1]

    schedule = GapSchedule(sigmas, thresholds=thresholds)
    return certify_from_counts(
        draw_class_counts, trial_count, schedule, build_spending_schedule(sampling, schedule, radii), radii
    )


@given(st.integers(1, 500), st.floats(0, 1), st.floats(1e-6, 0.4))
def test_clopper_pearson_bound_has_binomial_tail_alpha(n, proportion, alpha):
    success_count = max(1, round(proportion * n))
    assert binom.sf(success_count - 1, n, compute_clopper_pearson_lower(success_count, n, alpha)) == pytest.approx(
        alpha, rel=1e-6
    )


@pytest.mark.parametrize("bound_type", BoundType)
def test_extreme_counts_give_minus_infinity_and_never_nan(bound_type):
    assert compute_clopper_pearson_lower(0, 50, 0.01) == 0
    assert compute_radius_bound(bound_type, 0, 50, 50, 0.01) == -np.inf


def test_margin_bound_splits_alpha_between_its_two_bounds():
    lower, upper = beta.ppf(0.005, 450, 551), beta.ppf(0.995, 201, 800)
    expected = (norm.ppf(lower) - norm.ppf(upper)) / 2
    assert compute_radius_bound(BoundType.MARGIN, 450, 200, 1000, 0.01) == pytest.approx(expected)


@given(st.floats(0, 4), st.floats(1e-5, 0.4))
def test_required_sample_count_is_the_smallest_sufficient_n(radius, alpha):
    n = int(compute_required_sample_count(radius, alpha))
    assert compute_max_radius(n, alpha) > radius - 1e-9
    assert compute_max_radius(n - 1, alpha) <= radius + 1e-9


@given(st.integers(20, 10**7), st.floats(1e-5, 0.4), st.floats(0, 0.9999), st.booleans())
def test_alpha_spending_sums_to_alpha_and_can_certify_the_largest_target(n, alpha, fraction, two_levels):
    max_target = fraction * compute_max_radius(n, alpha)
    spending = build_spending_schedule(
        SamplingConfig(n, alpha), GapSchedule((1.0, 0.5)[: 1 + two_levels]), (0.0, max_target)
    )
    assert sum(spending.alphas) <= alpha * (1 + 1e-12)
    assert list(spending.sample_sizes) == sorted(set(spending.sample_sizes)) and spending.sample_sizes[-1] == n
    assert compute_max_radius(n, spending.alphas[-1]) > max_target


def test_selection_among_three_equal_levels_does_not_triple_alpha():
    sigmas, radius = (1.0, 0.9, 0.8), 0.5
    result = simulate_certification(
        [[norm.cdf(radius / sigma), 0] for sigma in sigmas[:2]] + [[norm.cdf(radius / 0.8), norm.sf(radius / 0.8)]],
        sigmas,
        SamplingConfig(1_000, 0.05),
    )
    assert len(set(result.level_index)) == 3
    assert (result.radius > radius).sum() > 0.03 * TRIAL_COUNT
    assert is_within_rate((result.radius > radius).sum(), TRIAL_COUNT, 0.05)


def test_selection_sample_is_excluded_from_the_bound():
    scripted_counts = iter([np.array([[100, 0]]), np.array([[40, 10]])])
    result = certify_from_counts(
        lambda *request: next(scripted_counts), 1, SINGLE_LEVEL, AlphaSpendingSchedule(100, (50,), (0.01,)), None
    )
    assert result.radius == compute_radius_bound(BoundType.TOP_CLASS, 40, 10, 50, 0.01)


def test_selected_class_is_final_when_the_estimation_sample_favors_another():
    scripted_counts = iter([np.array([[100, 0]]), np.array([[0, 500]])])
    result = certify_from_counts(
        lambda *request: next(scripted_counts), 1, SINGLE_LEVEL, AlphaSpendingSchedule(100, (500,), (0.01,)), None
    )
    assert (result.class_index, result.radius) == (0, -np.inf)


def test_selected_bound_type_is_final_when_the_other_is_larger():
    scripted_counts = iter([np.array([[100, 0, 0]]), np.array([[400, 50, 50]])])
    result = certify_from_counts(
        lambda *request: next(scripted_counts), 1, SINGLE_LEVEL, AlphaSpendingSchedule(100, (500,), (0.01,)), None
    )
    assert result.radius == compute_radius_bound(BoundType.TOP_CLASS, 400, 50, 500, 0.01)
    assert result.radius < compute_radius_bound(BoundType.MARGIN, 400, 50, 500, 0.01)


@pytest.mark.parametrize("radius", [0.0, 0.5, 1.5])
def test_early_stopping_at_a_target_radius_stays_within_alpha(radius):
    probabilities = [[norm.cdf(radius), norm.sf(radius)]]
    result = simulate_certification(probabilities, (1.0,), SamplingConfig(20_000, 0.05), (0.0, 0.5, 1.5))
    assert is_within_rate((result.radius > radius).sum(), TRIAL_COUNT, 0.05)


def test_bounds_are_computed_only_at_scheduled_sample_sizes():
    sampling, radii, requests = SamplingConfig(50_000, 0.001), (0.0, 1.0, 2.0), []
    result = simulate_certification([[0.979, 0.021]], (1.0,), sampling, radii, trial_count=200, requests=requests)
    spending = build_spending_schedule(sampling, SINGLE_LEVEL, radii)
    assert np.cumsum([sample_count for _, _, sample_count in requests[1:]]).tolist() == list(
        spending.sample_sizes[: len(requests) - 1]
    )
    assert len(set(result.sample_count)) > 3


def test_each_interim_analysis_uses_its_scheduled_alpha():
    spending = AlphaSpendingSchedule(10, (20, 40, 1000), (1e-9, 1e-4, 1e-3))
    result = certify_from_counts(
        lambda input_indices, level_index, sample_count: np.array([[sample_count, 0]]),
        1,
        SINGLE_LEVEL,
        spending,
        (0.0,),
    )
    assert result.radius == pytest.approx(norm.ppf(1e-4 ** (1 / 40)))


@pytest.mark.parametrize("radii", [None, (0.0, 0.2, 0.3)])
def test_runner_up_bound_of_an_earlier_level_limits_the_radius(radii):
    runner_up_radius = 0.25
    result = simulate_certification(
        [[0.1, norm.cdf(-runner_up_radius)], [0.999, 0.001]], (1.0, 0.5), SamplingConfig(5_000, 0.05), radii
    )
    assert np.median(result.radius) > 0.19
    assert is_within_rate((result.radius > runner_up_radius).sum(), TRIAL_COUNT, 0.05)


def test_earlier_level_unanimous_for_another_class_gives_no_certificate():
    scripted_counts = iter([[[10, 0]], [[100, 0]], [[0, 500]], [[500, 0]]])
    result = certify_from_counts(
        lambda *request: np.array(next(scripted_counts)),
        1,
        GapSchedule((1.0, 0.5)),
        AlphaSpendingSchedule(100, (500,), (0.01,)),
        None,
    )
    assert (result.level_index, result.radius) == (1, -np.inf)


def test_plurality_class_is_certified_within_alpha():
    result = simulate_certification([[0.45, 0.2, 0.2, 0.15]], (1.0,), SamplingConfig(2_000, 0.05))
    true_radius = (norm.ppf(0.45) - norm.ppf(0.2)) / 2
    assert np.median(result.radius) > 0.8 * true_radius
    assert is_within_rate((result.radius > true_radius).sum(), TRIAL_COUNT, 0.05)


def test_gated_level_requires_a_majority():
    result = simulate_certification(
        [[0.45, 0.0], [0.1, 0.9]], (1.0, 0.5), SamplingConfig(20_000, 0.001), trial_count=500
    )
    assert (result.class_index[result.radius > 0] == 1).all()
    assert (result.radius > 0).mean() > 0.8


def test_futility_stopping_saves_samples_with_little_accuracy_loss():
    radii, probabilities = (0.0, 1.0, 2.0), [[0.9, 0.1]]
    result = simulate_certification(probabilities, (1.0,), SamplingConfig(), radii, trial_count=1_000)
    assert result.sample_count.mean() < 2_000
    assert (result.radius > 1).mean() > 0.995


def test_futility_stopping_loses_little_when_all_inputs_have_the_same_target():
    radii, probabilities = tuple(np.arange(8) / 2), [[norm.cdf(3.73), norm.sf(3.73)]]
    early_stopped, fixed_sample = (
        simulate_certification(probabilities, (1.0,), SamplingConfig(), target_radii, trial_count=20_000)
        for target_radii in (radii, None)
    )
    assert (early_stopped.radius > 3.5).mean() > (fixed_sample.radius > 3.5).mean() - 0.04


@pytest.mark.parametrize("group_size", [100, 2_000])
def test_futility_loss_is_positive_and_within_budget(group_size):
    # The error probabilities follow the rule's prior around the target, and each input's counts are a fixed sequence.
    rng, n, radii = np.random.default_rng(0), 2_000, (1.5,)
    spending = build_spending_schedule(SamplingConfig(n), SINGLE_LEVEL, radii)
    sizes, error_rates = np.array([0, *spending.sample_sizes]), np.exp(rng.uniform(-4, -1.5, 4_000))
    errors = rng.binomial(np.diff(sizes), error_rates[:, None])

    def certify_group(group_errors):
        columns = iter([np.zeros(len(group_errors), dtype=int), *group_errors.T])

        def draw_class_counts(input_indices, level_index, sample_count):
            error_counts = next(columns)[input_indices]
            return np.column_stack([sample_count - error_counts, error_counts])

        return certify_from_counts(draw_class_counts, len(group_errors), SINGLE_LEVEL, spending, radii).radius

    radius = np.concatenate([certify_group(group) for group in np.split(errors, len(errors) // group_size)])
    final_bound = compute_radius_bound(BoundType.TOP_CLASS, n - errors.sum(1), 0, n, spending.alphas[-1])
    lost_count = ((final_bound > 1.5) & (radius <= 1.5)).sum()
    assert lost_count > 0 and is_within_rate(lost_count, len(errors), 0.005)


def test_final_analysis_does_not_reuse_interim_alpha():
    scripted_counts = iter([[[10, 0]], [[12, 8]], [[600, 380]]])
    result = certify_from_counts(
        lambda *request: np.array(next(scripted_counts)),
        1,
        SINGLE_LEVEL,
        AlphaSpendingSchedule(10, (20, 1000), (0.01, 0.001)),
        (0.0,),
    )
    assert result.radius == compute_radius_bound(BoundType.TOP_CLASS, 612, 388, 1000, 0.001)


def test_stopped_level_never_resumes():
    requests = []
    simulate_certification(
        [[0.3, 0.06], [0.9985, 0.0015]],
        (1.0, 0.5),
        SamplingConfig(20_000),
        (0.0, 1.0, 1.4, 1.5),
        trial_count=300,
        requests=requests,
    )
    for level_index in (0, 1):
        active_sets = [
            set(input_indices) for input_indices, sampled_level, _ in requests if sampled_level == level_index
        ][1:]
        assert len(active_sets[-1]) < len(active_sets[0])
        assert all(later <= earlier for earlier, later in itertools.pairwise(active_sets))


@pytest.mark.parametrize("radii", [None, (0.0, 0.2, 0.5, 0.9)])
@pytest.mark.parametrize("bound_type", [BoundType.TOP_CLASS, BoundType.RUNNER_UP])
def test_threshold_bounds_are_tight_and_within_alpha(bound_type, radii):
    sigmas, thresholds, radius = (2.0, 1.0, 0.5), (0.9, 0.7), 0.5
    if bound_type == BoundType.TOP_CLASS:  # The second level predicts, and the first is far from its threshold.
        probabilities = [[0.5, 0.0], [norm.cdf(norm.ppf(0.7) + radius), 0.0], [0.5, 0.5]]
    else:  # The last level predicts until the other class reaches the first level's threshold.
        probabilities = [[0.0, norm.cdf(norm.ppf(0.9) - radius / 2)], [0.1, 0.1], [1.0, 0.0]]
    sampling, trial_count = SamplingConfig(20_000, 0.05), 2_000
    result = simulate_certification(probabilities, sigmas, sampling, radii, trial_count, thresholds=thresholds)
    assert (result.class_index == 0).all()
    assert np.median(result.radius) > (0.2 if radii else 0.9 * radius)
    assert is_within_rate((result.radius > radius).sum(), trial_count, 0.05)


@pytest.mark.parametrize("radii", [None, (0.0,)])
def test_inputs_near_a_threshold_rarely_abstain_if_the_last_level_agrees(radii):
    sigmas, sampling = (2.0, 0.03), SamplingConfig(10_000)
    results = [
        simulate_certification([[p, 1 - p], [1.0, 0.0]], sigmas, sampling, radii, 500, thresholds=(0.95,))
        for p in norm.cdf(norm.ppf(0.95) + np.linspace(-0.2, 0.2, 9))
    ]
    assert np.mean([result.radius <= 0 for result in results]) < 0.045


@pytest.mark.parametrize("radii", [None, (0.0, 2.5)])
def test_later_level_is_selected_if_thresholds_give_it_the_largest_radius(radii):
    sigmas, thresholds = (1.0, 0.9, 0.8), (0.9, 0.999)
    result = simulate_certification([[1.0, 0.0]] * 3, sigmas, SamplingConfig(), radii, 1, thresholds=thresholds)
    assert result.level_index == 2
    assert result.radius > (2.5 if radii else 3.04)


def test_futility_stopping_accounts_for_thresholds():
    # Radius 1 needs the first level's threshold in the runner-up bound, and radius 2 is unattainable.
    probabilities, radii = [[0.0, 0.6], [1.0, 0.0]], (0.0, 1.0, 2.0)
    result = simulate_certification(probabilities, (1.0, 0.6), SamplingConfig(), radii, 500, thresholds=(0.95,))
    assert (result.radius > 1).mean() > 0.99
    assert result.sample_count.mean() < 5_000
