"""Generated convolutions, with ghost norms and with materialized grad samples."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from qstrong.clipping import conv_grad_sample, tensor_ops
from tests.clipping.reference import assert_matches_reference, compute_row_losses

LAYER_TYPES = {
    False: [nn.Conv1d, nn.Conv2d, nn.Conv3d],
    True: [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d],
}


@st.composite
def generate_conv_case(draw):
    spatial_ndim = draw(st.sampled_from([2, 1, 3]))
    transposed = draw(st.booleans())
    groups = draw(st.sampled_from([1, 2]))

    def draw_per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * spatial_ndim))

    input_size = draw_per_axis(1, 6)
    kernel_size = draw_per_axis(1, 4)
    stride = draw_per_axis(1, 3)
    padding = draw_per_axis(0, 2)
    dilation = draw_per_axis(1, 2)
    for input_length, kernel_length, axis_stride, axis_padding, axis_dilation in zip(
        input_size, kernel_size, stride, padding, dilation, strict=True
    ):
        receptive_field = axis_dilation * (kernel_length - 1) + 1
        assume(
            (input_length - 1) * axis_stride + receptive_field > 2 * axis_padding
            if transposed
            else input_length + 2 * axis_padding >= receptive_field
        )
    options = (
        {"output_padding": tuple(draw(st.integers(0, axis_stride - 1)) for axis_stride in stride)} if transposed else {}
    )
    channels = [groups * draw(st.integers(1, 4)) for _ in range(2)]
    layer = LAYER_TYPES[transposed][spatial_ndim - 1](
        *channels, kernel_size, stride, padding, dilation=dilation, groups=groups, **options
    )
    batch_size, rows_per_sample = draw(st.integers(2, 5)), draw(st.integers(1, 2))
    x = torch.randn(batch_size * rows_per_sample, channels[0], *input_size)
    if draw(st.booleans()):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return layer, x, batch_size, draw(st.booleans())


@pytest.mark.parametrize("norm_method", ["automatic", "ghost", "materialized"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 1e-3)])
@settings(max_examples=60)
@given(generate_conv_case(), st.sampled_from([1, 2**20]), st.sampled_from([0, 100]), st.booleans())
def test_generated_convolution_matches_reference(
    norm_method, dtype, tolerance, case, chunk_size, min_large_map_positions, is_mkl_slow
):
    layer, x, batch_size, interleaved = case
    layer, x = layer.to(dtype), x.to(dtype)

    def compute_losses():
        losses = compute_row_losses(layer(x))
        return losses.view(batch_size, -1).sum(1) if interleaved else losses.view(-1, batch_size).sum(0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_ops, "_CPU_CHUNK_SIZE", chunk_size)
        patch.setattr(tensor_ops, "_GPU_CHUNK_SIZE", chunk_size)
        patch.setattr(conv_grad_sample, "_MIN_LARGE_MAP_POSITIONS", min_large_map_positions)
        patch.setattr(conv_grad_sample, "IS_MKL_SLOW", is_mkl_slow)
        if norm_method != "automatic":
            patch.setattr(
                "qstrong.clipping.grad_samplers.compute_conv_grad_sample", conv_grad_sample.FactoredConvGradSample
            )
            patch.setattr(conv_grad_sample, "_GRAM_SHIFT_COST", -1e9 if norm_method == "ghost" else 1e9)
        assert assert_matches_reference(layer, compute_losses, tolerance=tolerance).general == ()


@settings(max_examples=60)
@given(generate_conv_case())
def test_partial_unfold_matches_autograd(case):
    layer, x, batch_size, _ = case
    weight = torch.randn(2, x.shape[1], *layer.kernel_size, dtype=torch.float64, requires_grad=True)
    options = tensor_ops.ConvOptions((1, *layer.stride[1:]), (3,) * (x.ndim - 2), layer.dilation, 1)
    x = x.double().unflatten(0, (batch_size, -1))
    outputs = torch.stack([getattr(torch, f"conv{x.ndim - 3}d")(rows, weight, None, *options) for rows in x])
    output_grad = torch.randn_like(outputs)
    expected = [
        torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in (outputs * output_grad).flatten(1).sum(1)
    ]
    actual = conv_grad_sample._materialize_by_partial_unfold(x, output_grad, weight, options)
    torch.testing.assert_close(actual, torch.stack(expected))
