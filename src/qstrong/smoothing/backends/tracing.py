"""Symbolic tracing with `torch.fx`, and classification of the graph's nodes."""

import operator
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import fx, nn

from qstrong.smoothing.model_state import has_hooks, iter_state_tensors

# "preserves_finite" marks the operators that are not fused, and map finite values to finite values.
type OperatorType = Literal[
    "add",
    "batch_norm",
    "conv",
    "divide",
    "flatten",
    "identity",
    "linear",
    "max_pool",
    "preserves_finite",
    "relu",
    "view",
]

# Modules match by exact type, because a subclass may override `forward`.
_TARGETS_BY_TYPE: dict[OperatorType, list[Any]] = {
    "add": [operator.add, torch.add],
    "batch_norm": [nn.BatchNorm1d, nn.BatchNorm2d],
    "conv": [nn.Conv2d],
    "divide": [operator.truediv],
    "flatten": [nn.Flatten, torch.flatten, "flatten"],
    "identity": [nn.Identity, nn.Dropout, nn.Dropout2d],
    "linear": [nn.Linear],
    "max_pool": [nn.MaxPool2d, F.max_pool2d],
    "preserves_finite": [
        *(nn.AvgPool2d, nn.AdaptiveAvgPool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
        *(operator.sub, operator.mul, operator.getitem, getattr, "size", "reshape", "to"),
    ],
    "relu": [nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"],
    "view": ["view"],
}
_OPERATOR_TYPES = {target: operator_type for operator_type, targets in _TARGETS_BY_TYPE.items() for target in targets}


def trace_module(module: nn.Module) -> fx.GraphModule:
    """Return the graph of `module` called with one tensor."""
    root = nn.Sequential(module)  # Tracing ignores the hooks of the root module.
    return fx.GraphModule(root, _ThreadLocalTracer().trace(root))


def get_called_module(node: fx.Node) -> Any:
    """Return the submodule that a `call_module` node calls."""
    assert node.graph.owning_module is not None
    return node.graph.owning_module.get_submodule(str(node.target))


def get_operator_type(node: fx.Node) -> OperatorType | None:
    """Return the operator that `node` computes, or None if it is unknown or has hooks."""
    if node.op in ("call_function", "call_method"):
        return _OPERATOR_TYPES.get(node.target)
    if node.op != "call_module":
        return None
    module = get_called_module(node)
    return None if has_hooks(module) or len(node.args) != 1 else _OPERATOR_TYPES.get(type(module))


def get_only_user(node: fx.Node, operator_type: OperatorType) -> fx.Node | None:
    """Return the node that consumes the output of `node`, if there is exactly one and it has `operator_type`."""
    users = list(node.users)
    return users[0] if len(users) == 1 and get_operator_type(users[0]) == operator_type else None


def is_batch_flatten(node: fx.Node) -> bool:
    """Return whether `node` computes `flatten(1)`."""
    if get_operator_type(node) != "flatten":
        return False
    if node.op == "call_module":
        module = get_called_module(node)
        return (module.start_dim, module.end_dim) == (1, -1)
    return node.args[1:] == (1,) and not node.kwargs


def get_max_pool_geometry(node: fx.Node) -> tuple[tuple[int, int], ...] | None:
    """Return the kernel size, stride and padding if `node` is 2-D max pooling with no other option, and else None."""
    if get_operator_type(node) != "max_pool":
        return None
    names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    if node.op == "call_module":
        arguments = {**vars(get_called_module(node)), **node.kwargs}
    else:
        arguments = {**dict(zip(names, node.args[1:], strict=False)), **node.kwargs}
    kernel_size, stride, padding, dilation, *flags = map(arguments.get, names)
    geometry = []
    for value in (kernel_size, stride or kernel_size, padding or 0, dilation or 1):
        match value:
            case int():
                geometry.append((value, value))
            case (int(height), int(width)):
                geometry.append((height, width))
            case _:
                return None
    return tuple(geometry[:3]) if geometry[3] == (1, 1) and not any(flags) else None


def is_max_pool_2x2(node: fx.Node) -> bool:
    """Return whether `node` computes `max_pool2d(x, 2)`."""
    return get_max_pool_geometry(node) == ((2, 2), (2, 2), (0, 0))


def find_finite_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose output is finite whenever the input is, barring overflow."""
    finite_nodes: set[fx.Node] = set()
    for node in graph.nodes:
        if finite_nodes.issuperset(node.all_input_nodes) and _preserves_finite(node):
            finite_nodes.add(node)
    return finite_nodes


def _preserves_finite(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return _is_finite(_get_constant(node))
    operator_type = get_operator_type(node)
    if operator_type is None:
        return node.op == "placeholder"
    if node.op == "call_module":
        module = get_called_module(node)
        if operator_type == "batch_norm" and (module.running_var is None or (module.running_var <= -module.eps).any()):
            return False
        return all(map(_is_finite, iter_state_tensors(module)))
    if operator_type == "divide":
        divisor = _get_constant(node.args[1])
        if divisor is None or not torch.as_tensor(divisor).all():
            return False
    return all(_is_finite(argument) for argument in node.args if isinstance(argument, float))


def _get_constant(argument: Any) -> Any:
    """Return the value of a node's `argument`, or None if it is computed at run time."""
    if not isinstance(argument, fx.Node):
        return argument
    return (
        operator.attrgetter(str(argument.target))(argument.graph.owning_module) if argument.op == "get_attr" else None
    )


def _is_finite(value: Any) -> bool:
    return isinstance(value, float | torch.Tensor) and bool(torch.as_tensor(value).to_dense().isfinite().all())


class _ThreadLocalTracer(fx.Tracer):
    """Traces only the calling thread. `fx.Tracer` patches `nn.Module` globally, which would affect other threads."""

    def __init__(self) -> None:
        super().__init__()
        self._thread_id = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # A hook must run on real tensors in every call, not once on proxies.
        # Torchvision's v2 transforms return a proxy unchanged, so a trace would omit them.
        is_transform = type(m).__module__.startswith("torchvision.transforms")
        return has_hooks(m) or is_transform or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread_id:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread_id:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)
