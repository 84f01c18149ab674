import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from qstrong import GapSchedule, QStrongClassifier

X, Y = make_blobs(120, centers=6 * np.eye(3), random_state=0)


def build_classifier(**parameters):
    return QStrongClassifier(**{"epochs": 15, "random_state": 0, **parameters})


# As in scikit-learn's own stochastic estimators.
EXPECTED_FAILURES = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
    "Repeating a row changes the batches and the noise.",
)


@parametrize_with_checks([QStrongClassifier()], expected_failed_checks=lambda estimator: EXPECTED_FAILURES)
def test_scikit_learn_estimator_checks_pass_with_default_parameters(estimator, check):
    check(estimator)


def test_supports_pipeline_grid_search_clone_and_pickle():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), build_classifier()), {"qstrongclassifier__sigma": [0.1, 0.2]}, cv=2
    )
    assert clone(search).fit(X, Y).best_score_ > 0.95
    classifier = build_classifier().fit(X, Y)
    expected = classifier.certify(X[:3], n=200, seed=0).radius
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).certify(X[:3], n=200, seed=0).radius, expected)


@pytest.mark.parametrize("class_names", [["cat", "dog", "=1+1"], [1, 2, 3], [0, 2, 4], [-1, 0, 1]])
def test_results_preserve_labels_row_order_and_index(class_names):
    index = np.random.default_rng(0).permutation(len(X)) + 500
    frame, true_labels = pd.DataFrame(X, index, ["a", "b", "c"]), pd.Series(np.array(class_names)[Y], index)
    given_labels = true_labels.copy()
    given_labels.iloc[7] = class_names[(Y[7] + 1) % 3]
    classifier = build_classifier().fit(frame, given_labels)
    issues = classifier.label_issues_
    assert issues.index.equals(frame.index)
    assert issues["given"].tolist() == given_labels.tolist()
    assert issues["score"].idxmax() == index[7]
    assert issues["suggested"].tolist() == true_labels.tolist()
    assert issues.index[issues["is_issue"]].tolist() == [index[7]]
    certificates = classifier.certify(frame[["c", "a", "b"]][:9], n=5_000)
    assert certificates.prediction.tolist() == classifier.predict(frame[:9]).tolist() == true_labels[:9].tolist()
    assert certificates.accuracy(true_labels[:9]) == 1
    assert certificates.to_frame().index.equals(frame.index[:9])


def test_singleton_class_is_learned_and_not_flagged():
    x, y = np.vstack([X, [[-6, -6, -6]]]), np.append(Y, 9)
    classifier = build_classifier(epochs=60).fit(x, y)
    assert classifier.predict(x[-1:]) == 9
    assert not classifier.label_issues_["is_issue"].any()


def test_learns_100_classes():
    x, y = make_blobs(1_000, 20, centers=100, random_state=0)
    assert build_classifier(epochs=12, sigma=0.25).fit(x, y).score(x, y) > 0.95


def test_feature_bounds_are_accurate_at_a_large_offset():
    # In float32, every one of these values would round to one of two numbers.
    values = np.linspace(0, 2, 200)[:, None]
    classifier = build_classifier(sigma=0.25, epochs=100).fit(2**24 + values, values[:, 0] > 1)
    frame = classifier.certify(2**24 + np.array([[0.7], [1.2]]), n=5_000).to_frame()
    assert frame["prediction"].tolist() == [False, True]
    # Wherever the boundary lies between the two inputs, their distances to it add up to 0.5.
    assert 0.44 < frame["x0 alone may change by"].sum() < 0.505


def test_scale_sets_radius_units_for_large_inputs():
    classifier = build_classifier(scale=1, sigma=1_000.0).fit(1_000 * X, Y)
    certificates = classifier.certify(6_000 * np.eye(3), n=2_000)
    assert certificates.label.tolist() == [0, 1, 2]
    assert (certificates.radius > 2_000).all()


def test_categories_and_missing_indicators_are_reported_as_unperturbed():
    frame = pd.DataFrame({"size": np.where(np.arange(120) % 9, X[:, 0], np.nan), "kind": np.array(list("uvw"))[Y]})
    classifier = build_classifier().fit(frame, Y)
    expected = "the categories of kind; which values of size are missing. These features alone predict 100%"
    assert expected in classifier.coverage_
    assert classifier.certify(frame[:2], n=100).to_frame()["held_fixed"].tolist() == ["kind, whether size is empty"] * 2

    categorical_classifier = build_classifier().fit(frame[["kind"]], Y)
    assert categorical_classifier.score(frame[["kind"]], Y) == 1
    with pytest.raises(ValueError, match="nothing to certify"):
        categorical_classifier.certify(frame[["kind"]])


def test_random_state_seeds_training_but_not_certification_or_global_rng():
    rng_state = torch.get_rng_state()
    first, second = (build_classifier().fit(X, Y) for _ in range(2))
    assert torch.equal(rng_state, torch.get_rng_state())
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))
    boundary_inputs = np.linspace([6, 0, 0], [0, 6, 0], 40)
    assert (first.certify(boundary_inputs, n=2_000).radius != second.certify(boundary_inputs, n=2_000).radius).any()


def test_explicit_schedule_is_not_recalibrated():
    schedule = GapSchedule((0.4, 0.2), kappa=0.3, beta=1, thresholds=(0.8,))
    assert build_classifier(sigma=schedule).fit(X, Y).certify(X[:1], n=100).schedule == schedule


@pytest.mark.parametrize("backbone", ["slim", "resnet18"])
def test_non_default_backbones_train_and_certify(backbone):
    images = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    classifier = build_classifier(backbone=backbone, epochs=1, sigma=0.25).fit(images, [0, 1, 0, 1])
    assert classifier.certify(images[:1], n=20).units == "pixels in [0, 1]"


@pytest.mark.parametrize(
    ("parameters", "x", "y", "message"),
    [
        ({}, np.where(X > 7, np.nan, X), Y, "NaN"),
        ({}, X, np.zeros(120), "one class"),
        ({}, X, Y[:-1], "120 rows, but there are 119"),
        ({}, X, ["a", None] * 60, "missing .* row 1"),
        ({"sigma": 0}, X, Y, "sigma must be"),
        ({"sigma": "big"}, X, Y, "sigma must be"),
        ({"loss": "hinge"}, X, Y, "loss must be"),
        ({"backbone": "conv4"}, X, Y, "For a table"),
        ({"precision": "int4"}, X, Y, "precision must be"),
        ({"random_state": -1}, X, Y, "random_state must be"),
    ],
)
def test_invalid_input_raises_and_preserves_previous_fit(parameters, x, y, message):
    classifier = build_classifier(epochs=1, sigma=0.25).fit(X[:, :2], Y + 5)
    expected_predictions = classifier.predict(X[:, :2])
    with pytest.raises(ValueError, match=message):
        classifier.set_params(**parameters).fit(x, y)
    np.testing.assert_array_equal(classifier.predict(X[:, :2]), expected_predictions)
