"""A model that would invalidate the certificate is rejected with the cause."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import UnsupportedModelError
from tests.smoothing.models import CustomForwardModel, build_linear_model

pytestmark = pytest.mark.usefixtures("device", "disable_tf32")

BATCH_DEPENDENT_MODELS = {
    "centering": lambda x: x - x.mean(0),
    "small coupling": lambda x: x + 1e-3 * x.mean(0),
    "batch-wide scale": lambda x: (x / x.abs().max() * 127).round(),
    "row index": lambda x: x + torch.arange(len(x), device=x.device)[:, None] / 100,
    "batch size": lambda x: x + 1 / len(x),
    "beside a masked logit": lambda x: F.pad(x - x.mean(0), (0, 1), value=-1e9),
    "in a small gap": lambda x: SimpleNamespace(logits=x, gap=1e-9 * x[:, 0].softmax(0)),
    "for large values only": lambda x: x / 255 if x.max() > 3 else x,
    "for small values only": lambda x: x / 255 if x.min() < -3 else x,
    "one-hot output": lambda x: (x > x.mean()).float(),
    "large batches only": lambda x: x - x.mean(0) if len(x) > 64 else x,
    "attention across rows": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("name", BATCH_DEPENDENT_MODELS)
def test_batch_dependent_model_is_rejected(name):
    with pytest.raises(UnsupportedModelError, match="depends on the other rows"):
        Smoothed(BATCH_DEPENDENT_MODELS[name], 0.5).certify(torch.zeros(1, 2), n=100)


def test_batch_norm_without_running_statistics_is_rejected_by_name():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, track_running_stats=False)).eval()
    with pytest.raises(UnsupportedModelError, match="'1' has no running statistics"):
        Smoothed(model, 0.5).certify(torch.zeros(1, 2), n=100)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_batch_dependent_gap_is_rejected(scale):
    smoothed = Smoothed(
        build_linear_model([1.0]), GapSchedule((1.0, 0.5)), gap=lambda logits: scale * logits[:, 1].softmax(0)
    )
    with pytest.raises(UnsupportedModelError, match="depends on the other rows"):
        smoothed.certify(torch.zeros(1, 1), n=100)


def test_random_model_is_rejected():
    with pytest.raises(UnsupportedModelError, match="different outputs for the same input"):
        Smoothed(lambda x: F.dropout(x), 0.5).certify(torch.ones(1, 4), n=100)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x[:, :1], "at least 2 classes"),
        (lambda x: (x, x), "not a tuple"),
        (nn.Linear(3, 2), "shape \\(2,\\)"),
    ],
)
def test_model_with_invalid_input_or_output_shape_is_rejected(model, message):
    with pytest.raises(UnsupportedModelError, match=message):
        Smoothed(model, 0.5).certify(torch.ones(1, 2), n=100)


def test_batch_dependence_on_a_later_input_is_rejected():
    smoothed = Smoothed(lambda x: x / 255 if x.max() > 1 else x, 0.01)
    with pytest.raises(UnsupportedModelError, match="depends on the other rows"):
        smoothed.certify(torch.tensor([[20.0, 10.0], [0.2, 0.7]]), n=100)


def test_rejected_model_keeps_its_state():
    stateful_model = CustomForwardModel(lambda module, x: x + 0 * module.norm.num_batches_tracked.add_(1))
    with pytest.raises(UnsupportedModelError, match="changes its own weights or buffers"):
        Smoothed(stateful_model, 0.5).certify(torch.ones(1, 2), n=100)
    norm = nn.BatchNorm1d(2)
    with pytest.raises(UnsupportedModelError, match="is in training mode"):
        Smoothed(lambda x: norm(x), 0.5).certify(torch.ones(1, 2), n=100)
    assert stateful_model.norm.num_batches_tracked == norm.num_batches_tracked == 0


@pytest.mark.parametrize("output_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize(
    ("output_kind", "convert_logit"),
    [("logit z", lambda z: z), ("probability p", torch.sigmoid), ("class index c", lambda z: z > 0)],
)
def test_following_the_hint_for_a_single_output_certifies_both_classes(output_kind, convert_logit, output_shape):
    def model(x):
        return convert_logit(x[:, 0] - 1).view(output_shape)

    inputs = torch.tensor([[0.5], [1.5]])
    with pytest.raises(UnsupportedModelError, match="at least 2 classes") as error:
        Smoothed(model, 0.5).certify(inputs, n=100)
    expression = re.search(rf"For a {output_kind}\b.*?return (.*?\))\.(?: |$)", str(error.value))[1]

    def converted_model(x):
        return eval(expression, {"torch": torch, "class_count": 2, output_kind[-1]: model(x)})

    certificates = Smoothed(converted_model, 0.5).certify(inputs, n=20_000, seed=0)
    assert certificates.label.tolist() == [0, 1]
    np.testing.assert_allclose(certificates.radius, 0.48, atol=0.025)


def test_value_error_from_the_forward_pass_is_reported_with_the_input_shape():
    with pytest.raises(UnsupportedModelError, match=r"shape \(2,\).*expected 4D input"):
        Smoothed(nn.BatchNorm2d(2), 0.5).certify(torch.ones(1, 2), n=100)


def test_internal_error_is_not_reported_as_an_unsupported_model(monkeypatch):
    monkeypatch.setattr("qstrong.smoothing.prepared_model.choose_batch_size", None)
    with pytest.raises(TypeError):
        Smoothed(build_linear_model([1.0]), 0.5).certify(torch.ones(1, 1), n=100)


class NoiseAddingModel(nn.Module):
    """Draws the noise of timestep `t` itself, as the model of Carlini et al.'s script does."""

    def forward(self, x, t):
        noise_levels = torch.linspace(0, 1, 1_000)[torch.tensor([t] * len(x))]
        return x + noise_levels[:, None] * torch.randn_like(x)


@pytest.mark.parametrize(
    ("model", "pass_sigma"),
    [(NoiseAddingModel(), False), (NoiseAddingModel(), True), (lambda x: NoiseAddingModel()(x, 145), False)],
    ids=["timestep missing", "sigma as timestep", "timestep bound"],
)
def test_model_that_adds_noise_is_directed_to_denoised_classifier(model, pass_sigma):
    with pytest.raises(UnsupportedModelError, match=r"adds noise itself.*qstrong\.DenoisedClassifier"):
        Smoothed(model, 0.25, pass_sigma=pass_sigma).certify(torch.zeros(1, 2), n=20)


@pytest.mark.parametrize("model", [lambda x, sigma: F.dropout(x), lambda x, sigma: x.view(7, 7)])
def test_other_faults_do_not_mention_denoising(model):
    with pytest.raises(UnsupportedModelError) as error_info:
        Smoothed(model, 0.25, pass_sigma=True).certify(torch.ones(1, 2), n=20)
    assert "DenoisedClassifier" not in str(error_info.value)
