"""The private PyTorch APIs that clipping relies on. Many changes to them would raise no error in the clipper."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from qstrong import clipping
from qstrong.clipping import QuantileClipper, batch_axis_rules, reduction_nodes, tensor_ops
from qstrong.clipping.autograd_graph import (
    expand_node_names,
    get_node_name,
    resolve_leaf,
    run_backward,
    run_node_backward,
    traverse_graph,
)
from qstrong.clipping.batch_axis_rules import BATCH_AXIS_RULES, BATCH_NORM_NODES, LAYOUT_PRESERVING_NODES
from qstrong.clipping.distributed import get_process_group, track_ddp_wrapper
from qstrong.clipping.fallback import zero_nonfinite_saved_tensors
from qstrong.clipping.grad_samplers import GRAD_SAMPLER_BUILDERS
from qstrong.exceptions import UnsupportedModelError

# The `_saved_*` attributes that the rules read, by node. The classes of GPU-only nodes exist in every build.
SAVED_ATTRIBUTES = {
    "Add0 Sub0": "alpha",
    "Addmm0": "alpha beta mat1",
    "ConstantPadNd0": "pad",
    "Convolution0": "dilation groups input output_padding padding stride transposed weight",
    "CudnnBatchNorm0 MiopenBatchNorm0": "epsilon input result1 result2 running_mean running_var training",
    "Embedding0": "indices padding_idx scale_grad_by_freq sparse",
    "FusedRmsNorm0": "input normalized_shape result1",
    "MkldnnRnnLayer0": "input",
    "Mm0": "self",
    "Mul0": "other self",
    "NativeBatchNorm0": "eps input result1 result2 running_mean running_var training",
    "NativeGroupNorm0": "group input result1 result2",
    "NativeLayerNorm0": "input normalized_shape result1 result2",
    "Permute0": "dims",
    "Repeat0": "repeats",
    "Stack0": "dim",
    "Transpose0": "dim0 dim1",
}

# For each node with a grad sampler, a public function of a (4, 4) tensor that creates it on every device.
GRAD_SAMPLER_OPERATIONS = {
    "AddBackward0": lambda x: x + x,
    "AddmmBackward0": lambda x: F.linear(x, x, x[0]),
    "ConvolutionBackward0": lambda x: F.conv1d(x[None], x[..., None]),
    "EmbeddingBackward0": lambda x: F.embedding(torch.arange(2), x),
    "ExpandBackward0": lambda x: x.expand(2, 4, 4),
    "MmBackward0": lambda x: F.linear(x, x),
    "MulBackward0": lambda x: x * x,
    "NativeGroupNormBackward0": lambda x: F.group_norm(x, 2),
    "NativeLayerNormBackward0": lambda x: F.layer_norm(x, (4,)),
    "RepeatBackward0": lambda x: x.repeat(2, 1),
    "SubBackward0": lambda x: x - x,
}


class ScaleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.factor = factor
        return factor * x

    @staticmethod
    def backward(ctx, output_grad):
        return None, ctx.factor * output_grad


@pytest.fixture
def x():
    return torch.randn(4, 4, requires_grad=True)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_active_ddp_module_is_set_only_during_forward(process_group, x):
    model, active_modules = nn.Linear(4, 2), []
    model.register_forward_pre_hook(lambda *_: active_modules.append(DistributedDataParallel._get_active_ddp_module()))
    track_ddp_wrapper(model)
    wrapper = DistributedDataParallel(model)
    model(x)
    assert get_process_group(model) is None
    wrapper(x)
    assert active_modules == [None, wrapper]
    assert DistributedDataParallel._get_active_ddp_module() is None
    assert get_process_group(model) is process_group


def test_unsupported_node_names_match_pytorch(x):
    checkpoint_node = checkpoint(torch.sin, x, use_reentrant=True).grad_fn
    expected = {get_node_name(checkpoint_node), SyncBatchNorm._backward_cls.__name__}
    assert set(reduction_nodes.UNSUPPORTED_NODE_MESSAGES) == expected


def test_sync_batch_norm_module_creates_unsupported_node(process_group, monkeypatch):
    """The real forward needs several GPUs, so this stubs the device check, the world size and the computation."""
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "cpu")
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(SyncBatchNorm, "forward", staticmethod(lambda ctx, x, *args: x.clone()))
    model = nn.SyncBatchNorm(4)
    losses = model(torch.randn(3, 4)).sum(1)
    with pytest.raises(UnsupportedModelError, match="SyncBatchNorm mixes samples"):
        QuantileClipper(model).backward(losses)


def test_node_names_in_rule_tables_exist():
    names = {*BATCH_AXIS_RULES, *LAYOUT_PRESERVING_NODES, *GRAD_SAMPLER_BUILDERS}
    assert [name for name in names if not hasattr(torch._C._functions, name)] == []


def test_public_operations_create_nodes_with_grad_samplers(x):
    assert set(GRAD_SAMPLER_BUILDERS) == {*GRAD_SAMPLER_OPERATIONS, *BATCH_NORM_NODES, "FusedRmsNormBackward0"}
    actual = [get_node_name(operation(x).grad_fn) for operation in GRAD_SAMPLER_OPERATIONS.values()]
    assert actual == list(GRAD_SAMPLER_OPERATIONS)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_creates_known_node(training):
    """Under another node name, BatchNorm would count as mixing samples, which changes the per-sample gradients."""
    assert get_node_name(nn.BatchNorm2d(2).train(training)(torch.randn(3, 2, 4, 4)).grad_fn) in BATCH_NORM_NODES


@pytest.mark.parametrize(
    "build_layer",
    [
        *(nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.Dropout, nn.Flatten),
        lambda: nn.MaxPool2d(2),
        lambda: nn.AvgPool2d(2),
        lambda: nn.AdaptiveAvgPool2d(1),
        lambda: nn.Softmax(1),
        lambda: nn.RMSNorm(4),
        lambda: nn.InstanceNorm2d(2, affine=True),
        lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)),
    ],
)
def test_common_layers_create_only_nodes_with_rules(build_layer):
    """A node without a rule is only slower, so no comparison with the reference detects it."""
    outputs = build_layer()(torch.randn(3, 2, 4, 4, requires_grad=True) * 2)
    losses = F.cross_entropy(outputs.flatten(1), torch.tensor([0, 1, 0]), reduction="none")
    names = set(map(get_node_name, traverse_graph(losses.grad_fn).edges))
    assert names - {*BATCH_AXIS_RULES, *LAYOUT_PRESERVING_NODES, *GRAD_SAMPLER_BUILDERS} == set()


def test_casts_and_views_resolve_to_leaf(x):
    assert get_node_name(x.t().grad_fn) == "TBackward0"
    assert get_node_name(x.double().grad_fn) == "ToCopyBackward0"
    assert resolve_leaf(x.double().t().reshape(2, 8).unsqueeze(0).grad_fn).variable is x
    assert resolve_leaf(x.exp().grad_fn) is None


def test_saved_attributes_exist():
    dim_nodes = [name for name, rule in BATCH_AXIS_RULES.items() if rule is batch_axis_rules._propagate_along_dim]
    expected = [(name, "dim") for name in dim_nodes] + [
        (name, attribute)
        for short_names, attributes in SAVED_ATTRIBUTES.items()
        for name in expand_node_names(short_names)
        for attribute in attributes.split()
    ]
    node_classes = vars(torch._C._functions)
    assert [(name, suffix) for name, suffix in expected if not hasattr(node_classes[name], f"_saved_{suffix}")] == []


def test_saved_attribute_table_covers_source():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(clipping.__file__).parent.glob("*.py"))
    assert set(re.findall(r"\._saved_(\w+)", source)) == set(" ".join(SAVED_ATTRIBUTES.values()).split())


def test_negative_integers_are_saved_as_unsigned(x):
    assert x.softmax(-1).grad_fn._saved_dim == 2**64 - 1
    assert F.embedding(torch.arange(2), x).grad_fn._saved_padding_idx == 2**64 - 1


def test_normalization_nodes_save_mean_and_inverse_std(x):
    for outputs, axis in [(nn.BatchNorm1d(4)(x), 0), (nn.GroupNorm(1, 4)(x), 1), (nn.LayerNorm(4)(x), 1)]:
        variance, mean = torch.var_mean(x, axis, correction=0)
        torch.testing.assert_close(outputs.grad_fn._saved_result1.flatten(), mean)
        torch.testing.assert_close(outputs.grad_fn._saved_result2.flatten(), (variance + 1e-5).rsqrt())


def test_raw_saved_tensors_can_be_replaced(x):
    factor = torch.tensor([1, math.nan, math.inf, 2])
    node = (x * factor).grad_fn
    assert {name for name in dir(node) if name.startswith("_raw_saved_")} == {"_raw_saved_self", "_raw_saved_other"}
    assert node._raw_saved_self.data is None
    assert node._raw_saved_other.unpack_hook is None
    zero_nonfinite_saved_tensors(node)
    assert node._raw_saved_other.unpack_hook is not None
    assert node._saved_other.tolist() == [1, 0, 0, 2]
    assert factor.isfinite().tolist() == [True, False, False, True]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN.")
def test_onednn_lstm_saves_gates_in_byte_tensor():
    outputs, _ = nn.LSTM(2, 3, device="cpu")(torch.full((4, 2, 2), math.nan, device="cpu"))
    (node,) = (n for n in traverse_graph(outputs.grad_fn).edges if get_node_name(n) == "MkldnnRnnLayerBackward0")
    assert node._raw_saved_result3.data.dtype == torch.uint8
    assert node._saved_result3.view(torch.float32).isnan().any()
    zero_nonfinite_saved_tensors(node)
    assert node._saved_result3.view(torch.float32).isfinite().all()


def test_input_metadata_describes_forward_outputs(x):
    node = x.double().split([1, 3])[0].grad_fn
    actual = [(metadata.shape, metadata.dtype, metadata.device) for metadata in node._input_metadata]
    assert actual == [([1, 4], torch.float64, x.device), ([3, 4], torch.float64, x.device)]  # Lists, not torch.Size.


def test_builtin_node_can_run_alone(x):
    bias = torch.zeros(4, requires_grad=True)
    actual = run_node_backward((x - bias).grad_fn, [torch.ones(4, 4)])
    torch.testing.assert_close(actual, [torch.ones(4, 4), torch.full((4,), -4.0)])
    assert x.grad is None


def test_custom_function_node_exposes_its_class_and_can_run_alone(x):
    node = ScaleFunction.apply(3, x).grad_fn
    assert isinstance(node, BackwardCFunction)
    assert (node._forward_cls, get_node_name(node)) == (ScaleFunction, "ScaleFunctionBackward")
    torch.testing.assert_close(run_node_backward(node, [torch.ones(4, 4)]), [torch.full((4, 4), 3.0)])


def test_execution_engine_argument_order(x):
    node, output_grad = x.exp().grad_fn, torch.ones(4, 4)
    inputs = [node.next_functions[0], (x.sin().grad_fn, 0)]
    gradient, unreachable_grad = run_backward([(node, 0)], [output_grad], inputs, retain_graph=True)
    torch.testing.assert_close(gradient, x.exp())
    assert (x.grad, unreachable_grad, gradient.requires_grad) == (None, None, False)
    run_backward([(node, 0)], [output_grad])
    torch.testing.assert_close(x.grad, gradient)
    with pytest.raises(RuntimeError, match="second time"):
        run_backward([(node, 0)], [output_grad])


def test_version_counter_tracks_accumulation_and_detached_tensors(x):
    x.sum().backward()
    detached_grad, version = x.grad.detach(), x.grad._version
    x.sum().backward()
    assert detached_grad._version == x.grad._version > version


@pytest.mark.skipif(not tensor_ops._HAS_MKL_AND_ONEDNN, reason="PyTorch was built without MKL or oneDNN.")
def test_onednn_linear_matches_matmul(monkeypatch):
    monkeypatch.setattr(tensor_ops, "_MIN_ONEDNN_PRODUCT_SIZE", 0)
    monkeypatch.setattr(tensor_ops, "IS_MKL_SLOW", True)
    activations, output_grad = torch.randn(5, 3, device="cpu"), torch.randn(5, 4, device="cpu")
    actual = tensor_ops.compute_linear_weight_grad(activations, output_grad)
    torch.testing.assert_close(actual, output_grad.T @ activations)
