"""The backward pass that collects grad samples, and the per-sample norms and weighted sum computed from them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from qstrong.clipping.autograd_graph import (
    AutogradGraph,
    Gradients,
    Node,
    find_reachable_leaves,
    get_node_name,
    resolve_leaf,
    run_backward,
)
from qstrong.clipping.batch_axis_rules import BATCH_NORM_NODES
from qstrong.clipping.batch_layout import BatchLayout
from qstrong.clipping.fallback import EdgeGradSample, FallbackNode, compute_fallback_norms
from qstrong.clipping.grad_sample import GradSample
from qstrong.clipping.reduction_nodes import ReductionNode, find_reduction_nodes
from qstrong.clipping.second_pass import plan_second_pass
from qstrong.clipping.tensor_ops import compute_row_norms, may_be_nonfinite
from qstrong.clipping.tied_weights import TIEABLE_TYPES, compute_tied_norms
from qstrong.exceptions import InvalidParameterError


class PerSampleGradients:
    """The gradient of each of `losses`, multiplied by its entry of `loss_grads`.

    `has_equal_factors` promises that all finite samples will get the same factor, which makes a second pass needless.

    Attributes:
        norms: The norm of each sample's gradient over the leaf tensors that satisfy `is_in_norm`. Shape (batch,).
        fallback_causes: Those of these tensors that took the fallback path, each with a description of the cause.
    """

    def __init__(
        self,
        losses: Tensor,
        graph: AutogradGraph,
        loss_grads: Tensor,
        is_in_norm: Callable[[Tensor], bool],
        *,
        use_registered_layers: bool,
        has_equal_factors: bool,
    ) -> None:
        # One entry per use of each leaf. The key None holds those of the tensors that are computed from leaves.
        self._grad_samples: dict[Node | None, list[EdgeGradSample]] = defaultdict(list)
        self._fallback_nodes: list[FallbackNode] = []
        self._summands: list[EdgeGradSample] = []  # The grad samples that make up the weighted sum.
        self._leaves = graph.leaves
        reductions, separable_nodes = find_reduction_nodes(losses, graph, use_registered_layers)
        self._second_pass = None if has_equal_factors else plan_second_pass(separable_nodes)
        self._run_backward_pass(losses, loss_grads, reductions)

        causes = self._find_fallback_leaves()
        fallback_leaves = [leaf for leaf in causes if is_in_norm(leaf.variable)]
        norms = [
            _compute_leaf_norms(uses)
            for leaf, uses in self._grad_samples.items()
            if leaf is not None and leaf not in causes and is_in_norm(leaf.variable)
        ]
        if fallback_leaves:
            uses = [use for leaf in (None, *fallback_leaves) for use in self._grad_samples.get(leaf, ())]
            norms.append(compute_fallback_norms(losses, uses, self._fallback_nodes, fallback_leaves))
        if not norms:
            raise InvalidParameterError(
                "The losses do not depend on any trainable parameter of the clipper's model; "
                "create the QuantileClipper with the model that computed them."
            )
        self.norms = compute_row_norms(torch.stack(norms, 1))
        self.fallback_causes: dict[Tensor, str] = {leaf.variable: causes[leaf] for leaf in fallback_leaves}
        if self._second_pass is None:
            self._summands = [use for uses in self._grad_samples.values() for use in uses]
        self._grad_samples.clear()

    def accumulate_weighted_sum(self, factors: Tensor, is_excluded: Tensor | None) -> None:
        """Add the sum weighted by `factors` to `.grad`, through autograd so that hooks and DDP receive it.

        The samples in the mask `is_excluded` have the factor 0, and may have non-finite gradients.
        """
        roots = [
            root
            for node in self._fallback_nodes
            if not self._is_in_second_pass(node.reduction)
            for root in node.compute_weighted_sums(factors)
        ]
        while self._summands:  # Popping frees each layer's activations as soon as they have been used.
            edge, grad_sample = self._summands.pop()
            if is_excluded is not None:
                grad_sample.zero_samples(is_excluded)
            roots.append((edge, grad_sample.compute_weighted_sum(factors)))
        with ExitStack() as stack:
            if self._second_pass is not None:
                roots += stack.enter_context(self._second_pass.provide_roots(factors))
            if is_excluded is not None and (self._second_pass is not None or self._fallback_nodes):
                # A node's own backward multiplies the factor 0 by saved activations, which may be NaN.
                hook = partial(_zero_nonfinite_elements, is_excluded.any())
                for leaf in set(self._leaves.values()):
                    stack.enter_context(leaf.register_prehook(hook))
            run_backward([edge for edge, _ in roots], [gradient for _, gradient in roots])

    def _is_in_second_pass(self, reduction: ReductionNode) -> bool:
        return self._second_pass is not None and reduction.node in self._second_pass.nodes

    def _run_backward_pass(self, losses: Tensor, loss_grads: Tensor, reductions: list[ReductionNode]) -> None:
        """Request only the output gradients of `reductions`, so that autograd skips the parameter gradients."""
        second_pass, deferred = self._second_pass, [reduction for reduction in reductions if reduction.is_deferred]
        edges = [(reduction.node, index) for reduction in deferred for index in reduction.output_layouts]
        retain_graph = second_pass is not None or any(reduction.grad_sampler is None for reduction in reductions)
        hook_handles = [second_pass.start.node.register_prehook(second_pass.record_output_grads)] if second_pass else []
        hook_handles += [
            reduction.node.register_prehook(partial(self._collect_grad_samples, reduction))
            for reduction in reductions
            if not reduction.is_deferred
        ]
        try:
            gradients = iter(run_backward([(losses.grad_fn, losses.output_nr)], [loss_grads], edges, retain_graph))
        finally:
            for handle in hook_handles:
                handle.remove()
        for reduction in deferred:
            output_grads: list[Tensor | None] = [None] * len(reduction.node._input_metadata)
            for output_index in reduction.output_layouts:
                output_grads[output_index] = next(gradients)
            if second_pass and reduction.node is second_pass.start.node:
                second_pass.record_output_grads(output_grads)
            self._collect_grad_samples(reduction, output_grads)

    def _collect_grad_samples(self, reduction: ReductionNode, output_grads: Gradients) -> Gradients | None:
        """Store the grad samples of `reduction`. As a pre-hook, this may return a replacement for `output_grads`."""
        grad_sampler, reduction.grad_sampler = reduction.grad_sampler, None  # The closure references the activations.
        defined_grads = [gradient for gradient in output_grads if gradient is not None]
        if not defined_grads:
            return None
        if grad_sampler is None:
            self._fallback_nodes.append(FallbackNode(reduction, output_grads))
            return None
        for input_index, grad_sample in grad_sampler(defined_grads[0]).items():
            edge = reduction.reduced_edges[input_index]
            self._grad_samples[resolve_leaf(edge[0])].append((edge, grad_sample))
            if not self._is_in_second_pass(reduction):
                self._summands.append((edge, grad_sample))
        if get_node_name(reduction.node) in BATCH_NORM_NODES:
            return _mask_nonfinite_samples(defined_grads[0], reduction.output_layouts[0], grad_sample)
        return None

    def _find_fallback_leaves(self) -> dict[Node, str]:
        """Return the leaves whose norms the grad samples do not give, each with the cause, in a deterministic order."""
        node_causes = {
            node: f"its gradient passes through {get_node_name(node)} after the sum over the batch"
            for (node, _), _ in self._grad_samples.get(None, ())
        }
        for fallback_node in self._fallback_nodes:
            for node, _ in fallback_node.reduction.reduced_edges.values():
                node_causes[node] = (
                    f"no grad sampler supports this use of {get_node_name(fallback_node.reduction.node)}"
                )
        causes = {leaf: cause for node, cause in node_causes.items() for leaf in find_reachable_leaves(node)}
        for leaf, uses in self._grad_samples.items():
            if len(uses) > 1 and leaf is not None and leaf not in causes and not _try_merge_uses(uses):
                causes[leaf] = f"the grad samples of its {len(uses)} uses cannot be merged"
        return causes


def _zero_nonfinite_elements(is_enabled: Tensor, gradients: Gradients) -> tuple[Tensor] | None:
    """Replace the non-finite elements of a leaf's gradient by 0, if the scalar `is_enabled` is true."""
    if (gradient := gradients[0]) is None:
        return None
    gradient = gradient.clone()
    values = gradient._values() if gradient.is_sparse else gradient
    values.masked_fill_(is_enabled & ~values.isfinite(), 0)
    return (gradient,)


