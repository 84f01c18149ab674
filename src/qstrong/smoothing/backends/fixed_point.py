"""The arithmetic of int8 layers, which is exact, so that a model is the same classifier on every CPU.

A layer computes round(accumulator · multiplier + bias), saturated to uint8, where the accumulator is an int32 sum of
products of uint8 activations and int8 weights. Two things would make that depend on the instruction set:

- Without VNNI, oneDNN adds pairs of products in int16, which saturates. Weights are therefore limited to ±64.
- oneDNN scales in float32, with or without fused multiply-add. Multipliers and biases are therefore multiples of 2⁻¹⁴,
  so that no intermediate value below 2¹⁰ in magnitude is rounded. The output saturates at 255.

That step can round all weights of a channel to 0. In a layer with a float32 output, such a channel has a smaller power
of two as its multiplier. The product is then exact, so the sum is rounded once with or without fused multiply-add.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_ACTIVATION = 255
_MAX_WEIGHT = 64  # 2 · 255 · 64 < 2¹⁵.
_FIXED_POINT_STEP = 2.0**-14
_MIN_MULTIPLIER = 2.0**-60  # It keeps the multiplier of a channel of zeros from being 0 or subnormal.


class Quantizer(NamedTuple):
    """The uint8 value q represents scale · (q − zero_point)."""

    scale: float
    zero_point: int

    @staticmethod
    def from_range(minimum: float, maximum: float) -> Quantizer:
        """Return the quantizer that covers the range from `minimum` ≤ 0 to `maximum` ≥ 0."""
        scale = (maximum - minimum) / _MAX_ACTIVATION or 1.0
        return Quantizer(scale, round(-minimum / scale))

    def with_power_of_two_scale(self) -> Quantizer:
        """Return a quantizer without a zero point, whose scale multiplies a float32 value exactly."""
        return Quantizer(2.0 ** math.ceil(math.log2(self.scale)), 0)


class IntegerParameters(NamedTuple):
    """A layer's int8 weight, and its float32 multiplier and bias per output channel, in units of the output scale."""

    weight: Tensor
    multiplier: Tensor
    bias: Tensor
    residual_multiplier: float


def quantize_activations(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Return the nearest uint8 values. NaN becomes 0, because its conversion to an integer is undefined."""
    return quantize_in_place(x.float().nan_to_num(0), scale, zero_point)


def quantize_in_place(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Return the nearest uint8 values of the float32 tensor `x`, which has no NaN. This overwrites `x`."""
    values = x.mul_(1 / scale).add_(zero_point + 0.5).clamp_(0, _MAX_ACTIVATION)
    return values.to(torch.int16).to(torch.uint8)  # PyTorch's direct conversion is slower.


def dequantize_activations(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Return the float32 values that the uint8 tensor `x` represents."""
    return x.float().sub_(zero_point).mul_(scale)


def quantize_parameters(
    weight: Tensor,
    bias: Tensor,
    source: Quantizer,
    output: Quantizer,
    residual: Quantizer | None,
    has_float_output: bool = False,
) -> IntegerParameters:
    """Quantize a layer that reads `source` and adds `residual`. The result's bias includes all three zero points."""
    rows = weight.double().flatten(1) * (source.scale / output.scale)
    min_multiplier = (rows.abs().amax(1) / _MAX_WEIGHT).clamp_min(_MIN_MULTIPLIER)
    multiplier = (min_multiplier / _FIXED_POINT_STEP).ceil() * _FIXED_POINT_STEP
    offset = (bias.double() / (output.scale * _FIXED_POINT_STEP)).round() * _FIXED_POINT_STEP
    if has_float_output:
        is_below_step = min_multiplier < _FIXED_POINT_STEP
        # Division by the mantissa gives the next power of two exactly.
        multiplier = torch.where(is_below_step, min_multiplier / min_multiplier.frexp().mantissa, multiplier)
        offset = torch.where(is_below_step, bias.double() / output.scale, offset)
    integer_rows = (rows / multiplier[:, None]).round()
    offset += output.zero_point - source.zero_point * integer_rows.sum(1) * multiplier
    residual_multiplier = 0.0
    if residual is not None:
        residual_multiplier = round(residual.scale / (output.scale * _FIXED_POINT_STEP)) * _FIXED_POINT_STEP
        offset -= residual.zero_point * residual_multiplier
    integer_weight = integer_rows.to(torch.int8).reshape(weight.shape)
    return IntegerParameters(integer_weight, multiplier.float(), offset.float(), residual_multiplier)
