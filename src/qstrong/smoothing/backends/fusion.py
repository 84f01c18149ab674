"""Operator fusion on a traced copy of a model. The caller must check the result against the original."""

import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends.fused_layers import FusedConv, FusedLayer, FusedLinear, max_pool_2x2
from qstrong.smoothing.backends.tracing import (
    find_finite_nodes,
    get_called_module,
    get_only_user,
    get_operator_type,
    is_batch_flatten,
    is_max_pool_2x2,
    trace_module,
)
from qstrong.smoothing.device_policy import has_slow_max_pool
from qstrong.smoothing.model_state import has_hooks, iter_state_tensors

logger = logging.getLogger(__name__)

_FEATURE_TOLERANCE = 1e-3
# Marks the node of the whole model's input. Unlike a submodule's input, it has no NaN and may be overwritten.
IS_NOISE_BUFFER_KEY = "is_noise_buffer"

type GraphPass = Callable[[fx.GraphModule], None]


def fuse_model(model: nn.Module, dtype: torch.dtype, int8_pass: GraphPass | None = None) -> Callable[[Tensor], Any]:
    """Fuse the whole model if it can be traced, and otherwise each submodule that can. `model` is not modified.

    The returned function may overwrite its argument. Raises `UnsupportedModelError` if the traced model has no
    fusable layer. `int8_pass` is applied to each fused graph. With it every ReLU is fused, because int8 has no NaN.
    """
    # The memo makes the copy reference the original's parameters and buffers.
    model = copy.deepcopy(model, {id(tensor): tensor for tensor in iter_state_tensors(model)})
    graph_module = _try_trace(model, logging.INFO)
    if graph_module is None:
        _fuse_children(model, dtype, int8_pass)
        return model
    graph_module.graph.find_nodes(op="placeholder")[0].meta[IS_NOISE_BUFFER_KEY] = True
    if not _fuse_graph(graph_module, dtype, find_finite_nodes(graph_module.graph), int8_pass):
        raise UnsupportedModelError("The model has no layer to fuse.")
    return graph_module.forward


def fuse_if_equivalent(model: nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the fused model if its output for `example` matches that of `model`, and otherwise `model`.

    One example is enough for feature extraction, but not for certification, which uses `EquivalenceChecker`.
    """
    expected = model(example)
    try:
        fused_model = fuse_model(model, torch.float32)
        error_norm = (fused_model(example.clone()) - expected).norm()
    except Exception as error:  # Copying and running a rewritten model executes arbitrary code of the caller.
        logger.info("Fusion failed; using the unfused model: %s", repr(error))
        return model
    if error_norm <= _FEATURE_TOLERANCE * expected.norm():
        return fused_model
    logger.info(
        "The fused model failed the equivalence check with relative error %.3g; using the unfused model.",
        float(error_norm / expected.norm()),
    )
    return model


def _try_trace(module: nn.Module, log_level: int) -> fx.GraphModule | None:
    try:
        return trace_module(module)
    except Exception as error:  # Data-dependent code can raise any exception when it receives the tracer's proxies.
        logger.log(log_level, "Tracing %s failed; fusing its submodules: %s", type(module).__name__, repr(error))
        return None


def _fuse_children(parent: nn.Module, dtype: torch.dtype, int8_pass: GraphPass | None) -> None:
    for child in parent.children():
        is_traceable = len(inspect.signature(child.forward).parameters) == 1 and not has_hooks(child)
        graph_module = _try_trace(copy.copy(child), logging.DEBUG) if is_traceable else None
        if graph_module is not None and _fuse_graph(graph_module, dtype, set(), int8_pass):
            # Replace only `forward`, because the parent may read the child's other attributes.
            child.forward = graph_module.forward
        else:  # This includes a ModuleList, which traces as one opaque call.
            _fuse_children(child, dtype, int8_pass)


def _fuse_graph(
    graph_module: fx.GraphModule, dtype: torch.dtype, finite_nodes: set[fx.Node], int8_pass: GraphPass | None
) -> bool:
    """Rewrite `graph_module` in place, and return whether any layer was fused."""
    replaces_max_pool = all(has_slow_max_pool(parameter.device) for parameter in graph_module.parameters())
    for node in list(graph_module.graph.nodes):
        operator_type = get_operator_type(node)
        if operator_type == "identity":
            _remove_node(node, node.args[0])
        elif operator_type == "view" and not isinstance(node.args[-1], torch.dtype):
            node.target = "reshape"  # `view` cannot flatten a channels-last feature map.
        elif replaces_max_pool and is_max_pool_2x2(node):
            node.op, node.target, node.args, node.kwargs = "call_function", max_pool_2x2, node.args[:1], {}
    fusable_nodes = [node for node in graph_module.graph.nodes if _is_fusable(node)]
    if not fusable_nodes:
        return False
    finite_nodes = finite_nodes if int8_pass is None else set(graph_module.graph.nodes)
    for node in fusable_nodes:
        layer = _fuse_adjacent_operators(node, dtype, finite_nodes)
        node.target = f"fused_{node.name}"
        graph_module.add_submodule(node.target, layer)
    if int8_pass is not None:
        int8_pass(graph_module)
    graph_module.recompile()
    return True


def _is_fusable(node: fx.Node) -> bool:
    if get_operator_type(node) == "conv":
        conv = get_called_module(node)
        return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return get_operator_type(node) == "linear"


def _fuse_adjacent_operators(node: fx.Node, dtype: torch.dtype, finite_nodes: set[fx.Node]) -> FusedLayer:
    """Return the fused layer for `node`, and remove the operators that it includes from the graph.

    Those are a preceding flatten, and a following BatchNorm, residual addition and ReLU.
    """
    layer_class = FusedConv if get_operator_type(node) == "conv" else FusedLinear
    layer: FusedLayer = layer_class(get_called_module(node), dtype)
    (input_node,) = node.all_input_nodes
    if isinstance(layer, FusedLinear) and is_batch_flatten(input_node) and len(input_node.users) == 1:
        layer.flattens_input = True
        _remove_node(input_node, input_node.args[0])
    if (norm := get_only_user(node, "batch_norm")) and get_called_module(norm).num_features == len(layer.weight):
        layer.fold_batch_norm(get_called_module(norm))
        _remove_node(norm, node)
    if isinstance(layer, FusedConv) and (addition := get_only_user(node, "add")) and not addition.kwargs:
        residuals = [operand for operand in addition.all_input_nodes if operand is not node]
        # Nodes compare by graph order: the residual must be computed before the convolution.
        if len(residuals) == 1 and residuals[0] < node and residuals[0].op != "get_attr":
            node.args = (*node.args, residuals[0])
            _remove_node(addition, node)
    # oneDNN's ReLU maps NaN to 0, so a non-finite sample would be counted toward a class.
    if (relu := get_only_user(node, "relu")) and relu in finite_nodes and layer.has_finite_parameters():
        layer.has_relu = True
        _remove_node(relu, node)
    return layer


def _remove_node(node: fx.Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
