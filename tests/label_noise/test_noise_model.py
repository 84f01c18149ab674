"""The noise model, on labels that are drawn from it, where the true posterior has a closed form."""

import numpy as np
import pytest
import torch

import qstrong
from qstrong.label_noise import LabelPosterior

ROW_COUNT = 20_000
SYMMETRIC = 0.2 / 3 + (0.8 - 0.2 / 3) * np.eye(4)
PAIRS = 0.7 * np.eye(4) + 0.3 * np.eye(4)[[1, 0, 3, 2]]
ONE_SIDED = np.array([[1, 0], [0.3, 0.7]])


def draw_labels(transition_matrix, logit_scale=3, biases=0):
    """Return P(true class | input), the true classes and the given labels."""
    rng = np.random.default_rng(0)
    logits = logit_scale * rng.normal(size=(ROW_COUNT, len(transition_matrix))) + biases
    class_probs = torch.tensor(logits).softmax(1).numpy()
    true_labels = rng.multinomial(1, class_probs).argmax(1)
    return class_probs, true_labels, rng.multinomial(1, transition_matrix[true_labels]).argmax(1)


@pytest.mark.parametrize("transition_matrix", [np.eye(4), SYMMETRIC, PAIRS, ONE_SIDED])
def test_fit_recovers_the_transition_matrix_temperature_and_posterior(transition_matrix):
    class_probs, _, labels = draw_labels(transition_matrix)
    log_probs = torch.tensor(class_probs).log().float()[None] / 2
    posterior = LabelPosterior(labels, len(transition_matrix), lambda rows: log_probs[:, rows], None, log_probs.device)
    posterior.fit()
    np.testing.assert_allclose(posterior.noise_model.transition_matrix, transition_matrix, atol=0.03)
    assert posterior.noise_model.calibration[0].exp() == pytest.approx(2, rel=0.15)
    joint = class_probs * transition_matrix.T[labels]
    assert np.abs(posterior.compute_posterior().numpy() - joint / joint.sum(1, keepdims=True)).mean() < 0.01


def test_scores_are_calibrated():
    class_probs, true_labels, labels = draw_labels(SYMMETRIC)
    issues = qstrong.find_label_issues(labels, pred_probs=class_probs).assign(is_error=labels != true_labels)
    bins = issues.groupby((issues["score"] * 4.999).astype(int))
    np.testing.assert_allclose(bins["score"].mean(), bins["is_error"].mean(), atol=0.05)


def test_feature_dependent_noise_is_detected_between_separated_classes():
    rng = np.random.default_rng(0)
    true_labels, flip_rates = rng.integers(2, size=ROW_COUNT), rng.uniform(0, 0.3, ROW_COUNT)
    labels = true_labels ^ (rng.random(ROW_COUNT) < flip_rates)
    positive_probs = np.abs(true_labels - flip_rates)
    issues = qstrong.find_label_issues(labels, pred_probs=np.column_stack([1 - positive_probs, positive_probs]))
    assert issues["is_issue"][labels != true_labels].mean() > 0.7
    assert not issues["is_issue"][labels == true_labels].any()


def test_few_correct_labels_of_a_small_class_are_flagged():
    class_probs, true_labels, labels = draw_labels(np.array([[0.8, 0.2], [0.2, 0.8]]), biases=[9, 0])
    issues = qstrong.find_label_issues(labels, pred_probs=class_probs)
    is_correct_minority = (labels == 1) & (true_labels == 1)
    assert issues["is_issue"][is_correct_minority].mean() < 0.03
    assert (issues["score"] > 1 / 3)[is_correct_minority].mean() > 0.15
    assert issues["is_issue"][labels != true_labels].mean() > 0.75


@pytest.mark.parametrize("reviews_top_rows", [True, False])
def test_review_does_not_bias_the_estimate_for_the_other_rows(reviews_top_rows):
    class_probs, true_labels, labels = draw_labels(SYMMETRIC)
    scores = qstrong.find_label_issues(labels, pred_probs=class_probs)["score"].to_numpy()
    verified_mask = scores > np.quantile(scores, 0.9) if reviews_top_rows else np.arange(ROW_COUNT) % 3 == 0
    labels = np.where(verified_mask, true_labels, labels)
    issues = qstrong.find_label_issues(labels, pred_probs=class_probs, verified_mask=verified_mask)
    assert not issues.loc[verified_mask, ["score", "is_issue"]].any(axis=None)
    assert issues["score"].mean() == pytest.approx((labels != true_labels).mean(), abs=0.015)


def test_verified_rows_tell_noise_from_overlap():
    rng = np.random.default_rng(0)
    positive_probs = rng.uniform(0.02, 0.98, 3_000)
    pred_probs = np.column_stack([1 - positive_probs, positive_probs])
    true_labels, labels = (positive_probs > 0.5).astype(int), (rng.random(3_000) < positive_probs).astype(int)
    verified_mask = np.arange(3_000) < 1_000
    before = qstrong.find_label_issues(labels, pred_probs=pred_probs)
    labels[verified_mask] = true_labels[verified_mask]
    after = qstrong.find_label_issues(labels, pred_probs=pred_probs, verified_mask=verified_mask)
    is_error = labels != true_labels
    assert after["score"][is_error].mean() > before["score"][is_error].mean() + 0.1


def test_weakly_predictable_class_is_not_taken_for_a_large_noisy_one():
    rng = np.random.default_rng(0)
    positive_probs = rng.uniform(0, 0.4, ROW_COUNT)
    labels = (rng.random(ROW_COUNT) < positive_probs).astype(int)
    estimates = (positive_probs + rng.normal(0, 0.05, ROW_COUNT)).clip(0.001)
    issues = qstrong.find_label_issues(labels, pred_probs=np.column_stack([1 - estimates, estimates]))
    assert issues["score"].mean() < 0.05
    assert not issues["is_issue"][labels == 0].any()
