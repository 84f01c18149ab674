"""Traversing and running the autograd graph, through PyTorch's untyped and partly private node interface.

"Input" and "output" refer to a node's forward operation. The input index of an edge is its position in
`node.next_functions`. `tests/clipping/test_torch_internals.py` covers each private API that this package uses.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, _engine_run_backward

Node = Any
Edge = tuple[Node, int]  # A node and the index of one of its outputs, which together identify a tensor.
Gradients = Sequence[Tensor | None]


def get_node_name(node: Node) -> str:
    """Return a name such as "AddmmBackward0". A custom Function's node name ends in "Backward", so none collides."""
    return type(node).__name__


def expand_node_names(short_names: str) -> frozenset[str]:
    """Expand "Add0 Mean1" to {"AddBackward0", "MeanBackward1"}."""
    return frozenset(f"{name[:-1]}Backward{name[-1]}" for name in short_names.split())


RESHAPE_NODES = expand_node_names(
    "Alias0 Clone0 ReshapeAlias0 Squeeze0 Squeeze1 Squeeze2 ToCopy0 UnsafeView0 Unsqueeze0 View0"
)
TRANSPOSE_NODES = expand_node_names("Permute0 T0 Transpose0")
_NORM_PRESERVING_NODES = RESHAPE_NODES | TRANSPOSE_NODES


def get_shape(edge: Edge) -> list[int]:
    """Return the shape of the tensor that `edge` identifies."""
    return edge[0]._input_metadata[edge[1]].shape


def resolve_leaf(node: Node) -> Node | None:
    """Return the leaf that `node` is, or is a cast, reshape or transpose of, else None. These all preserve norms."""
    while (name := type(node).__name__) in _NORM_PRESERVING_NODES:
        node = node.next_functions[0][0]
    return node if name == "AccumulateGrad" else None


class AutogradGraph(NamedTuple):
    edges: dict[Node, dict[int, Edge]]  # The edges of each node by input index, for the inputs that require a gradient.
    consumer_counts: dict[Node, int]  # The number of edges that lead to each of those nodes.
    leaves: dict[Node, Node]  # The nodes at which the traversal ends, each with its result of `resolve_leaf`.


def traverse_graph(root: Node, stop_node: Node = None) -> AutogradGraph:
    """Return the graph that is reachable from `root` without passing through `stop_node`."""
    edges, consumer_counts, leaves = graph = AutogradGraph({}, {root: 0}, {})
    stack = [root]
    while stack:
        node = stack.pop()
        edges[node] = node_edges = {}
        for input_index, edge in enumerate(node.next_functions):
            if (child := edge[0]) is None or child is stop_node:
                continue
            node_edges[input_index] = edge
            if child in consumer_counts:
                consumer_counts[child] += 1
            elif (leaf := resolve_leaf(child)) is not None:
                leaves[child] = leaf
            else:
                consumer_counts[child] = 1
                stack.append(child)
    return graph


def find_reachable_leaves(node: Node) -> Iterable[Node]:
    leaf = resolve_leaf(node)
    return traverse_graph(node).leaves.values() if leaf is None else [leaf]


def run_backward(
    outputs: Sequence[Edge], output_grads: Sequence[Tensor], inputs: Sequence[Edge] = (), retain_graph: bool = False
) -> Gradients:
    """Run `torch.autograd.grad` with respect to `inputs`, or `torch.autograd.backward` if `inputs` is empty.

    This calls the engine directly. Those two functions repeat its checks in Python, which takes a tenth of a small
    network's training step.
    """
    output_edges, input_edges = (tuple([GradientEdge(*edge) for edge in edges]) for edges in (outputs, inputs))
    create_graph, allow_unreachable, accumulate_grad = False, True, not inputs
    return _engine_run_backward(
        output_edges, tuple(output_grads), retain_graph, create_graph, input_edges, allow_unreachable, accumulate_grad
    )


def run_node_backward(node: Node, output_grads: Gradients) -> list[Tensor | None]:
    """Run only `node`, on one gradient per output, and return one gradient per entry of `node.next_functions`."""
    if isinstance(node, BackwardCFunction):
        input_grads = _run_custom_function_backward(node, output_grads)
    else:
        input_grads = node(*output_grads)
        input_grads = input_grads if isinstance(input_grads, tuple) else (input_grads,)
    return [
        None if gradient is None or edge[0] is None else _sum_to_shape(gradient, get_shape(edge))
        for gradient, edge in zip(input_grads, node.next_functions, strict=True)
    ]


def _sum_to_shape(gradient: Tensor, shape: list[int]) -> Tensor:
    """Undo broadcasting. A sparse `gradient` of the right shape remains sparse."""
    return gradient if list(gradient.shape) == shape else gradient.to_dense().sum_to_size(shape)


def _run_custom_function_backward(node: Node, output_grads: Gradients) -> Gradients:
    materialized_grads = [
        torch.zeros(metadata.shape, dtype=metadata.dtype, device=metadata.device) if gradient is None else gradient
        for gradient, metadata in zip(output_grads, node._input_metadata, strict=True)
    ]
    results = node.apply(*materialized_grads)
    results = results if isinstance(results, tuple) else (results,)
    # Every argument has a result, but only a tensor has an edge. Those that require a gradient correspond in order.
    input_grads = iter([result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed])
    return [None if child is None else next(input_grads) for child, _ in node.next_functions]
