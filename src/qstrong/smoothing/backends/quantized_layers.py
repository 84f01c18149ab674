"""Layers that run oneDNN's int8 kernels on uint8 activations. `fixed_point` defines their arithmetic."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends.fixed_point import Quantizer, quantize_parameters
from qstrong.smoothing.backends.fused_layers import FusedConv, FusedLayer, FusedLinear, permute_to_channels_last

# These operators are private to PyTorch, whose compiler emits them for torchao's quantized models.
# tests/smoothing/test_int8_layers.py compares each with exact arithmetic.
_ONEDNN = torch.ops.onednn
# oneDNN's kernels read this many input channels per instruction.
_CHANNEL_GROUP_SIZE = 4


class QuantizedLayer(nn.Module):
    """The int8 form of `layer`. Its output is uint8 with the quantizer `output`, or float32 if `has_float_output`."""

    def __init__(
        self,
        layer: FusedLayer,
        source: Quantizer,
        output: Quantizer,
        has_float_output: bool,
        residual: Quantizer | None = None,
    ) -> None:
        super().__init__()
        if not layer.has_finite_parameters():
            raise UnsupportedModelError(
                "The model has NaN or infinite weights, biases or BatchNorm statistics, which int8 cannot represent."
            )
        output = output.with_power_of_two_scale() if has_float_output else output
        parameters = quantize_parameters(layer.weight, layer.bias, source, output, residual, has_float_output)
        unit = output.scale if has_float_output else 1
        self.weight, self.residual_multiplier = parameters.weight, parameters.residual_multiplier
        self.multiplier, self.bias = parameters.multiplier * unit, parameters.bias * unit
        self.input_zero_point = source.zero_point
        self.output_dtype = torch.float32 if has_float_output else torch.uint8
        # After a ReLU the zero point is 0, so saturation to uint8 computes the ReLU.
        self.activation = "relu" if layer.has_relu and has_float_output else "none"
        self._kernel_arguments: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def _get_kernel_arguments(self, x: Tensor) -> tuple[Any, ...]:
        """Return the input's scale and zero point, and the weight with its scales and zero points, as oneDNN needs."""
        if x.shape[1:] not in self._kernel_arguments:
            zero_points = torch.zeros(len(self.multiplier), dtype=torch.int64)
            packed_weight = self._pack_weight(torch.Size([max(len(x), 32), *x.shape[1:]]))
            self._kernel_arguments[x.shape[1:]] = 1.0, 0, packed_weight, self.multiplier, zero_points
        return self._kernel_arguments[x.shape[1:]]

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        raise NotImplementedError


class QuantizedLinear(QuantizedLayer):
    """The int8 form of a `FusedLinear`."""

    def __init__(self, layer: FusedLinear, source: Quantizer, output: Quantizer, has_float_output: bool) -> None:
        super().__init__(layer, source, output, has_float_output)
        self.flattens_input = layer.flattens_input

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        weight = permute_to_channels_last(self.weight, input_shape[1:]) if self.flattens_input else self.weight
        return _ONEDNN.qlinear_prepack(weight.contiguous(), [1024, weight.shape[1]])

    def forward(self, x: Tensor) -> Tensor:
        arguments = self._get_kernel_arguments(x)
        x = (x.movedim(1, -1).flatten(1) if self.flattens_input else x).contiguous()
        return _ONEDNN.qlinear_pointwise(x, *arguments, self.bias, 1.0, 0, self.output_dtype, self.activation, [], "")


