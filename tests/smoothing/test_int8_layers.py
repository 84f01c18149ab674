"""oneDNN's int8 kernels equal exact arithmetic, which makes an int8 model the same classifier on every CPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from qstrong.smoothing.backends.fixed_point import Quantizer, quantize_activations, quantize_parameters
from qstrong.smoothing.backends.fused_layers import FusedConv, FusedLinear
from qstrong.smoothing.backends.quantized_layers import QuantizedConv, QuantizedLinear, TiledConv, max_pool_uint8
from tests.smoothing.models import needs_int8

pytestmark = needs_int8
OUTPUT = Quantizer(0.031, 90)


def draw_activations(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def compute_exact_output(layer, x, source, output=OUTPUT, residual=None, residual_quantizer=None):
    """Return the output of the quantized `layer` before rounding, in float64, which is exact at these sizes."""
    weight, multiplier, bias, ratio = quantize_parameters(layer.weight, layer.bias, source, output, residual_quantizer)
    if isinstance(layer, nn.Linear):
        return F.linear(x.double(), weight.double()) * multiplier + bias
    padded = F.pad(x.double(), [layer.padding[1]] * 2 + [layer.padding[0]] * 2, value=source.zero_point)
    sums = F.conv2d(padded, weight.double(), None, layer.stride, 0, layer.dilation, layer.groups)
    return (
        sums * multiplier[:, None, None] + bias[:, None, None] + (0 if residual is None else ratio * residual.double())
    )


def saturate_to_uint8(values):
    return values.round().clamp(0, 255).to(torch.uint8)


@given(
    channels=st.sampled_from([1, 3, 8, 32]),
    kernel=st.sampled_from([1, 3, (3, 1), 4]),
    stride=st.sampled_from([1, 2, (1, 3)]),
    padding=st.sampled_from([0, 1, (2, 0)]),
    dilation=st.integers(1, 2),
    is_depthwise=st.booleans(),
    zero_point=st.sampled_from([0, 117]),
    has_residual=st.booleans(),
)
@example(32, 3, 1, 1, 1, False, 0, True)
@torch.no_grad()
def test_convolution_is_exact(channels, kernel, stride, padding, dilation, is_depthwise, zero_point, has_residual):
    conv = nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels if is_depthwise else 1)
    x, source = draw_activations(20, channels, 11, 9), Quantizer(0.02, zero_point)
    residual = draw_activations(*conv(x.float()).shape) if has_residual else None
    residual_quantizer = Quantizer(0.013, 40) if has_residual else None
    expected = saturate_to_uint8(compute_exact_output(conv, x, source, OUTPUT, residual, residual_quantizer))
    layer = QuantizedConv(FusedConv(conv, torch.float32), source, OUTPUT, False, residual_quantizer)
    assert torch.equal(layer(x, residual), expected)


@given(
    channels=st.integers(1, 6),
    output_channels=st.sampled_from([3, 6, 16]),
    kernel=st.sampled_from([1, 2, 5, (3, 1)]),
    stride=st.sampled_from([1, 2, (1, 3)]),
    padding=st.sampled_from([0, 2, (1, 0)]),
    width=st.integers(12, 16),
    has_max_pool=st.booleans(),
)
@example(1, 6, 5, 1, 2, 28, True)
@torch.no_grad()
def test_tiled_convolution_is_exact(channels, output_channels, kernel, stride, padding, width, has_max_pool):
    conv, source = nn.Conv2d(channels, output_channels, kernel, stride, padding), Quantizer(0.02, 117)
    x = draw_activations(3, channels, 11, width)
    expected = saturate_to_uint8(F.max_pool2d(compute_exact_output(conv, x, source), 1 + has_max_pool))
    assert torch.equal(TiledConv(FusedConv(conv, torch.float32), source, OUTPUT, has_max_pool)(x), expected)


@pytest.mark.parametrize("has_relu", [True, False])
@torch.no_grad()
def test_float_output_is_exact(has_relu):
    source, x, linear_layer = Quantizer(0.02, 117), draw_activations(300, 70), nn.Linear(70, 33)
    conv, images = nn.Conv2d(8, 8, 3), draw_activations(4, 8, 9, 9)
    for layer, inputs, fused, layer_class in [
        (linear_layer, x, FusedLinear(linear_layer, torch.float32), QuantizedLinear),
        (conv, images, FusedConv(conv, torch.float32), QuantizedConv),
    ]:
        fused.has_relu = has_relu
        expected = compute_exact_output(layer, inputs, source, Quantizer(2**-5, 0)) * 2**-5
        actual = layer_class(fused, source, OUTPUT, True)(inputs)
        assert torch.equal(actual.double(), expected.relu() if has_relu else expected)


@torch.no_grad()
def test_largest_products_do_not_saturate():
    source, output = Quantizer(1.0, 0), Quantizer(512.0, 0)
    conv, linear_layer = nn.Conv2d(32, 16, 3, bias=True), nn.Linear(288, 16)
    for layer in (conv, linear_layer):
        layer.weight.fill_(1)
        layer.bias.zero_()
    x = torch.full((2, 32, 3, 3), 255, dtype=torch.uint8)
    expected = [round(288 * 255 / 512)]
    assert QuantizedConv(FusedConv(conv, torch.float32), source, output, False)(x).unique().tolist() == expected
    layer = QuantizedLinear(FusedLinear(linear_layer, torch.float32), source, output, False)
    assert layer(x.flatten(1)).unique().tolist() == expected


@pytest.mark.parametrize("instruction_set", ["AVX2", "AVX512_CORE"])
def test_kernels_are_exact_without_vnni(instruction_set):
    command = [sys.executable, "-m", "pytest", "-n0", "-p", "no:cacheprovider", __file__, "-k", "not without_vnni"]
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": instruction_set}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("geometry", [((3, 3), (2, 2), (1, 1)), ((1, 2), (3, 1), (0, 1)), ((1, 1), (1, 1), (0, 0))])
def test_max_pooling_equals_pytorch_and_does_not_alias_its_input(geometry):
    x = draw_activations(2, 5, 15, 14).contiguous(memory_format=torch.channels_last)
    actual = max_pool_uint8(x, *geometry)
    assert torch.equal(actual.float(), F.max_pool2d(x.float(), *geometry))
    assert actual.data_ptr() != x.data_ptr()


def test_activations_round_to_nearest_and_saturate():
    x = torch.tensor([-torch.inf, -100, -0.3, 0.2, 0.3, 200, torch.inf, torch.nan])
    assert quantize_activations(x, 0.5, 10).tolist() == [0, 0, 9, 10, 11, 255, 255, 10]


@torch.no_grad()
def test_float_output_keeps_weights_that_are_small_against_the_output_range():
    layer, source, x = nn.Linear(70, 33), Quantizer(0.02, 117), draw_activations(300, 70)
    layer.bias[0], output = -1e9, Quantizer(2.0**22, 0)
    actual = QuantizedLinear(FusedLinear(layer, torch.float32), source, output, True)(x)
    torch.testing.assert_close(actual, layer(0.02 * (x.float() - 117)), rtol=1e-6, atol=0.1)
    weight, multiplier, bias, _ = quantize_parameters(layer.weight, layer.bias, source, output, None, True)
    assert torch.equal(actual, (F.linear(x.double(), weight.double()) * multiplier + bias).float() * output.scale)
