"""Base classifiers with `predict` and `classes_`."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from qstrong import Smoothed, evaluate
from qstrong.exceptions import QStrongError

X = np.random.default_rng(0).normal(size=(200, 2))
Y = np.where(X @ [1, 0.5] > 0.2, "owl", "hawk")
FRAME = pd.DataFrame(X, columns=["mass", "length"])
LINEAR = LogisticRegression().fit(X, Y)


def check_radii(certificates, distances):
    np.testing.assert_array_less(certificates.radius, distances)
    np.testing.assert_array_less(distances - 0.06, certificates.radius)


@pytest.mark.parametrize("estimator", [LINEAR, LinearSVC().fit(X, Y)])
def test_radius_of_linear_estimator_approaches_the_distance_to_its_boundary(estimator):
    distances = abs(estimator.decision_function(X[:12])) / np.linalg.norm(estimator.coef_)
    certificates = pickle.loads(pickle.dumps(Smoothed(estimator, 1.5))).certify(X[:12], seed=0)
    check_radii(certificates, distances)
    assert certificates.prediction.tolist() == estimator.predict(X[:12]).tolist()


def test_predict_defines_the_classifier_where_predict_proba_disagrees():
    estimator = FixedThresholdClassifier(LogisticRegression(), threshold=0.99).fit(X, Y)
    weight, bias = estimator.estimator_.coef_[0], estimator.estimator_.intercept_[0]
    point = (weight * (np.log(9) - bias) / (weight @ weight))[None]  # The probability of "owl" is 0.9.
    certificates = Smoothed(estimator, 0.5).certify(point, seed=0)
    assert certificates.prediction.tolist() == ["hawk"]
    check_radii(certificates, np.array([np.log(99 / 9) / np.linalg.norm(weight)]))


def test_classes_may_be_unsorted_and_of_mixed_types():
    rule = SimpleNamespace(classes_=["high", 0], predict=lambda x: ["high" if value > 1 else 0 for value in x[:, 0]])
    certificates = Smoothed(rule, 0.25, batch_size=500).certify([[1.3], [0.6]], n=10_000, seed=0)
    assert certificates.prediction.tolist() == ["high", 0]
    check_radii(certificates, np.array([0.3, 0.4]))


def test_pipeline_receives_its_column_names():
    scaler = make_column_transformer((StandardScaler(), ["mass"]))
    pipeline = make_pipeline(scaler, DecisionTreeClassifier(max_depth=1)).fit(FRAME, X[:, 0] > 0)
    smoothed, new_rows = Smoothed(pipeline, 0.5), pd.DataFrame({"mass": [0.5, -0.7], "length": [-3.0, 3.0]})
    threshold = pipeline[0].transformers_[0][1].inverse_transform([[pipeline[1].tree_.threshold[0]]]).item()
    check_radii(smoothed.certify(new_rows, seed=0), abs(new_rows["mass"].to_numpy() - threshold))
    with pytest.raises(QStrongError, match="in that order"):
        smoothed.certify(new_rows[["length", "mass"]])


def test_refitting_with_other_classes_is_detected():
    estimator = DecisionTreeClassifier().fit([[0.0], [9.0]], ["b", "c"])
    smoothed = Smoothed(estimator, 0.5)
    assert smoothed.certify([[9.0]], n=50).prediction.tolist() == ["c"]
    estimator.fit([[0.0], [9.0], [20.0]], ["b", "a", "c"])
    assert smoothed.certify([[9.0], [20.0]], n=50).prediction.tolist() == ["a", "c"]


def test_calibration_takes_class_labels():
    estimator = LogisticRegression().fit([[-3.0], [3.0]], [7, 1])
    calibrated = Smoothed(estimator, 0.5).calibrate([[-3.0], [3.0]], [7, 1], radii=[0, 2.5], seed=0)
    assert calibrated.schedule.levels == (1.0,) and calibrated.calibration.accuracy > 0.9


def build_rule(predict):
    return Smoothed(SimpleNamespace(classes_=[0, 1], predict=predict), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Smoothed(LogisticRegression(), 1), "fitted first"),
        (lambda: Smoothed(LinearRegression().fit(X, X[:, 0]), 1), "must be a classifier"),
        (lambda: Smoothed(DummyClassifier().fit(X, np.zeros(200)), 1), "2 or more"),
        (lambda: Smoothed(KNeighborsClassifier().fit(X, X > 0), 1), "one output"),
        (lambda: Smoothed(LINEAR, 1, pass_sigma=True), "pass_sigma must be False"),
        (lambda: Smoothed(LINEAR, 1, precision="bfloat16"), "precision 'float32'"),
        (lambda: Smoothed(LINEAR, 1).certify(X[:1, :1]), "expecting 2 features"),
        (lambda: Smoothed(LINEAR, 1).calibrate(X[:2], [0, 1], [0]), "labels from classes_"),
        (lambda: evaluate(Smoothed(LINEAR, 1), X, Y), "PyTorch base classifier"),
        (lambda: Smoothed(DummyClassifier(strategy="uniform").fit(X, Y), 1).certify(X[:1]), "random"),
        (lambda: Smoothed(DummyClassifier(strategy="uniform", random_state=0).fit(X, Y), 1).certify(X[:1]), "batch"),
        (lambda: build_rule(lambda x: (x[:, 0] > x[:, 0].mean()).astype(int)).certify(X[:1]), "other rows"),
        (lambda: build_rule(lambda x: np.full(len(x), 2)).certify(X[:1]), "2, which is not in classes_"),
        (lambda: build_rule(lambda x: x).certify(X[:1]), "must return 8 labels"),
    ],
)
def test_unsupported_estimator_raises_with_the_cause(call, message):
    with pytest.raises(QStrongError, match=message):
        call()
