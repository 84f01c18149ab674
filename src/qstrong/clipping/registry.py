"""User-defined grad samplers, and the annotations that locate their layers in the autograd graph."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from qstrong.clipping.autograd_graph import AutogradGraph, Edge, Node, get_shape, traverse_graph
from qstrong.clipping.batch_layout import BatchLayout
from qstrong.clipping.grad_sample import GradSample, MaterializedGradSample
from qstrong.clipping.grad_samplers import GradSampler
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError

LayerGradSampler = Callable[[Any, Tensor, Tensor], dict[str, Tensor]]

_LAYER_GRAD_SAMPLERS: dict[type[nn.Module], LayerGradSampler] = {}
_ANNOTATION_KEY = "qstrong.clipping"


def register_rule(layer_type: type[nn.Module]) -> Callable[[LayerGradSampler], LayerGradSampler]:
    """Register a grad sampler for a layer type, which moves the layer's parameters to the fast path.

    This is the counterpart of `register_grad_sampler` in Opacus. Register the rule before creating the
    `QuantileClipper`. The layer must take one tensor and return one, and row r of its output must depend only on row r
    of its input. The values that the rule returns are not verified.

    Args:
        layer_type: A subclass of `nn.Module`. Its subclasses inherit the rule unless they override `forward`.

    Returns:
        A decorator for a function `rule(layer, inputs, output_grad)`. The function returns a dictionary from the name
        of each direct parameter of `layer` to its per-row gradients, of shape (rows, *parameter.shape).

    Raises:
        InvalidParameterError: If `layer_type` is not a subclass of `nn.Module`.

    Examples:
        >>> import torch
        >>> from qstrong.clipping import QuantileClipper, register_rule
        >>> class Temperature(torch.nn.Module):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.temperature = torch.nn.Parameter(torch.ones(width))
        ...     def forward(self, x):
        ...         return x / self.temperature
        >>> layer, x = Temperature(3), torch.randn(8, 3)
        >>> QuantileClipper(layer).backward(layer(x).sum(1)).general
        ('temperature',)
        >>> @register_rule(Temperature)
        ... def compute_temperature_grad_sample(layer, inputs, output_grad):
        ...     return {"temperature": -output_grad * inputs / layer.temperature**2}
        >>> QuantileClipper(layer).backward(layer(x).sum(1)).general
        ()
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise InvalidParameterError(
            f"layer_type must be a subclass of nn.Module, as in @register_rule(MyLayer), not {layer_type!r}."
        )

    def register_grad_sampler(rule: LayerGradSampler) -> LayerGradSampler:
        _LAYER_GRAD_SAMPLERS[layer_type] = rule
        return rule

    return register_grad_sampler


def annotate_layers(model: nn.Module) -> list[RemovableHandle]:
    """Add a forward hook to each registered layer. It is a module-level function, so `model` remains picklable."""
    return [
        layer.register_forward_hook(_annotate_output, prepend=True)
        for layer in model.modules()
        if _get_layer_grad_sampler(layer)
    ]


def _get_layer_grad_sampler(layer: nn.Module) -> LayerGradSampler | None:
    forward = getattr(layer.forward, "__func__", None)
    for cls in type(layer).__mro__:
        if cls in _LAYER_GRAD_SAMPLERS and cls.forward is forward:
            return _LAYER_GRAD_SAMPLERS[cls]
    return None


class _LayerAnnotation(NamedTuple):
    layer: nn.Module
    activations: Tensor
    activations_version: int  # Detects an in-place modification after the forward pass.
    input_edge: Edge
    output_index: int


def _annotate_output(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """Annotate `output.grad_fn`. The annotation is freed with the graph, so an unclipped forward pass leaks nothing."""
    if not (isinstance(output, Tensor) and output.grad_fn and len(args) == 1 and isinstance(args[0], Tensor)):
        return
    activations = args[0]
    input_edge = get_gradient_edge(activations)[:2] if activations.requires_grad else (None, 0)
    node: Node = output.grad_fn
    if input_edge[0] is not node:
        node.metadata[_ANNOTATION_KEY] = _LayerAnnotation(
            layer, activations.detach(), activations._version, input_edge, output.output_nr
        )


class RegisteredLayerNode(NamedTuple):
    """A registered layer as a single node. Input 0 is the layer's input, and the others are its parameters."""

    edges: dict[int, Edge]
    input_layouts: dict[int, BatchLayout | None]
    grad_sampler: GradSampler


def find_registered_layer(
    node: Node, output_layouts: dict[int, BatchLayout], graph: AutogradGraph
) -> RegisteredLayerNode | None:
    """Return the registered layer whose output is `node`, if its grad sampler covers all gradients inside the layer.

    Otherwise return None, and the layer's operations are handled individually.
    """
    annotation: _LayerAnnotation | None = node.metadata.get(_ANNOTATION_KEY)
    if annotation is None:
        return None
    layer, activations, activations_version, input_edge, output_index = annotation
    if list(output_layouts) != [output_index] or activations._version != activations_version:
        return None
    output_layout, output_shape = output_layouts[output_index], get_shape((node, output_index))
    rule, row_layout = _get_layer_grad_sampler(layer), output_layout.to_row_layout(math.prod(output_shape[1:]))
    if rule is None or row_layout is None or not output_shape or list(activations.shape[:1]) != output_shape[:1]:
        return None

    subgraph = traverse_graph(node, stop_node=input_edge[0])
    parameter_names = {parameter: name for name, parameter in layer.named_parameters(recurse=False)}
    leaves = list(dict.fromkeys(subgraph.leaves.values()))
    has_external_consumer = any(
        count != graph.consumer_counts[inner_node]
        for inner_node, count in subgraph.consumer_counts.items()
        if inner_node is not node
    )
    if has_external_consumer or not leaves or any(leaf.variable not in parameter_names for leaf in leaves):
        return None

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        dtype = leaves[0].variable.real.dtype  # Under autocast, `activations` and `output_grad` may differ in dtype.
        arguments = (
            tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in (activations, output_grad)
        )
        row_grads = rule(layer, *arguments)
        grad_samples: dict[int, GradSample] = {}
        for input_index, leaf in enumerate(leaves, 1):
            name, expected_shape = parameter_names[leaf.variable], (len(activations), *leaf.variable.shape)
            if name not in row_grads or row_grads[name].shape != expected_shape:
                actual = f"shape {tuple(row_grads[name].shape)}" if name in row_grads else "no gradient"
                raise UnsupportedModelError(
                    f"The rule for {type(layer).__name__} returned {actual} for {name!r}; "
                    f"expected one gradient per row, shape {expected_shape}."
                )
            grad_samples[input_index] = MaterializedGradSample(row_layout.sum_rows(row_grads[name]), expected_shape[1:])
        return grad_samples

    parameter_edges = {input_index: (leaf, 0) for input_index, leaf in enumerate(leaves, 1)}
    if input_edge[0] is None:
        return RegisteredLayerNode(parameter_edges, {}, compute_grad_samples)
    input_layout = output_layout.move_batch_axis(output_shape, 0, activations.shape, 0)
    return RegisteredLayerNode({0: input_edge, **parameter_edges}, {0: input_layout}, compute_grad_samples)
