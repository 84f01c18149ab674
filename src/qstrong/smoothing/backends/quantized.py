"""The int8 backend."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends.base import Backend
from qstrong.smoothing.backends.fusion import fuse_model
from qstrong.smoothing.backends.quantization import LayerRanges, quantize_graph
from qstrong.smoothing.device_policy import check_int8_support


class QuantizedBackend(Backend):
    """Runs a copy of a float32 module on the CPU, with its convolutions and linear layers in int8.

    It is a classifier of its own, which the weights and `layer_ranges` determine. No other backend may replace it.
    """

    name = "quantized"

    def __init__(self, model: nn.Module, layer_ranges: tuple[LayerRanges, ...]) -> None:
        check_int8_support()
        # The padding lets the rewrite finish, so that the error can give the model's number of layers.
        layer_indices = itertools.count()
        padded_ranges = (layer_ranges[min(index, len(layer_ranges) - 1)] for index in layer_indices)
        self._forward = fuse_model(model, torch.float32, lambda graph: quantize_graph(graph, padded_ranges))
        if (layer_count := next(layer_indices)) != len(layer_ranges):
            raise UnsupportedModelError(
                f"The int8 scales are for {len(layer_ranges)} layers, but the model has {layer_count}. "
                "Quantize it again."
            )

    def run_batch(self, batch: Tensor) -> Any:
        return self._forward(batch)

    def run_full_precision(self, batch: Tensor) -> Any:
        return self._forward(batch)