class QuantizedConv(QuantizedLayer):
    """The int8 form of a `FusedConv`. It writes its output into the residual, if there is one."""

    def __init__(
        self,
        layer: FusedConv,
        source: Quantizer,
        output: Quantizer,
        has_float_output: bool,
        residual: Quantizer | None = None,
    ) -> None:
        super().__init__(layer, source, output, has_float_output, residual)
        self.padding, stride, dilation, groups = layer.conv_arguments
        # The kernel pads with 0, which represents 0 only without a zero point.
        self.conv_arguments = stride, (0, 0) if source.zero_point else self.padding, dilation, groups

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        return _ONEDNN.qconv_prepack(self.weight, self.multiplier, 1.0, 0, *self.conv_arguments, input_shape)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.input_zero_point and any(self.padding):
            x = _pad_pixels(x, self.padding, 0, self.input_zero_point).permute(0, 3, 1, 2)
        return self._run_kernel(x.contiguous(memory_format=torch.channels_last), residual)

    def _run_kernel(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = x, *self._get_kernel_arguments(x)
        options = self.bias, *self.conv_arguments, 1.0, 0, self.output_dtype
        if residual is None:
            return _ONEDNN.qconv_pointwise(*arguments, *options, self.activation, [], "")
        residual = residual.contiguous(memory_format=torch.channels_last)
        return _ONEDNN.qconv2d_pointwise.binary(
            *arguments, residual, *options, self.residual_multiplier, 0, "sum", None, None, [], None
        )


class TiledConv(QuantizedConv):
    """A convolution with few input channels, optionally followed by 2×2 max pooling, computed in tiles of pixels.

    Few channels would leave most vector lanes idle. In channels-last layout, adjacent pixels can be viewed as the
    channels of one pixel, so a convolution with shifted copies of the kernel computes a tile of output pixels as its
    output channels. Max pooling is then a maximum over groups of channels.
    """

    def __init__(self, layer: FusedConv, source: Quantizer, output: Quantizer, has_max_pool: bool) -> None:
        super().__init__(layer, source, output, has_float_output=False)
        self.stride, self.kernel_size = self.conv_arguments[0], self.weight.shape[2:]
        self.pool_size = 2 if has_max_pool else 1
        output_channels, input_channels = self.weight.shape[:2]
        self.tile_width = math.lcm(
            self.pool_size, _CHANNEL_GROUP_SIZE // math.gcd(_CHANNEL_GROUP_SIZE, input_channels * self.stride[1])
        )
        self.input_tile_width = self.tile_width * self.stride[1]
        height = self.kernel_size[0] + (self.pool_size - 1) * self.stride[0]
        width = math.ceil((self.kernel_size[1] + (self.tile_width - 1) * self.stride[1]) / self.input_tile_width)
        # The output channels are ordered by position in the pooling window, then by pooled pixel, then by channel.
        offsets = [
            (row * self.stride[0], column * self.stride[1])
            for row in range(self.pool_size)
            for first_column in range(self.pool_size)
            for column in range(first_column, self.tile_width, self.pool_size)
        ]
        kernels = self.weight.new_zeros(
            len(offsets), output_channels, height, width * self.input_tile_width, input_channels
        )
        for kernel, (top, left) in zip(kernels, offsets, strict=True):
            kernel[:, top : top + self.kernel_size[0], left : left + self.kernel_size[1]] = self.weight.movedim(1, -1)
        self.weight = kernels.view(len(offsets) * output_channels, height, width, -1).movedim(-1, 1).contiguous()
        self.multiplier, self.bias = self.multiplier.repeat(len(offsets)), self.bias.repeat(len(offsets))
        self.conv_arguments = (self.pool_size * self.stride[0], 1), (0, 0), (1, 1), 1

    @staticmethod
    def is_faster(layer: FusedConv, has_max_pool: bool) -> bool:
        """Return whether tiling applies to `layer`, and was faster for such layers with AVX2 and AVX-512."""
        _, _, dilation, groups = layer.conv_arguments
        return dilation == (1, 1) and groups == 1 and layer.weight.shape[1] <= (8 if has_max_pool else 1)

    def forward(self, x: Tensor, residual: None = None) -> Tensor:  # type: ignore[override]
        padded_width = x.shape[3] + 2 * self.padding[1]
        output_width = (padded_width - self.kernel_size[1]) // self.stride[1] + 1
        tile_count = math.ceil(output_width / self.tile_width)
        extra_width = (tile_count + self.weight.shape[3] - 1) * self.input_tile_width - padded_width
        pixels = _pad_pixels(x, self.padding, extra_width, self.input_zero_point)
        tiles = self._run_kernel(pixels.view(*pixels.shape[:2], -1, self.weight.shape[1]).permute(0, 3, 1, 2))
        tiles = tiles.permute(0, 2, 3, 1).contiguous()
        if self.pool_size > 1:
            tiles = _max_over_channel_quarters(tiles)
        pixels = tiles.view(*tiles.shape[:2], tile_count * self.tile_width // self.pool_size, -1)
        return pixels[:, :, : output_width // self.pool_size].permute(0, 3, 1, 2)


def max_pool_uint8(
    x: Tensor, kernel_size: tuple[int, int], stride: tuple[int, int], padding: tuple[int, int]
) -> Tensor:
    """Compute `F.max_pool2d` in uint8, where PyTorch's channels-last kernel is limited to 127 pixels."""
    pixels = _pad_pixels(x, padding, 0, 0)
    for axis, size, step in zip((1, 2), kernel_size, stride, strict=True):
        windows = pixels.unfold(axis, size, step).unbind(-1)
        pixels = functools.reduce(torch.maximum, windows) if size > 1 else windows[0].clone()
    return pixels.permute(0, 3, 1, 2)


def _pad_pixels(x: Tensor, padding: tuple[int, int], extra_width: int, value: int) -> Tensor:
    """Return `x` with shape (N, H, W, C), padded on both sides, and by `extra_width` on the right, which may crop."""
    sizes = (0, 0, padding[1], padding[1] + extra_width, padding[0], padding[0])
    pixels = x.permute(0, 2, 3, 1)
    return (F.pad(pixels, sizes, value=value) if any(sizes) else pixels).contiguous()


def _max_over_channel_quarters(tiles: Tensor) -> Tensor:
    """Return the elementwise maximum of the four quarters of the last axis of the contiguous tensor `tiles`."""
    # A quarter is shorter than a vector register, so take maxima over shifted views of the whole buffer instead.
    size, values = tiles.shape[-1] // 4, tiles.view(-1)
    values = torch.maximum(values[: -2 * size], values[2 * size :])
    values = torch.maximum(values[:-size], values[size:])
    word_size = math.gcd(size, 8)
    words = values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[word_size])
    quarters = words.unfold(0, size // word_size, 4 * size // word_size).contiguous()
    return quarters.view(-1).view(torch.uint8).view(*tiles.shape[:-1], size)
