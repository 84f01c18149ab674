import math

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact
from sklearn.datasets import make_blobs

import qstrong
from qstrong.data import flip_labels
from qstrong.label_noise import summarize_label_issues
from qstrong.label_noise.class_significance import find_predictable_classes
from qstrong.training import fitting


def fit_classifier(x, y, epochs=1, **parameters):
    return qstrong.QStrongClassifier(epochs=epochs, sigma=0.25, random_state=0, **parameters).fit(x, y)


def test_significance_matches_fishers_exact_test():
    outcomes = set()
    for strength in np.linspace(0, 1.5, 12):
        labels = torch.arange(128) % 2
        scores = torch.randn(128, 2) + strength * torch.eye(2)[labels]
        is_hit = (labels[scores[:, 0].argsort(descending=True)] == 0).numpy()
        cutoffs = [*2 ** np.arange(7), *128 - 2 ** np.arange(7)]
        tables = [[np.bincount(part, minlength=2)[::-1] for part in np.split(is_hit, [cutoff])] for cutoff in cutoffs]
        expected = min(fisher_exact(table, "greater").pvalue for table in tables) < 0.01 / (14 * 2)
        assert find_predictable_classes(scores, labels)[0] == expected
        outcomes.add(expected)
    assert outcomes == {False, True}


def test_tied_scores_on_sorted_labels_are_not_significant():
    assert not find_predictable_classes(torch.zeros(600, 2), torch.arange(600) // 300).any()


@pytest.mark.parametrize(("class_count", "column_count"), [(2, 6), (20, 6), (3, 100)])
def test_uninformative_columns_cannot_check_labels(class_count, column_count, tmp_path):
    classifier = fit_classifier(np.random.default_rng(0).normal(size=(600, column_count)), np.arange(600) % class_count)
    assert not classifier.label_issues_[["is_checked", "is_issue", "score"]].any(axis=None)
    assert "cannot check the labels" in summarize_label_issues(classifier.label_issues_)
    classifier.save(tmp_path)
    assert "NaN" not in (tmp_path / "model.json").read_text()
    assert math.isnan(classifier.label_noise_) and math.isnan(qstrong.load(tmp_path).label_noise_)


def test_memorized_labels_are_unchecked(monkeypatch):
    monkeypatch.setattr(fitting, "is_small_input", lambda shape: False)
    x, y = np.random.default_rng(0).normal(size=(200, 100)), np.arange(200) % 2
    classifier = fit_classifier(x, y, epochs=40, backbone="mlp")
    assert classifier.score(x, y) > 0.9
    assert not classifier.label_issues_["is_checked"].any()


def test_unidentifiable_class_is_reported_and_other_classes_are_checked():
    x, y = make_blobs(400, centers=6 * np.eye(4), random_state=0)
    labels = np.array(list("abcd"), dtype=object)[flip_labels(y, 4, 0.1, np.random.default_rng(0))]
    labels[:40] = "scattered"
    issues = qstrong.find_label_issues(labels, features=x, random_state=0)
    assert (issues["is_checked"] == (labels != "scattered")).all()
    assert issues["is_issue"].sum() == pytest.approx(36, abs=5)
    assert "40 rows labeled 'scattered' are unchecked" in summarize_label_issues(issues)


def test_noise_rate_is_estimated_with_many_classes():
    x, y = make_blobs(600, n_features=6, centers=20, random_state=0)
    classifier = fit_classifier(x, flip_labels(y, 20, 0.2, np.random.default_rng(0)))
    assert classifier.label_noise_ == pytest.approx(0.2, abs=0.03)


def test_rare_class_that_noise_dominates_is_checked():
    x, y = make_blobs(1_500, centers=6 * np.eye(3), random_state=0)
    y[:3] = 3
    labels = flip_labels(y, 4, 0.3, np.random.default_rng(0))
    issues = qstrong.find_label_issues(labels, features=x, random_state=0)
    assert issues["is_checked"].all()
    assert issues["score"][labels == 3].mean() > 0.9
