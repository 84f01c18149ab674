"""Finding the autograd nodes that sum gradients over the batch.

The layout of the losses is known, and the layouts of each operation's inputs follow from those of its outputs. They are
propagated through the graph of every step. A node is *batch-separable* if each of its output gradients has a layout,
and *mixed* otherwise. A *reduction node* is a batch-separable node with an edge to a mixed node, which is nearly always
a parameter.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from qstrong.clipping.autograd_graph import AutogradGraph, Edge, Node, get_node_name
from qstrong.clipping.batch_axis_rules import UnknownLayoutError, propagate_layout
from qstrong.clipping.batch_layout import BatchLayout
from qstrong.clipping.grad_samplers import GradSampler, build_grad_sampler
from qstrong.clipping.layout_inference import infer_input_layouts
from qstrong.clipping.registry import find_registered_layer
from qstrong.exceptions import UnsupportedModelError

UNSUPPORTED_NODE_MESSAGES = {
    "CheckpointFunctionBackward": (
        "Reentrant checkpointing computes parameter gradients outside the autograd graph; pass use_reentrant=False."
    ),
    "SyncBatchNormBackward": "SyncBatchNorm mixes samples across processes; use BatchNorm or GroupNorm.",
}


class SeparableNode(NamedTuple):
    node: Node
    output_layouts: dict[int, BatchLayout]  # By output index, for the outputs that the losses depend on.
    edges: dict[int, Edge]  # By input index.
    grad_sampler: GradSampler | None  # That of the registered layer that ends at the node.


@dataclass(slots=True)
class ReductionNode:
    node: Node
    output_layouts: dict[int, BatchLayout]
    reduced_edges: dict[int, Edge]  # By input index, for the inputs whose gradient is summed over the batch.
    grad_sampler: GradSampler | None  # None selects the fallback path.
    is_deferred: bool  # The backward pass does not run a node without a separable input, so no hook can be used.


def find_reduction_nodes(
    losses: Tensor, graph: AutogradGraph, use_registered_layers: bool
) -> tuple[list[ReductionNode], list[SeparableNode]]:
    """Return the reduction nodes and all batch-separable nodes of `losses`, in topological order.

    `use_registered_layers` enables the rules from `register_rule`.
    """
    reduction_nodes = []
    separable_nodes, mixed_nodes = _propagate_layouts(losses, graph, use_registered_layers)
    for node, output_layouts, edges, grad_sampler in separable_nodes:
        reduced_edges, has_separable_input = {}, False
        for input_index, edge in edges.items():
            if edge[0] in mixed_nodes:
                reduced_edges[input_index] = edge
            else:
                has_separable_input = True
        if reduced_edges:
            if grad_sampler and 0 in reduced_edges:  # A registered rule gives no grad sample for the layer's input.
                return find_reduction_nodes(losses, graph, use_registered_layers=False)
            if grad_sampler is None and 0 in output_layouts and len(output_layouts) == 1:
                grad_sampler = build_grad_sampler(node, output_layouts[0], reduced_edges)
            is_deferred = not has_separable_input
            reduction_nodes.append(ReductionNode(node, output_layouts, reduced_edges, grad_sampler, is_deferred))
    return reduction_nodes, separable_nodes


def _propagate_layouts(
    losses: Tensor, graph: AutogradGraph, use_registered_layers: bool
) -> tuple[list[SeparableNode], set[Node]]:
    """Return the batch-separable nodes, each after all consumers of its outputs, and the mixed nodes."""
    root: Node = losses.grad_fn
    pending_consumer_counts, ready_nodes, mixed_nodes = graph.consumer_counts.copy(), [root], set(graph.leaves)
    layouts: dict[Node, dict[int, BatchLayout]] = {root: {losses.output_nr: BatchLayout(losses.shape[0], 1)}}
    separable_nodes: list[SeparableNode] = []
    while ready_nodes:
        node = ready_nodes.pop()
        if get_node_name(node) in UNSUPPORTED_NODE_MESSAGES:
            raise UnsupportedModelError(UNSUPPORTED_NODE_MESSAGES[get_node_name(node)])
        edges, non_leaf_edges = graph.edges[node], {}
        for input_index, edge in edges.items():
            if (child := edge[0]) in pending_consumer_counts:
                non_leaf_edges[input_index] = edge
                pending_consumer_counts[child] -= 1
                if not pending_consumer_counts[child]:
                    ready_nodes.append(child)
        if node in mixed_nodes:
            mixed_nodes.update(child for child, _ in non_leaf_edges.values())
        elif output_layouts := layouts.get(node):  # A node inside a registered layer has no layouts.
            input_layouts: dict[int, BatchLayout | None]
            if use_registered_layers and (layer_node := find_registered_layer(node, output_layouts, graph)):
                edges, input_layouts, grad_sampler = layer_node
                mixed_nodes.update(child for index, (child, _) in edges.items() if index not in input_layouts)
            else:
                input_layouts, grad_sampler = _compute_input_layouts(node, output_layouts, non_leaf_edges), None
            for input_index, layout in input_layouts.items():
                child, output_index = edges[input_index]
                if layout is None or layouts.setdefault(child, {}).setdefault(output_index, layout) != layout:
                    mixed_nodes.add(child)
            separable_nodes.append(SeparableNode(node, output_layouts, edges, grad_sampler))
    return separable_nodes, mixed_nodes


def _compute_input_layouts(
    node: Node, output_layouts: dict[int, BatchLayout], edges: dict[int, Edge]
) -> dict[int, BatchLayout | None]:
    """Return the layout along each of `edges`, from a batch-axis rule if one applies and numerically otherwise."""
    input_layouts: dict[int, BatchLayout | None] = {}
    try:
        for input_index, edge in edges.items():
            for output_index, output_layout in output_layouts.items():
                layout = propagate_layout(node, output_index, output_layout, input_index, edge)
                if input_layouts.setdefault(input_index, layout) != layout:
                    input_layouts[input_index] = None
    except UnknownLayoutError:
        return infer_input_layouts(node, output_layouts, edges)
    return input_layouts
