"""Models of many kinds get the certificates of the eager backend, and are not modified."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qstrong import Smoothed
from qstrong.models.backbones import conv4, mlp
from tests.smoothing.models import SHAPE, CustomForwardModel, build_linear_model, randomize_batch_norm

pytestmark = pytest.mark.usefixtures("device", "disable_tf32")


class LinearSubclass(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x).flip(1)


def build_hooked_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 4))
    model[1].register_forward_hook(lambda module, inputs, output: -output)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(1))
    return model


def forward_with_aliasing(module, x):
    y = alias = module.conv(x)
    y += x
    return module.fc((y * alias).flatten(1))


def forward_with_branch(module, x):
    if x.shape[1] != 3:
        raise ValueError
    return SimpleNamespace(logits=module.fc(module.norm(module.conv(x)).relu().flatten(1)))


MODELS = {
    "mlp": lambda: mlp(SHAPE, 4),
    "conv4": lambda: conv4(SHAPE, 4),
    "hooks": build_hooked_model,
    "subclass": lambda: nn.Sequential(nn.Flatten(), LinearSubclass(192, 4)),
    "weight norm": lambda: nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(192, 4))),
    "view": lambda: CustomForwardModel(
        lambda module, x: module.fc(F.relu(module.norm(module.conv(x))).view(x.size(0), -1))
    ),
    "residual": lambda: CustomForwardModel(
        lambda module, x: module.fc(torch.relu(x + module.norm(module.conv(x))).flatten(1))
    ),
    "normalizing": lambda: CustomForwardModel(
        lambda module, x: module.fc(module.conv((x - 0.5) / 0.1).relu().flatten(1))
    ),
    "writes to its input": lambda: CustomForwardModel(lambda module, x: module.fc(x.sub_(0.5).flatten(1))),
    "called twice": lambda: CustomForwardModel(
        lambda module, x: module.fc(module.conv(module.norm(module.conv(x))).flatten(1))
    ),
    "weight used outside": lambda: CustomForwardModel(
        lambda module, x: module.fc(x.flatten(1)) + x.flatten(1).sin() @ module.fc.weight.T
    ),
    "aliased in place": lambda: CustomForwardModel(forward_with_aliasing),
    "branching": lambda: CustomForwardModel(forward_with_branch),
    "float64": lambda: mlp(SHAPE, 4).double(),
    "dictionary": lambda: CustomForwardModel(lambda module, x: {"logits": module.fc(x.flatten(1))}),
    "aliased beside a masked logit": lambda: CustomForwardModel(
        lambda module, x: F.pad(forward_with_aliasing(module, x), (0, 1), value=-1e9)
    ),
    "dropout": lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 4)),
    "reflect padding": lambda: nn.Sequential(nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"), nn.Flatten()),
    "attention": lambda: nn.Sequential(
        nn.Flatten(2), nn.TransformerEncoderLayer(64, 2, 16, batch_first=True), nn.Flatten()
    ),
}


def assert_matches_eager_backend(model, x, sigma=0.5):
    """A function always runs on the eager backend, so with the same seed it gives the expected certificates."""
    dtype, reference = next(model.parameters()).dtype, copy.deepcopy(model).eval()
    actual, expected = (
        Smoothed(candidate, sigma, batch_size=50).certify(x, n=200, alpha=0.05, seed=0)
        for candidate in (model, lambda z: reference.to(z.device)(z.to(dtype)))
    )
    np.testing.assert_array_equal(actual.label, expected.label)
    np.testing.assert_allclose(actual.radius, expected.radius, rtol=1e-6)
    return actual


@pytest.mark.parametrize("name", MODELS)
def test_certificates_match_eager_backend_and_model_is_unchanged(name):
    model, x = randomize_batch_norm(MODELS[name]()), 2 * torch.randn(6, *SHAPE)
    next(model.children()).eval()
    expected_state, expected_x = copy.deepcopy((model.state_dict(), x))
    expected_modes = [module.training for module in model.modules()]
    attributes = [set(vars(module)) for module in model.modules()]
    assert not assert_matches_eager_backend(model, x).abstained.all()
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0, check_stride=True)
    assert [module.training for module in model.modules()] == expected_modes
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(x, expected_x)


@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_hugging_face_classifiers_match_eager_backend(family):
    import transformers

    sizes = {
        "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
        "ViT": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8},
    }
    config = getattr(transformers, f"{family}Config")(num_labels=3, **sizes[family])
    model = randomize_batch_norm(getattr(transformers, f"{family}ForImageClassification")(config))
    assert not assert_matches_eager_backend(model, torch.randn(4, 3, 16, 16)).abstained.all()


def test_large_unperturbed_features_do_not_cause_rounding_errors(device):
    model, x = (
        nn.Sequential(build_linear_model([1.0, 1.0, -1.0], -0.5)),
        torch.tensor([[0.0, 0, 0], [0.99, 2**24, 2**24]]),
    )
    model.to(device)
    actual, expected = (
        Smoothed(candidate, 0.25, mask=[True, False, False]).certify(x, n=200, seed=0)
        for candidate in (model, model.forward)
    )
    np.testing.assert_allclose(actual.radius, expected.radius, atol=0.02)


def test_unperturbed_feature_may_be_categorical(device):
    embedding = nn.Embedding(3, 2).to(device)
    smoothed = Smoothed(lambda x: embedding(x[:, 1].long()) + 0 * x[:, :1], 0.5, mask=[True, False])
    assert smoothed.predict(torch.tensor([[0.0, 2.0]])) == embedding.weight[2].argmax().item()


def test_bfloat16_cast_follows_noise_addition():
    # bfloat16 rounds the interval (255.5, 257) to 256. If x were cast before adding noise, the radius would be 1.
    model = nn.Sequential(build_linear_model([1.0], -256.0), build_linear_model([0.0, 1.0], -1.0))
    certificates = Smoothed(model, 0.25, precision="bfloat16").certify(torch.tensor([[256.75]]), n=20_000, seed=0)
    assert certificates.radius == pytest.approx(0.24, abs=0.011)
