import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.datasets import make_blobs

import qstrong
from qstrong import QStrongClassifier
from qstrong.exceptions import InvalidDataError, InvalidParameterError


def generate_overlapping_rows():
    """Return two unit normal classes at ±1 with priors of 4 to 1, so that the log odds at 0 are −log 4."""
    y = (np.arange(1_500) % 5 == 0).astype(int)
    return np.random.default_rng(0).normal(size=(1_500, 1)) + 2 * y[:, None] - 1, y


def fit_classifier(x, y, sample_weight=None, epochs=20, **parameters):
    classifier = QStrongClassifier(sigma=0.25, epochs=epochs, random_state=0, **parameters)
    return classifier.fit(x, y, sample_weight=sample_weight)


@pytest.mark.parametrize(
    ("class_weight", "positive_row_weight", "expected_odds"),
    [(None, 1, 1 / 4), ("balanced", 1, 1), ({1: 16}, 1, 4), (None, 16, 4), ({0: 4}, 4, 1 / 4)],
)
def test_weights_multiply_the_odds(class_weight, positive_row_weight, expected_odds):
    x, y = generate_overlapping_rows()
    classifier = fit_classifier(x, y, np.where(y, positive_row_weight, 1), class_weight=class_weight)
    log_odds = logit(classifier.predict_proba(np.linspace(-0.5, 0.5, 21)[:, None])[:, 1]).mean()
    assert log_odds == pytest.approx(np.log(expected_odds), abs=0.5)


def test_heavier_of_two_conflicting_labels_is_predicted():
    x = np.tile(np.linspace(-1, 1, 100)[:, None], (2, 1))
    y = np.repeat([0, 1], 100)
    classifier = fit_classifier(x, y, np.where(y == (x[:, 0] > 0), 9, 1))
    assert classifier.predict([[-0.5], [0.5]]).tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_label_check_follows_a_heavy_minority_of_rows(shape):
    x = np.random.default_rng(0).random((400, 4))
    is_heavy = np.arange(400) < 100
    y = (x[:, 0] > 0.5) == is_heavy
    x = x.reshape(-1, *shape)
    classifier = fit_classifier(x, y, np.where(is_heavy, 1, 1e-4), epochs=40, augmentation="none")
    assert classifier.score(x[is_heavy], y[is_heavy]) > 0.85
    assert classifier.label_issues_["is_issue"][is_heavy].mean() < 0.1


def test_labels_of_rows_with_zero_weight_have_no_effect():
    x, y = make_blobs(150, centers=5 * np.eye(3), random_state=0)
    frame, weights = pd.DataFrame(x, index=np.arange(150) + 1_000), np.arange(150) % 3 > 0
    original, relabeled = (fit_classifier(frame, labels, weights, 5) for labels in (y, np.where(weights, y, 0)))
    np.testing.assert_array_equal(original.predict_proba(frame), relabeled.predict_proba(frame))
    issues = original.label_issues_
    assert issues.index.equals(frame.index) and issues["given"].tolist() == y.tolist()
    assert issues["is_checked"].tolist() == weights.tolist()


def test_class_weight_is_saved_with_its_label_types(tmp_path):
    x, y = make_blobs(40, centers=2, random_state=0)
    fit_classifier(x, y, epochs=1, class_weight={np.int64(1): 3}).save(tmp_path)
    assert qstrong.load(tmp_path).class_weight == {1: 3}


@pytest.mark.parametrize("class_weight", ["even", [1, 2], {"1": 2}, {0: -1}, {0: 0, 1: 0}, {0: np.nan}])
def test_invalid_class_weight_raises(class_weight):
    with pytest.raises(InvalidParameterError, match="class_weight"):
        fit_classifier(*generate_overlapping_rows(), class_weight=class_weight)


@pytest.mark.parametrize("weights", [np.ones(3), -np.ones(1_500), np.zeros(1_500), np.arange(1_500) % 5])
def test_invalid_sample_weight_raises(weights):
    with pytest.raises(InvalidDataError, match="sample_weight"):
        fit_classifier(*generate_overlapping_rows(), weights)
