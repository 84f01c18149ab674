import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris, load_wine, make_blobs
from sklearn.metrics import f1_score

from qstrong import QStrongClassifier
from qstrong.data import flip_labels
from qstrong.label_noise import NetworkPipeline, OutOfSamplePipeline

CPU = torch.device("cpu")


def generate_blobs(row_count=600):
    return make_blobs(row_count, centers=6 * np.eye(4), random_state=0)


def run_table_pipeline(x, labels):
    return OutOfSamplePipeline(labels, x.astype(np.float32), [], CPU)


def run_network_pipeline(logits, labels):
    """Run the pipeline on the given network outputs, instead of training."""
    pipeline = NetworkPipeline(logits.numpy(), labels, CPU)
    pipeline.record_predictions(torch.arange(len(labels)), logits.softmax(1))
    pipeline.update_noise_model()
    return pipeline


def find_relabeled_rows(x, labels):
    return run_table_pipeline(x, labels).estimate_true_labels() != labels


def get_noise_rate(pipeline):
    return 1 - float(pipeline.noise_model.transition_matrix.diagonal().mean())


@pytest.mark.parametrize(("logit_margin", "noise_rate"), [(0.5, 0.0), (6.0, 0.4), (6.0, 0.6)])
def test_soft_targets_favor_the_true_class_for_weak_and_strong_networks(logit_margin, noise_rate):
    y = torch.arange(10_000) % 10
    labels = flip_labels(y.numpy(), 10, noise_rate, np.random.default_rng(0))
    pipeline = run_network_pipeline(logit_margin * torch.eye(10)[y] + torch.randn(10_000, 10), labels)
    assert pipeline.compute_soft_targets(torch.arange(10_000)).gather(1, y[:, None]).mean() > 0.9


@pytest.mark.parametrize("noise_rate", [0.0, 0.2, 0.4])
def test_noise_rate_is_estimated_from_an_inaccurate_network(noise_rate):
    y = torch.arange(20_000) % 10
    labels = flip_labels(y.numpy(), 10, noise_rate, np.random.default_rng(0))
    # These logits give the true posteriors, whose Bayes error is 42%.
    pipeline = run_network_pipeline(1.7 * (1.7 * torch.eye(10)[y] + torch.randn(20_000, 10)), labels)
    assert get_noise_rate(pipeline) == pytest.approx(noise_rate, abs=0.02)


@pytest.mark.parametrize("noise_rate", [0.0, 0.2, 0.4])
def test_symmetric_noise_is_estimated_and_detected(noise_rate):
    x, y = generate_blobs()
    labels = flip_labels(y, 4, noise_rate, np.random.default_rng(0))
    pipeline = run_table_pipeline(x, labels)
    assert get_noise_rate(pipeline) == pytest.approx(noise_rate, abs=0.05)
    assert ((pipeline.estimate_true_labels() != labels) != (labels != y)).mean() < 0.01


def test_transition_matrix_recovers_pair_noise():
    x, y = generate_blobs(1_200)
    pipeline = run_table_pipeline(x, np.where(np.random.default_rng(0).random(len(y)) < 0.3, y ^ 1, y))
    expected = np.kron(np.eye(2), [[0.7, 0.3], [0.3, 0.7]])
    np.testing.assert_allclose(pipeline.noise_model.transition_matrix, expected, atol=0.1)


def test_class_overlap_and_rare_classes_are_not_label_issues():
    x, y = make_blobs(1_000, centers=[[0, 0], [2, 0]], random_state=1)  # The Bayes error is 1/6.
    assert find_relabeled_rows(x, y).mean() < 0.03
    x, y = load_iris(return_X_y=True)
    assert find_relabeled_rows(x[:106], y[:106]).sum() == 0


@pytest.mark.parametrize("seed", range(3))
def test_poorly_separated_rare_class_is_not_attributed_to_noise(seed):
    y = (np.arange(400) < 20).astype(int)
    assert find_relabeled_rows(np.random.default_rng(seed).normal(size=(400, 4)) + 0.25 * y[:, None], y).sum() <= 2


def test_label_issues_detected_with_duplicate_rows():
    x, y = load_wine(return_X_y=True)
    y[[3, 70, 150]] = [2, 0, 1]
    issues = QStrongClassifier(epochs=1, sigma=0.25).fit(np.tile(x, (3, 1)), np.tile(y, 3)).label_issues_
    assert (np.flatnonzero(issues["is_issue"]) % len(y)).tolist() == [3, 70, 150] * 3


def test_colliding_rows_of_discrete_columns_are_not_deduplicated():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(1_000, 6))
    y = x[:, 0] ^ x[:, 1]
    labels = flip_labels(y, 2, 0.15, rng)
    issues = QStrongClassifier(epochs=1, sigma=0.25).fit(x, labels).label_issues_
    assert f1_score(labels != y, issues["is_issue"]) > 0.97


def test_network_predictions_detect_label_issues_in_images():
    y = np.arange(400) % 4
    images = np.kron(np.eye(4)[y].reshape(-1, 2, 2), np.ones((8, 8)))
    labels = flip_labels(y, 4, 0.3, np.random.default_rng(0))
    classifier = QStrongClassifier(epochs=8, random_state=0).fit(images, labels)
    assert f1_score(labels != y, classifier.label_issues_["is_issue"]) > 0.98
    assert classifier.label_noise_ == pytest.approx(0.3, abs=0.03)
