import copy
import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from qstrong import GapSchedule, Smoothed, evaluate
from qstrong.evaluation.attacks import attack_base_classifier, attack_smoothed_classifier
from qstrong.evaluation.context import EvaluationContext
from qstrong.exceptions import UnsupportedModelError
from tests.smoothing.models import ShiftedBoundaryModel, build_linear_model

pytestmark = pytest.mark.usefixtures("repeatable_noise")

# The linear classifiers predict class 1 where x₀ > 0, so an input's distance to the decision boundary is x₀.
BOUNDARY_DISTANCES = torch.tensor([0.1, 0.4, 0.7, 1.3, 2.0])
INPUTS = torch.cat([BOUNDARY_DISTANCES[:, None], torch.randn(5, 2, generator=torch.Generator().manual_seed(0))], 1)
LABELS = [1] * 5


class RecurrentClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, sequences):
        return self.lstm(sequences)[0][:, -1]


class SimulatedCudnnIdentity(torch.autograd.Function):
    """The identity. Like an RNN in eval mode, its backward pass fails if cuDNN was enabled in the forward pass."""

    @staticmethod
    def forward(ctx, inputs, error_message):
        ctx.error_message = error_message if torch.backends.cudnn.enabled else None
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.error_message:
            raise RuntimeError(ctx.error_message)
        return gradient, None


def build_context(smoothed, inputs, labels):
    return EvaluationContext.from_model(smoothed, inputs, labels, len(inputs), np.random.default_rng(0))


def build_simulated_cudnn_classifier(error_message):
    layer = build_linear_model([5.0, 0, 0])
    return Smoothed(lambda batch: layer(SimulatedCudnnIdentity.apply(batch, error_message)), 0.5)


def test_both_attacks_succeed_exactly_beyond_a_linear_decision_boundary():
    model = nn.Sequential(nn.Dropout(), build_linear_model([5.0, 0, 0]))
    expected_state = copy.deepcopy(model.state_dict())
    evaluation = evaluate(Smoothed(model, 0.5), INPUTS, LABELS, trials="attacks", radii=[0.25, 0.55, 1], n=20_000)
    assert evaluation.attacks["network"].tolist() == evaluation.attacks["smoothed"].tolist() == [1, 0.8, 0.6, 0.4]
    assert evaluation.attacks["certified"].tolist() == [1, 0.8, 0.6, 0.4]
    assert not evaluation.broken and "No attack succeeded" in str(evaluation)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), expected_state)


def test_perturbations_respect_the_radius_mask_and_pixel_range():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), torch.rand(20, 1, 4, 4).round()
    mask = torch.arange(16).view(1, 4, 4) > 3
    context = build_context(Smoothed(model, 0.25, mask=mask), images, model(images).argmax(1))
    for perturbed in (
        attack_base_classifier(context, 0.8),
        attack_smoothed_classifier(context, context.labels, torch.full((20,), 0.8), clip_pixels=True),
    ):
        assert 0.7 < (perturbed - images).flatten(1).norm(dim=1).max() <= 0.8
        assert perturbed.min() >= 0 and perturbed.max() <= 1 and (perturbed == images)[:, ~mask].all()


def test_smoothed_attack_closes_the_gate_if_the_logits_have_zero_gradient():
    def classify_by_norm(batch):
        # The norm of the first 20 features exceeds 2 at σ = 1 but not at σ = 0.1, regardless of the last feature.
        is_outside = (batch[:, :-1].norm(dim=1) > 2).float() + 0 * batch[:, -1]
        return SimpleNamespace(logits=torch.stack([1 - is_outside, is_outside], 1) * 10, gap=(3 * batch[:, -1]).exp())

    smoothed, inputs = Smoothed(classify_by_norm, GapSchedule((1.0, 0.1), kappa=1, beta=-1)), torch.eye(21)[-1:] * 0.5
    assert smoothed.predict(inputs) == 1
    context = build_context(smoothed, inputs, [1])
    perturbed = attack_smoothed_classifier(context, context.labels, torch.tensor([0.8]), clip_pixels=False)
    assert smoothed.predict(perturbed) == 0


