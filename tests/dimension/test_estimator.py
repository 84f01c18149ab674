import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_swiss_roll

from qstrong import IntrinsicDimension
from qstrong.data import generate_manifold
from qstrong.exceptions import InvalidDataError, InvalidParameterError


@pytest.fixture(autouse=True)
def _reduce_step_count(monkeypatch):
    monkeypatch.setattr("qstrong.dimension.denoiser._STEPS", 600)


def test_noisy_sphere_with_outliers_at_a_large_offset_and_small_scale():
    points, _ = generate_manifold("sphere", 3, 1_500, 20, 0.05, 0.05, np.random.default_rng(0))
    rescaled_points = 1e9 + 1e-3 * points
    estimator = clone(IntrinsicDimension(random_state=0)).fit(rescaled_points)
    assert estimator.dimension_ == pytest.approx(3, abs=0.2)
    assert np.isnan(estimator.local_dimension_).tolist() == [True] * 75 + [False] * 1_425
    np.testing.assert_array_equal(estimator.local_dimension(rescaled_points[70:80]), estimator.local_dimension_[70:80])
    assert np.isnan(estimator.local_dimension(points[:2])).all()


def test_swiss_roll_with_duplicate_rows():
    points = make_swiss_roll(1_000, noise=0.3, random_state=0)[0].repeat(12, 0)
    assert IntrinsicDimension(random_state=0).fit(points).dimension_ == pytest.approx(2, abs=0.3)


def test_separated_clusters_have_separate_dimensions():
    clusters = np.random.default_rng(0).normal(size=(2, 500, 3)) * [[[1, 1, 1]], [[2, 2, 0]]] + [[[0]], [[100]]]
    local_dimensions = IntrinsicDimension(random_state=0).fit(clusters.reshape(-1, 3)).local_dimension_
    assert np.nanmedian(local_dimensions.reshape(2, -1), axis=1).tolist() == [3, 2]


def test_noise_floor_is_excluded_unless_the_resolution_is_below_it():
    points = np.random.default_rng(0).normal(size=(1_500, 5)) * [1, 0.3, 0.3, 0.3, 0.3]
    estimates = [IntrinsicDimension(resolution, random_state=0).fit(points).dimension_ for resolution in (None, 0.1)]
    assert estimates == pytest.approx([1, 5], abs=0.3)


@pytest.mark.parametrize(
    ("points", "parameters", "expected_error", "expected_message"),
    [
        (np.ones((50, 3)), {}, InvalidDataError, "at least 20"),
        (np.full((50, 3), np.nan), {}, InvalidDataError, "NaN"),
        (np.eye(50), {"resolution": 3}, InvalidParameterError, "below 1"),
        (np.eye(50), {"random_state": -1}, InvalidParameterError, "random_state"),
    ],
)
def test_invalid_arguments_are_rejected(points, parameters, expected_error, expected_message):
    with pytest.raises(expected_error, match=expected_message):
        IntrinsicDimension(**parameters).fit(points)
