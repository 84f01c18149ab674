"""The private and undocumented PyTorch APIs that smoothing uses. A change to one would otherwise cause a fallback."""

import pytest
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from qstrong.smoothing.backends.fused_layers import FusedConv, FusedLinear
from qstrong.smoothing.backends.tracing import trace_module
from qstrong.smoothing.batch_size import measure_activation_bytes
from qstrong.smoothing.device_policy import supports_cudnn, supports_onednn
from qstrong.smoothing.model_state import ModelSnapshot, has_hooks

CPU = torch.device("cpu")
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def dtype(request):
    if request.param == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("needs bfloat16 in oneDNN")
    return request.param


def assert_close_in_dtype(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 5e-2)


@needs_onednn
def test_onednn_support_queries():
    assert supports_onednn(torch.float32, CPU) is True
    assert isinstance(supports_onednn(torch.bfloat16, CPU), bool)


@needs_onednn
@pytest.mark.parametrize("has_relu", [True, False])
@pytest.mark.parametrize("has_residual", [True, False])
@torch.no_grad()
def test_onednn_convolution_kernels(has_residual, has_relu, dtype):
    # PyTorch has no bfloat16 kernel for a grouped convolution with a residual and a ReLU.
    groups = 1 if has_residual else 2
    # Distinct padding, stride and dilation detect a change in the argument order.
    conv, x = nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=3, groups=groups), torch.randn(2, 4, 12, 11)
    residual = torch.randn_like(conv(x)) if has_residual else None
    expected = conv(x) + residual if has_residual else conv(x)
    layer = FusedConv(conv, dtype)
    layer.has_relu = has_relu
    assert layer.uses_onednn
    assert_close_in_dtype(layer(x, residual), expected.relu() if has_relu else expected, dtype)
    assert layer._get_packed_parameters(x)[0].is_mkldnn


@needs_onednn
@pytest.mark.parametrize("has_relu", [True, False])
@torch.no_grad()
def test_onednn_linear_kernel(has_relu, dtype):
    linear_layer, x = nn.Linear(5, 3), torch.randn(200, 5)
    layer = FusedLinear(linear_layer, dtype)
    layer.has_relu = has_relu
    assert layer.uses_onednn
    assert_close_in_dtype(layer(x), linear_layer(x).relu() if has_relu else linear_layer(x), dtype)
    assert layer._get_packed_parameters(x)[0].is_mkldnn


@pytest.mark.parametrize(
    ("name", "expected_arguments"),
    [
        ("cudnn_convolution_relu", "self weight bias stride padding dilation groups"),
        ("cudnn_convolution_add_relu", "self weight z alpha bias stride padding dilation groups"),
    ],
)
def test_cudnn_kernel_signatures(name, expected_arguments):
    assert callable(getattr(torch, name))
    schema = getattr(torch.ops.aten, name).default._schema
    assert [argument.name for argument in schema.arguments] == expected_arguments.split()


def test_cudnn_support_query(device):
    assert supports_cudnn(torch.ones(1, device=device)) is (device == "cuda")


@pytest.mark.parametrize("norm_class", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_batch_norm_layers_derive_from_the_private_base_class(norm_class):
    assert issubclass(norm_class, _BatchNorm)


def test_instance_norm_does_not_derive_from_the_private_base_class():
    assert not issubclass(nn.InstanceNorm2d, _BatchNorm)


@pytest.mark.parametrize("method", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("with_kwargs", [True, False])
def test_forward_hooks_are_visible_in_the_private_dictionaries(method, with_kwargs):
    module = nn.Linear(1, 2)
    snapshot = ModelSnapshot(module)
    with getattr(module, method)(lambda *args: None, with_kwargs=with_kwargs):
        assert has_hooks(module)
        assert not snapshot.is_current()
    assert not has_hooks(module)
    assert snapshot.is_current()


def test_fx_nodes_compare_by_graph_order():
    input_node, relu_node, _ = trace_module(nn.ReLU()).graph.nodes
    assert input_node < relu_node and not relu_node < input_node


def test_torch_function_mode_observes_activations_and_excludes_weights():
    model = nn.Sequential(nn.Linear(2, 100), nn.Linear(100, 2))
    assert measure_activation_bytes(lambda x: model(x) + model[0].weight.repeat(50, 1).sum(), torch.ones(8, 2)) == 400
