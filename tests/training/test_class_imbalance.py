import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from benchmarks.class_imbalance import generate_rows
from qstrong import QStrongClassifier
from qstrong.config import TrainingConfig
from qstrong.models.head import QuantumHead
from qstrong.training.augmentation import NoiseSamples, add_rare_class_jitter
from qstrong.training.objective import compute_example_losses, compute_target_gap
from qstrong.training.oversampling import compute_repeat_counts


@pytest.mark.parametrize(("row_count", "positive_count"), [(1_000, 1), (4_000, 20)])
def test_recall_on_a_rare_class_matches_logistic_regression(row_count, positive_count):
    rng = np.random.default_rng(0)
    x, y = generate_rows(row_count, positive_count, rng)
    test_x, test_y = generate_rows(2_000, 1_000, rng)
    predictions = QStrongClassifier(sigma=0.25, random_state=0).fit(x, y).predict(test_x)
    baseline_recall = LogisticRegression().fit(x, y).predict(test_x[test_y == 1]).mean()
    assert predictions[test_y == 1].mean() >= baseline_recall - 0.1
    assert predictions[test_y == 0].mean() < 0.01


def test_gap_gradient_is_zero_while_the_network_predicts_the_class_prior():
    logits, gap = torch.tensor([5.0, 0.0]).expand(1, 64, 2), torch.rand(1, 64, requires_grad=True)
    targets = torch.tensor([1.0, 0.0]).expand(64, 2)
    compute_example_losses(
        logits, gap, torch.ones(()), targets, torch.zeros(2), TrainingConfig(), 0.5, 100
    ).sum().backward()
    assert gap.grad.abs().max() < 1e-6


def test_energy_scale_multiplies_the_gap_and_preserves_the_logits():
    head, features = QuantumHead(32, 8, 3).double(), torch.randn(20, 32, dtype=torch.float64)
    unscaled = head(features)
    metric_gap = unscaled.metric_gap()
    head.energy_scale *= 40
    scaled = head(features)
    torch.testing.assert_close((scaled.logits, scaled.gap), (unscaled.logits, 40 * unscaled.gap))
    torch.testing.assert_close(scaled.metric_gap(), metric_gap)


def test_mean_gap_matches_the_mean_target():
    x, y = generate_rows(600, 300, np.random.default_rng(0))
    classifier = QStrongClassifier(epochs=20, sigma=0.25, random_state=0).fit(x, y)
    target_gap = compute_target_gap(torch.tensor(classifier.predict_proba(x)).log())
    assert classifier.gap(x).mean() == pytest.approx(target_gap.mean().item(), rel=0.2)


def test_only_the_perturbed_columns_of_a_small_class_are_jittered():
    y = np.repeat([0, 1], [4, 996])
    x = torch.randn(1_000, 2) * 3
    draw_samples = add_rare_class_jitter(
        lambda row_indices, sample_count: NoiseSamples(x[None, row_indices]),
        y,
        np.array([True, False]),
        torch.device("cpu"),
    )
    orders = [torch.randperm(1_000) for _ in range(500)]
    shifts = torch.stack([(draw_samples(order, 1).inputs[0] - x[order])[order.argsort()] for order in orders])
    assert shifts[:, :4, 0].std() == pytest.approx(3 * 0.45**0.5, rel=0.1)
    assert not shifts[:, 4:].any() and not shifts[..., 1].any()


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [([1_270, 10], [1, 4]), ([640, 640], [1, 1]), ([2] * 100 + [600], [1] * 101)]
)
def test_only_classes_missing_from_most_batches_are_repeated(class_sizes, expected):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    assert compute_repeat_counts(labels, len(class_sizes), batch_size=64).tolist() == expected


def test_oversampling_does_not_bias_the_predicted_probabilities():
    x, y = np.zeros((1_000, 1)), np.arange(1_000) < 5
    clf = QStrongClassifier(epochs=20, sigma=0.25, random_state=0).fit(x, y)
    assert clf.predict_proba(x[:1])[0, 1] == pytest.approx(0.005, rel=0.5)
