from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import roc_auc_score
from torch import nn

from qstrong import QStrongClassifier, Smoothed, losses
from qstrong.config import PRESETS, TrainingConfig
from qstrong.label_noise import NetworkPipeline
from qstrong.models import QuantumOutput
from qstrong.training import Checkpoint, fitting, objective, schedules
from qstrong.training.augmentation import NoiseSamples
from qstrong.training.loop import train_network


def generate_blobs(row_count):
    return make_blobs(row_count, centers=6 * np.eye(4), random_state=0)


def test_adversarial_perturbation_is_normal_to_a_linear_decision_boundary():
    class LinearClassifier(nn.Linear):
        def forward(self, x):
            batches.append(x.detach().clone())
            return QuantumOutput(super().forward(x), torch.ones(len(x)))

    network, batches, y = LinearClassifier(3, 2), [], np.array([0, 0, 1, 1])
    x = torch.tensor(y).float()[:, None].repeat(1, 3)
    config = TrainingConfig(epochs=3, learning_rate=1e-9, weight_decay=0, loss="cross_entropy", quantile=(1, 1))
    label_noise = NetworkPipeline(x.numpy(), y, x.device)

    def draw_samples(row_indices, sample_count):
        return NoiseSamples(x[row_indices].repeat(sample_count, 1, 1))

    train_network(
        network, draw_samples, label_noise, np.arange(4), config, Checkpoint(None, 0), adversarial_epsilon=0.7
    )
    clean_samples, adversarial_samples = batches[-1].chunk(2)
    class_1_direction = nn.functional.normalize(network.weight[1] - network.weight[0], dim=0)
    expected = 0.7 * (1 - 2 * clean_samples[:, :1]) * class_1_direction
    torch.testing.assert_close(adversarial_samples - clean_samples, expected)


def fit_with_loss(loss, x, y):
    """Return the classifier, and the name and the targets of the label loss in its last step."""
    with mock.patch.object(objective, "losses", wraps=losses) as spy:
        classifier = QStrongClassifier(loss=loss, epochs=8, sigma=0.25, random_state=0).fit(x, y)
    name, (_logits, targets, *_), _ = [call for call in spy.method_calls if call[0] != "consistency"][-1]
    return classifier, name, targets


@pytest.mark.parametrize("loss", ["adaptive", "cross_entropy", "huber", "catoni", "phuber", "gce"])
def test_every_loss_learns(loss):
    x, y = generate_blobs(200)
    classifier, function_name, targets = fit_with_loss(loss, x, y)
    assert classifier.score(x, y) > 0.97
    assert function_name == ("cross_entropy" if loss == "adaptive" else loss)
    has_soft_targets = bool(((targets > 0) & (targets < 1)).any())
    assert has_soft_targets == (loss == "adaptive")


def test_printed_huber_loss_is_selectable():
    assert fit_with_loss("printed_huber", *generate_blobs(40))[1] == "printed_huber"


def test_effort_scales_the_default_epoch_count(monkeypatch):
    monkeypatch.setattr("qstrong.training.loop._Trainer.run_step", lambda *arguments: None)
    x, y = generate_blobs(1_000)
    epoch_counts = [
        len(QStrongClassifier(effort=effort, sigma=0.25).fit(x, y).history_) for effort in ("quick", "standard", "best")
    ]
    assert epoch_counts[0] < epoch_counts[1] == 88 < epoch_counts[2]


@pytest.mark.parametrize("effort", PRESETS)
def test_effort_sets_noise_levels_adversarial_training_and_calibration(effort):
    images, preset = np.random.default_rng(0).random((40, 16, 16)), PRESETS[effort]
    with (
        mock.patch.object(fitting, "train_network", wraps=train_network) as train_spy,
        mock.patch.object(Smoothed, "calibrate", autospec=True) as calibrate_spy,
    ):
        QStrongClassifier(effort=effort, epochs=1).fit(images, np.arange(40) % 2)
    adversarial_epsilon = train_spy.call_args.kwargs["adversarial_epsilon"]
    assert adversarial_epsilon == preset.adversarial_epsilon_ratio * preset.image_sigmas[0]
    assert calibrate_spy.call_args.args[0].schedule.levels == preset.image_sigmas
    assert calibrate_spy.call_args.kwargs["sample_count"] == preset.calibration_sample_count


def test_fit_does_not_modify_the_network_after_the_last_step(monkeypatch):
    trained_state = {}

    def train_and_record_state(network, *arguments, **options):
        history = train_network(network, *arguments, **options)
        trained_state.update({name: tensor.clone() for name, tensor in network.state_dict().items()})
        return history

    monkeypatch.setattr(fitting, "train_network", train_and_record_state)
    x, y = generate_blobs(200)
    x = np.column_stack([x, np.random.default_rng(0).normal(size=200)])
    state = QStrongClassifier(epochs=2, random_state=0).fit(x, y).network_.state_dict()
    assert state["backbone.embedding.column_weights"][-1] < 0.5
    torch.testing.assert_close(dict(state), trained_state, rtol=0, atol=0)


def test_gap_predicts_correctness_and_is_recorded_in_history():
    x, y = make_blobs(2_600, centers=[[0, 0], [3, 0]], random_state=0)
    classifier = QStrongClassifier(epochs=20, sigma=0.25, random_state=0).fit(x[:600], y[:600])
    assert roc_auc_score(classifier.predict(x[600:]) == y[600:], classifier.gap(x[600:])) > 0.8
    history = classifier.history_
    assert history["gap"].iloc[-1] == pytest.approx(classifier.gap(x[:600]).mean(), rel=0.25)
    assert (history["threshold"] > 0).all()


def test_clip_quantile_anneals_or_follows_the_gap():
    def fit_history(**parameters):
        return (
            QStrongClassifier(epochs=12, sigma=0.25, backbone="mlp", random_state=0, **parameters)
            .fit(*generate_blobs(200))
            .history_
        )

    annealed, gap_scheduled = fit_history(loss="huber"), fit_history(steering="gap")
    unclipped = fit_history(loss="huber", quantile=(1, 1))
    assert annealed["quantile"].iloc[[0, -1]].tolist() == pytest.approx([0.94, 0.8], abs=0.01)
    assert annealed["threshold"].iloc[0] < unclipped["threshold"].iloc[0]
    assert gap_scheduled["quantile"].between(0.8, 0.95).all()
    assert gap_scheduled["quantile"].corr(gap_scheduled["gap"]) > 0.8
    assert (fit_history()["quantile"] == 1).all()


def test_learning_rate_has_linear_warm_up_and_cosine_decay():
    config = TrainingConfig(learning_rate=1)
    rates = pd.Series([schedules.compute_learning_rate(config, fraction) for fraction in np.linspace(0, 1, 101)])
    assert (rates.idxmax(), rates[0], rates[50], rates[100]) == (5, 0, pytest.approx(0.5), 0)


def test_huber_tau_increases_to_one():
    assert schedules.compute_huber_tau(0) < schedules.compute_huber_tau(0.1) < schedules.compute_huber_tau(0.5) == 1