def _mask_nonfinite_samples(output_grad: Tensor, layout: BatchLayout, grad_sample: GradSample) -> tuple[Tensor] | None:
    """Zero `output_grad` for the samples whose `grad_sample` is not finite, or return None to leave it unchanged.

    BatchNorm's backward would propagate one sample's NaN to all samples. The NaN remains in `grad_sample`, so the
    sample is still reported.
    """
    grad_sample.cached_norms = norms = grad_sample.compute_norms()
    if not may_be_nonfinite(norms):
        return None
    return (torch.where(layout.broadcast_values(~norms.isfinite(), output_grad.shape), 0, output_grad),)


def _try_merge_uses(uses: list[EdgeGradSample]) -> bool:
    """Merge the compatible `uses` of one leaf in place. Return whether `_compute_leaf_norms` supports the result."""
    groups: dict[tuple[object, ...], list[EdgeGradSample]] = defaultdict(list)
    for edge, grad_sample in uses:
        if (path := _get_path_to_leaf(edge[0])) is None:
            return False
        groups[path, type(grad_sample), grad_sample.merge_key].append((edge, grad_sample))
    uses[:] = [(edge, first.merge([other for _, other in others])) for (edge, first), *others in groups.values()]
    return len(uses) == 1 or all(isinstance(grad_sample, TIEABLE_TYPES) for _, grad_sample in uses)


def _compute_leaf_norms(uses: list[EdgeGradSample]) -> Tensor:
    if len(uses) == 1:
        return uses[0][1].compute_norms()
    transpose_counts = [(_get_path_to_leaf(node) or ()).count("TBackward0") for (node, _), _ in uses]
    return compute_tied_norms([(use[1], count % 2 == 1) for use, count in zip(uses, transpose_counts, strict=True)])


def _get_path_to_leaf(node: Node) -> tuple[str, ...] | None:
    """Return the transposes and casts from `node` to its leaf, or None if another operation reorders the elements."""
    names = []
    while node.next_functions:
        name = get_node_name(node)
        is_matrix_transpose = name == "PermuteBackward0" and node._saved_dims == (1, 0)  # From `weight.T`.
        names.append("TBackward0" if is_matrix_transpose else name)
        node = node.next_functions[0][0]
    return tuple(names) if set(names) <= {"TBackward0", "ToCopyBackward0"} else None
