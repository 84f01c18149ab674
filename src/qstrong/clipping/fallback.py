"""The fallback path: one autograd pass per sample, over only the part of the graph that has no grad sampler."""

from functools import partial

import torch
from torch import Tensor

from qstrong.clipping.autograd_graph import Edge, Gradients, Node, get_node_name, run_backward, run_node_backward
from qstrong.clipping.batch_layout import scale_output_grads
from qstrong.clipping.compiled_nodes import copy_donated_buffer
from qstrong.clipping.grad_sample import GradSample
from qstrong.clipping.reduction_nodes import ReductionNode
from qstrong.clipping.tensor_ops import upcast_to_float32

EdgeGradSample = tuple[Edge, GradSample]  # The grad sample from one use of the tensor that the edge identifies.


class FallbackNode:
    """A reduction node without a grad sampler. Its backward is rerun on `output_grads` scaled per sample."""

    def __init__(self, reduction: ReductionNode, output_grads: Gradients) -> None:
        self.reduction, self._output_grads = reduction, output_grads

    def compute_weighted_sums(self, factors: Tensor) -> list[tuple[Edge, Tensor]]:
        """Return each reduced edge with the sum of its per-sample gradients, weighted by `factors` (batch,)."""
        scaled_grads = scale_output_grads(self._output_grads, self.reduction.output_layouts, factors)
        input_grads = run_node_backward(self.reduction.node, scaled_grads)
        return [
            (edge, gradient)
            for input_index, edge in self.reduction.reduced_edges.items()
            if (gradient := input_grads[input_index]) is not None
        ]


def zero_nonfinite_saved_tensors(node: Node) -> None:
    """Make `node` read 0 for the non-finite elements of its saved tensors, without modifying the originals.

    Otherwise one sample's NaN activation, multiplied by a zero gradient, makes every sample's gradient NaN. This has no
    effect on a tensor that has a user's saved-tensor hooks, or on the opaque workspace of a cuDNN RNN.
    """
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            attribute = getattr(node, name)
            for saved in attribute if isinstance(attribute, tuple) else (attribute,):
                if saved.unpack_hook is copy_donated_buffer:
                    saved.data.nan_to_num_(0, 0, 0)  # Only this node can read a donated buffer.
                elif saved.unpack_hook is None and saved.data is not None:
                    # The oneDNN LSTM saves its floating-point gates in a byte tensor.
                    is_workspace = get_node_name(node) == "MkldnnRnnLayerBackward0" and saved.data.dtype == torch.uint8
                    dtype = node._saved_input.dtype if is_workspace else saved.data.dtype
                    saved.register_hooks(partial(_zero_nonfinite, dtype), lambda tensor: tensor)


def _zero_nonfinite(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.detach().view(dtype).nan_to_num(0, 0, 0).view(tensor.dtype)


def compute_fallback_norms(
    losses: Tensor, grad_samples: list[EdgeGradSample], fallback_nodes: list[FallbackNode], leaves: list[Node]
) -> Tensor:
    """Return each sample's gradient norm over `leaves`. `grad_samples` and `fallback_nodes` cover all their uses."""
    norms = _compute_norms_sequentially(losses, grad_samples, fallback_nodes, leaves)
    if fallback_nodes and not norms.isfinite().any():
        for fallback_node in fallback_nodes:
            zero_nonfinite_saved_tensors(fallback_node.reduction.node)
        retry_norms = _compute_norms_sequentially(losses, grad_samples, fallback_nodes, leaves)
        retry_norms.masked_fill_(~losses.isfinite(), torch.nan)
        # If all are finite now, the sample that caused the NaN is unknown, so all are reported as non-finite.
        if not retry_norms.isfinite().all():
            return retry_norms
    return norms


def _compute_norms_sequentially(
    losses: Tensor, grad_samples: list[EdgeGradSample], fallback_nodes: list[FallbackNode], leaves: list[Node]
) -> Tensor:
    sample_indices, leaf_edges = torch.arange(len(losses), device=losses.device), [(leaf, 0) for leaf in leaves]
    norms = []
    for sample_index in range(len(losses)):
        roots = [(edge, grad_sample.get_sample_gradient(sample_index)) for edge, grad_sample in grad_samples]
        roots += [
            root for node in fallback_nodes for root in node.compute_weighted_sums(sample_indices == sample_index)
        ]
        edges, gradients = [edge for edge, _ in roots], [gradient for _, gradient in roots]
        leaf_grads = run_backward(edges, gradients, leaf_edges, retain_graph=True) if roots else []
        leaf_norms = [_compute_norm(gradient) for gradient in leaf_grads if gradient is not None]
        norms.append(torch.linalg.vector_norm(torch.stack(leaf_norms or [losses.new_zeros(())])))
    return torch.stack(norms)


def _compute_norm(gradient: Tensor) -> Tensor:
    gradient = upcast_to_float32(gradient)
    return torch.linalg.vector_norm(gradient.coalesce().values() if gradient.is_sparse else gradient.to_dense())
