"""Models under `torch.compile`. A second batch size compiles the backward in advance, with donated buffers."""

import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from qstrong.clipping import QuantileClipper
from qstrong.clipping.compiled_nodes import copy_donated_buffer
from qstrong.exceptions import UnsupportedModelError
from tests.clipping.reference import (
    assert_matches_reference,
    assert_relative_error,
    clip_gradients,
    compute_per_sample_gradients,
    compute_row_losses,
    expect_exclusion_warning,
    get_flat_grad,
    sample_normal,
)


def compile_backward(graph, example_inputs):
    """Overwrite every donated buffer after use, as Inductor may. This needs no C++ compiler."""
    donated_indices = torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs

    def run_backward(*arguments):
        gradients = [gradient if gradient is None else gradient.clone() for gradient in graph(*arguments)]
        for index in donated_indices:
            arguments[index].detach().fill_(7)
        return gradients

    return make_boxed_func(run_backward)


@pytest.fixture
def model():
    torch.compiler.reset()
    return nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2)).double()


def compile_module(module):
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward)
    return torch.compile(module, backend=backend)


def compile_with_donated_buffers(module, x):
    compiled = compile_module(module)
    outputs = compiled(x)
    assert outputs.grad_fn._forward_cls.metadata.bw_donated_idxs
    outputs.sum().backward()
    module.zero_grad()
    return compiled


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # Dynamo reads it.
@pytest.mark.parametrize("start_index", [0, 1], ids=["whole model", "after an eager layer"])
def test_varying_batch_sizes_match_reference(model, start_index):
    compiled = nn.Sequential(*model[:start_index], compile_module(model[start_index:]))
    for batch_size in [8, 8, 5, 6]:
        x = sample_normal(batch_size, 3)
        expected = compute_per_sample_gradients(model, compute_row_losses(model(x)))
        losses = compute_row_losses(outputs := compiled(x))
        assert_matches_reference(compiled, lambda losses=losses: losses, expected=expected)
    assert outputs.grad_fn._forward_cls.metadata.bw_donated_idxs
    assert torch._functorch.config.donated_buffer


def test_sample_with_nan_input_is_excluded(model):
    x = sample_normal(5, 3)
    compiled = compile_with_donated_buffers(model, x)
    expected = clip_gradients(compute_per_sample_gradients(model, compute_row_losses(model(x[1:]))), 0.9)[2]
    x[0] = math.nan
    with expect_exclusion_warning():
        assert QuantileClipper(compiled).backward(compute_row_losses(compiled(x))).nonfinite == (0,)
    assert_relative_error(get_flat_grad(model), expected * 4 / 5, 1e-9)


def test_donated_buffers_with_saved_tensor_hooks_raise(model):
    x = sample_normal(5, 3)
    compiled = compile_with_donated_buffers(model, x)
    with torch.autograd.graph.save_on_cpu():
        losses = compute_row_losses(compiled(x))
    with pytest.raises(UnsupportedModelError, match="donated_buffer=False"):
        QuantileClipper(compiled).backward(losses)


def test_copy_keeps_padded_strides():
    buffer = torch.randn(3, 8)[:, 1:6]
    copy = copy_donated_buffer(buffer)
    assert (copy.stride(), copy.tolist()) == ((8, 1), buffer.tolist())
    assert copy.data_ptr() != buffer.data_ptr()
