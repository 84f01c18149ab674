"""The fused model equals the original, and sampling uses it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qstrong import Smoothed
from qstrong.models.backbones import conv4, resnet18
from qstrong.smoothing.backends import FusedBackend
from qstrong.smoothing.backends.fusion import fuse_model
from tests.smoothing.models import NAN_SOURCES, SHAPE, CustomForwardModel, build_nan_model, randomize_batch_norm

pytestmark = pytest.mark.usefixtures("device", "disable_tf32")


@given(
    channels=st.sampled_from([1, 2, 4]),
    kernel=st.sampled_from([1, 3, (3, 1), 4]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    grouped=st.booleans(),
    pool=st.sampled_from([nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 2, 1)]),
)
def test_fused_layers_equal_the_original(channels, kernel, stride, dilation, grouped, pool):
    conv = nn.Conv2d(channels, 4, kernel, stride, 1, dilation, channels if grouped else 1)
    model = nn.Sequential(conv, nn.BatchNorm2d(4), nn.ReLU(), pool, nn.Flatten()).eval()
    x, noise = torch.randn(1, channels, 11, 9), torch.randn(5, channels, 11, 9)
    model = randomize_batch_norm(model.extend([nn.Linear(model(x).shape[1], 6), nn.BatchNorm1d(6), nn.ReLU()])).eval()
    with torch.no_grad():
        torch.testing.assert_close(fuse_model(model, torch.float32)(x + noise), model(x + noise))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_fused_resnet_equals_the_original(dtype, tolerance, device):
    model, x = randomize_batch_norm(resnet18(SHAPE, 4)).eval().to(device), torch.randn(2, *SHAPE).to(device)
    with torch.no_grad():
        expected, actual = model(x), fuse_model(model, dtype)(x).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def test_fused_relu_does_not_count_nan_samples():
    model = CustomForwardModel(lambda module, x: module.fc(module.conv(x.sqrt()).relu().flatten(1)))
    # The first input is far from 0, so model validation, which samples around it, encounters no NaN.
    x = torch.stack([torch.full(SHAPE, 50.0), torch.full(SHAPE, -50.0)])
    assert Smoothed(model, 0.1).certify(x, n=100).abstained.tolist() == [False, True]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_sampling_uses_the_fused_backend(channel_count, precision):
    shape = (channel_count, 8, 8)
    smoothed = Smoothed(randomize_batch_norm(conv4(shape, 4)), 0.5, precision=precision)
    smoothed.certify(torch.randn(3, *shape), n=20)
    assert isinstance(smoothed._prepared_model.get_backend(0.5), FusedBackend)


def test_layers_inside_a_module_list_of_an_untraceable_model_are_fused():
    model = CustomForwardModel(
        lambda module, x: module.fc(module.blocks[0](x).flatten(1)) if x.sum() == x.sum() else None
    ).eval()
    model.blocks = nn.ModuleList([nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU())])
    x = torch.randn(2, *SHAPE)
    with torch.no_grad():
        fused = fuse_model(model, torch.float32)
        torch.testing.assert_close(fused(x), model(x))
    assert "forward" in vars(fused.blocks[0]) and "forward" not in vars(model.blocks[0])


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_affine", [True, False])
def test_batch_norm_is_folded_with_or_without_affine_parameters(is_affine, has_bias):
    model = nn.Sequential(
        *(nn.Conv2d(3, 2, 3, bias=has_bias), nn.BatchNorm2d(2, affine=is_affine), nn.Flatten()),
        *(nn.Linear(72, 4, bias=has_bias), nn.BatchNorm1d(4, affine=is_affine)),
    )
    x = 1 + 2 * torch.randn(5, *SHAPE)
    with torch.no_grad():
        model(x)  # Updates the running statistics.
        forward = fuse_model(model.eval(), torch.float32)
        torch.testing.assert_close(forward(x), model(x))
    assert [node.op for node in forward.__self__.graph.nodes] == ["placeholder", "call_module", "call_module", "output"]


def test_fused_model_propagates_nan_through_relu():
    model = CustomForwardModel(lambda module, x: module.conv(x.sqrt()).relu()).eval()
    with torch.no_grad():
        assert fuse_model(model, torch.float32)(-torch.ones(2, *SHAPE)).isnan().all()


@pytest.mark.parametrize("backend", ["auto", "fused"])
@pytest.mark.parametrize("source", NAN_SOURCES)
def test_model_with_nan_logits_abstains(source, backend):
    assert Smoothed(build_nan_model(source), 0.5, backend=backend).certify(torch.randn(3, 4), n=500).abstained.all()


@torch.no_grad()
def test_fused_linear_layer_treats_nan_equally_at_every_batch_size():
    forward = fuse_model(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), torch.float32)
    outputs = [forward(torch.full((row_count, 4), torch.nan))[:2] for row_count in (2, 1_024)]
    torch.testing.assert_close(*outputs, equal_nan=True)