def test_smoothed_attack_uses_the_sigma_and_threshold_of_each_level():
    def model(batch, sigma):
        score = batch[:, :1] if sigma == 1 else batch[:, 1:]
        return 10 * torch.cat([-score, score], 1)

    # The first level predicts 1 where x₀ > 2.33, so class 1 is closest along x₁. With τ = ½ it would be along x₀.
    smoothed = Smoothed(model, GapSchedule((1.0, 0.5), kappa=1, beta=0, thresholds=(0.99,)), pass_sigma=True)
    context = build_context(smoothed, torch.tensor([[-0.3, -0.5]]).repeat(10, 1), [0] * 10)
    assert (smoothed.predict(context.inputs) == 0).all()
    perturbed = attack_smoothed_classifier(context, context.labels, torch.full((10,), 0.7), clip_pixels=False)
    assert (smoothed.predict(perturbed) == 1).all()


@pytest.mark.parametrize(("has_default", "expected_accuracy"), [(True, 1), (False, 2 / 3)])
def test_noiseless_base_classifier_uses_the_default_sigma_or_the_smallest_level(has_default, expected_accuracy):
    class DefaultSigmaModel(ShiftedBoundaryModel):
        def forward(self, x, sigma=0.0):
            return super().forward(x, sigma)

    model = DefaultSigmaModel() if has_default else ShiftedBoundaryModel()
    smoothed = Smoothed(model, GapSchedule((1.0, 0.5)), pass_sigma=True)
    evaluation = evaluate(smoothed, [[1.0], [3.0], [9.0]], [1, 1, 1], radii=[0.1], n=100)
    assert evaluation.attacks["network"][0] == evaluation.device_noise["accuracy"][0] == expected_accuracy
    assert not evaluation.broken


def test_false_certificate_is_reported_as_a_violation(monkeypatch):
    original_certify = Smoothed.certify

    def certify_with_inflated_radius(self, *args, **kwargs):
        certificates = original_certify(self, *args, **kwargs)
        return replace(certificates, radius=certificates.radius + 0.4 * (np.arange(len(certificates)) == 1))

    monkeypatch.setattr(Smoothed, "certify", certify_with_inflated_radius)
    with pytest.warns(UserWarning, match=r"violated the certificates of the inputs at indices \[1\]"):
        evaluation = evaluate(Smoothed(build_linear_model([5.0, 0, 0]), 0.5), INPUTS, LABELS, trials="attacks")
    assert evaluation.broken == (1,) and "FAILURE" in str(evaluation)


def test_model_without_input_gradients_is_rejected():
    def classify_by_sign(batch):
        return nn.functional.one_hot((batch[:, 0] > 0).long(), 2).float()

    with pytest.raises(UnsupportedModelError, match="no gradient"):
        evaluate(Smoothed(classify_by_sign, 0.5), INPUTS, LABELS, trials="attacks")


def test_both_attacks_perturb_a_recurrent_model_in_eval_mode(device):
    """On CUDA, this also fails if PyTorch changes the error message that triggers the cuDNN fallback."""
    model, sequences = RecurrentClassifier().to(device).eval(), torch.randn(6, 4, 3, device=device)
    context = build_context(Smoothed(model, 0.25), sequences, model(sequences).argmax(1).cpu())
    for perturbed in (
        attack_base_classifier(context, 0.1),
        attack_smoothed_classifier(context, context.labels, sequences.new_full((6,), 0.1), clip_pixels=False),
    ):
        assert (perturbed - sequences).flatten(1).norm(dim=1).tolist() == pytest.approx([0.1] * 6, abs=0.01)
    assert torch.backends.cudnn.enabled and not model.training


def test_attacks_disable_cudnn_after_an_rnn_backward_error(caplog):
    smoothed = build_simulated_cudnn_classifier("cudnn RNN backward can only be called in training mode")
    with caplog.at_level(logging.INFO, "qstrong.evaluation"):
        attacks = evaluate(smoothed, INPUTS, LABELS, trials="attacks", radii=[0.55]).attacks
    assert attacks["network"].tolist() == attacks["smoothed"].tolist() == [1, 0.6]
    assert torch.backends.cudnn.enabled and "cuDNN disabled: cudnn RNN backward" in caplog.text


def test_other_backward_errors_propagate():
    with pytest.raises(RuntimeError, match="unrelated failure"):
        evaluate(build_simulated_cudnn_classifier("unrelated failure"), INPUTS, LABELS, trials="attacks")
