"""Static quantization of a fused graph: measuring the range of each layer's activations, and rewriting the graph."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends.fixed_point import (
    Quantizer,
    dequantize_activations,
    quantize_activations,
    quantize_in_place,
)
from qstrong.smoothing.backends.fused_layers import FusedConv, FusedLayer, FusedLinear, max_pool_2x2
from qstrong.smoothing.backends.fusion import IS_NOISE_BUFFER_KEY, fuse_model
from qstrong.smoothing.backends.quantized_layers import (
    QuantizedConv,
    QuantizedLayer,
    QuantizedLinear,
    TiledConv,
    max_pool_uint8,
)
from qstrong.smoothing.backends.tracing import get_called_module, get_max_pool_geometry

# Ranges are rounded outward to this many bits, so that float32 rounding on another CPU almost never changes them.
_RANGE_SIGNIFICANT_BITS = 6


class LayerRanges(NamedTuple):
    """The ranges of a layer's input, output and residual. Each includes 0, and is only 0 without a residual."""

    input_minimum: float
    input_maximum: float
    output_minimum: float
    output_maximum: float
    residual_minimum: float
    residual_maximum: float


def measure_layer_ranges(model: nn.Module, batches: Iterable[Tensor]) -> tuple[LayerRanges, ...]:
    """Return the ranges over `batches` of each fused layer of `model`, in graph order."""
    magnitudes: dict[nn.Module, Tensor] = {}

    def record_ranges(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        tensors = inputs[0], output, inputs[1] if len(inputs) > 1 else torch.zeros(())
        extremes = torch.stack([value for tensor in tensors for value in (-tensor.amin(), tensor.amax())])
        magnitudes[layer] = magnitudes[layer].maximum(extremes)

    def observe_graph(graph_module: fx.GraphModule) -> None:
        for node in filter(_is_fused_layer, graph_module.graph.nodes):
            magnitudes[get_called_module(node)] = torch.zeros(len(LayerRanges._fields))
            get_called_module(node).register_forward_hook(record_ranges)

    forward = fuse_model(model, torch.float32, observe_graph)
    for batch in batches:
        forward(batch)
    if not magnitudes:
        raise UnsupportedModelError("The model has no Conv2d or Linear layer that can be quantized.")
    if not all(values.isfinite().all() for values in magnitudes.values()):
        raise UnsupportedModelError("The model has NaN or infinite activations on the calibration inputs.")
    return tuple(
        LayerRanges(*(sign * _round_up(value) for sign, value in zip((-1, 1) * 3, values.tolist(), strict=True)))
        for values in magnitudes.values()
    )


def quantize_graph(graph_module: fx.GraphModule, layer_ranges: Iterator[LayerRanges]) -> None:
    """Replace each fused layer by its int8 form, taking one item of `layer_ranges` for each."""
    _GraphQuantizer(graph_module).rewrite_nodes(layer_ranges)


class _GraphQuantizer:
    """Keeps activations in uint8 between quantized layers, and converts them for every other operator."""

    def __init__(self, graph_module: fx.GraphModule) -> None:
        self._graph_module, self._graph = graph_module, graph_module.graph
        self._quantizers: dict[fx.Node, Quantizer] = {}  # For each node whose value is uint8.
        self._float_nodes: dict[fx.Node, fx.Node] = {}

    def rewrite_nodes(self, layer_ranges: Iterator[LayerRanges]) -> None:
        for node in list(self._graph.nodes):
            with self._graph.inserting_before(node):
                if _is_fused_layer(node):
                    self._rewrite_layer(node, next(layer_ranges))
                elif _is_max_pool(node) and node.args[0] in self._quantizers.keys() - self._float_nodes.keys():
                    if geometry := get_max_pool_geometry(node):
                        node.op, node.target, node.kwargs = "call_function", max_pool_uint8, {}
                        node.args = (node.args[0], *geometry)
                    self._quantizers[node] = self._quantizers[node.all_input_nodes[0]]
                else:
                    for input_node in node.all_input_nodes:
                        node.replace_input_with(input_node, self._get_float_node(input_node))

    def _rewrite_layer(self, node: fx.Node, ranges: LayerRanges) -> None:
        layer, output = get_called_module(node), Quantizer.from_range(*ranges[2:4])
        source_node, *residual_nodes = node.args
        source_node = self._get_uint8_node(source_node, Quantizer.from_range(*ranges[:2]))
        source, has_float_output = self._quantizers[source_node], not _has_quantized_user(node)
        quantized_layer: QuantizedLayer
        if isinstance(layer, FusedLinear):
            quantized_layer = QuantizedLinear(layer, source, output, has_float_output)
        elif not residual_nodes:
            quantized_layer = self._build_convolution(node, source, output, has_float_output)
        else:
            residual_node = self._get_uint8_node(residual_nodes[0], Quantizer.from_range(*ranges[4:]))
            quantized_layer = QuantizedConv(layer, source, output, False, self._quantizers[residual_node])
            if residual_node is source_node or any(user > node for user in residual_node.users):
                residual_node = self._graph.call_method("clone", (residual_node,))
            residual_nodes, has_float_output = [residual_node], False
        node.args = (source_node, *residual_nodes)
        self._graph_module.add_submodule(str(node.target), quantized_layer)
        if not has_float_output:
            self._quantizers[node] = output

    def _build_convolution(
        self, node: fx.Node, source: Quantizer, output: Quantizer, has_float_output: bool
    ) -> QuantizedConv:
        layer: FusedConv = get_called_module(node)
        users = list(node.users)
        has_max_pool = [user.target for user in users] == [max_pool_2x2]
        if has_float_output or not TiledConv.is_faster(layer, has_max_pool):
            return QuantizedConv(layer, source, output, has_float_output)
        if has_max_pool:
            users[0].replace_all_uses_with(node)
            self._graph.erase_node(users[0])
        return TiledConv(layer, source, output, has_max_pool)

    def _get_uint8_node(self, node: Any, quantizer: Quantizer) -> fx.Node:
        """Return `node` if its value is uint8, and otherwise a new node that applies `quantizer` to it."""
        if node in self._float_nodes:  # An in-place operator may have changed the float32 copy.
            node = self._float_nodes[node]
        if node not in self._quantizers:
            quantize = quantize_in_place if _is_disposable_noise_buffer(node) else quantize_activations
            node = self._graph.call_function(quantize, (node, *quantizer))
            self._quantizers[node] = quantizer
        return node

    def _get_float_node(self, node: fx.Node) -> fx.Node:
        if node in self._quantizers and node not in self._float_nodes:
            self._float_nodes[node] = self._graph.call_function(dequantize_activations, (node, *self._quantizers[node]))
        return self._float_nodes.get(node, node)


def _is_fused_layer(node: fx.Node) -> bool:
    return node.op == "call_module" and isinstance(get_called_module(node), FusedLayer)


def _is_disposable_noise_buffer(node: fx.Node) -> bool:
    """Return whether `node` is the model's input, and is read only once: by one layer, and not also as its residual."""
    return IS_NOISE_BUFFER_KEY in node.meta and [user.args for user in node.users] == [(node,)]


def _is_max_pool(node: fx.Node) -> bool:
    """Return whether `node` is max pooling, which commutes with quantization."""
    return node.target is max_pool_2x2 or get_max_pool_geometry(node) is not None


def _has_quantized_user(node: fx.Node) -> bool:
    return any(_is_fused_layer(user) or (_is_max_pool(user) and _has_quantized_user(user)) for user in node.users)


def _round_up(value: float) -> float:
    mantissa, exponent = math.frexp(value)
    return math.ldexp(math.ceil(math.ldexp(mantissa, _RANGE_SIGNIFICANT_BITS)), exponent - _RANGE_SIGNIFICANT_BITS)
