"""The second backward pass, which gives the gradient of Σᵢ factorᵢ·lossᵢ in a model with batch statistics.

BatchNorm's backward makes the gradients of its rows sum to zero. Weighting those rows afterwards breaks the
cancellation, and leaves a gradient that belongs to no loss. The weights must therefore be applied *before* that
backward, and all nodes from there on must run again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from qstrong.clipping.autograd_graph import Edge, Gradients, Node, get_node_name, get_shape
from qstrong.clipping.batch_axis_rules import BATCH_NORM_NODES
from qstrong.clipping.batch_layout import scale_output_grads
from qstrong.clipping.reduction_nodes import SeparableNode


class SecondPass:
    """A backward pass over `separable_nodes`, whose first element dominates the others.

    Attributes:
        nodes: The nodes that run again. Their grad samples are used only for the norms.
        start: The node at which the pass starts.
    """

    def __init__(self, separable_nodes: Sequence[SeparableNode]) -> None:
        self.nodes = {separable_node.node for separable_node in separable_nodes}
        self.start = separable_nodes[0]
        self._output_grads: Gradients = ()

    def record_output_grads(self, output_grads: Gradients) -> None:
        """Store the output gradients of `start` from the first pass."""
        self._output_grads = output_grads

    @contextmanager
    def provide_roots(self, factors: Tensor) -> Iterator[list[tuple[Edge, Tensor]]]:
        """Yield the edges and weighted gradients from which to run the pass, inside the `with` block."""
        node = self.start.node
        scaled_grads = tuple(scale_output_grads(self._output_grads, self.start.output_layouts, factors))
        self._output_grads = ()
        # The gradients already include the effect of any tensor hook. The pre-hook discards its second application.
        with node.register_prehook(lambda _: scaled_grads):
            yield [((node, index), gradient) for index, gradient in enumerate(scaled_grads) if gradient is not None]


def plan_second_pass(separable_nodes: Sequence[SeparableNode]) -> SecondPass | None:
    """Return the shortest pass that covers all batch statistics, or None if there are none.

    `separable_nodes` is in topological order, starting at the losses.
    """
    nodes = {separable_node.node for separable_node in separable_nodes}
    if BATCH_NORM_NODES.isdisjoint(map(get_node_name, nodes)):
        return None
    start_index, pending_nodes = 0, set[Node]()
    for index, (node, _, edges, _) in enumerate(separable_nodes):
        pending_nodes.discard(node)
        if not pending_nodes:  # Every path from the losses to a later node passes through this one.
            start_index = index
        if _uses_batch_statistics(node):
            return SecondPass(separable_nodes[start_index:])
        pending_nodes.update(child for child, _ in edges.values() if child in nodes)
    return None


def _uses_batch_statistics(node: Node) -> bool:
    """InstanceNorm creates the same node, but with a single row."""
    return get_node_name(node) in BATCH_NORM_NODES and node._saved_training and get_shape((node, 0))[0] > 1
