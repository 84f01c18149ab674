"""Generated models in which all axes have the same length, so that shapes do not identify the batch axis."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.clipping.reference import (
    FunctionalModel,
    assert_matches_reference,
    compute_per_sample_gradients,
    compute_row_losses,
    sample_normal,
)

N = 3


def make_layer_factory(function, *shape):
    return lambda: FunctionalModel(lambda self, x: function(x, self.p), p=sample_normal(*shape))


# Each maps (N, N, N) to (N, N, N).
LAYER_FACTORIES = [
    lambda: nn.Linear(N, N),
    lambda: nn.Conv1d(N, N, 3, padding=1),
    lambda: nn.LayerNorm(N),
    lambda: nn.GroupNorm(1, N),
    lambda: nn.InstanceNorm1d(N, affine=True),
    lambda: nn.BatchNorm1d(N).eval(),
    lambda: nn.PReLU(N),
    make_layer_factory(torch.mul, N),
    make_layer_factory(torch.add, N, 1),
    make_layer_factory(torch.sub, N, 1, N),
    make_layer_factory(lambda x, p: p @ x, N, N),
    make_layer_factory(lambda x, p: torch.baddbmm(p, x, x), N, N),
    make_layer_factory(lambda x, p: torch.addmm(p[0], p, x.flatten(1)[:, :N], beta=2) * x, N, N),
]
OPERATIONS = {
    "identity": lambda x: x,
    "in place": lambda x: (x + 1).tanh_(),
    "transpose": lambda x: x.transpose(0, -1),
    "permute": lambda x: x.permute(1, -1, 0),
    "t": lambda x: x.reshape(N, -1).t().reshape(N, N, N),
    "softmax": lambda x: x.softmax(-1),
    "cumsum": lambda x: x.cumsum(1),
    "sum": lambda x: x.sum(-2)[:, None] * x,
    "mean": lambda x: x.mean((0, 2), keepdim=True) + x,
    "max": lambda x: x.max(0).values + x.amin(-1)[..., None],
    "std, var and norm": lambda x: x.std(1) + x.var(-1, keepdim=True) + x.norm(dim=0),
    "select": lambda x: x[:, 1].expand(N, N, N) * 2,
    "sort": lambda x: x.sort(1).values,
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "partial gather": lambda x: x.gather(2, x[:2].argsort(2)).repeat(2, 1, 1)[:N],
    "index_select": lambda x: x.index_select(0, torch.tensor([2, 0, 1])),
    "split": lambda x: torch.cat(x.split([1, 2], 1)[::-1], 1),
    "unbind": lambda x: torch.stack(x.unbind(0), -1),
    "pad": lambda x: F.pad(x, (0, 0, 1, -1)),
    "reflect": lambda x: F.pad(x, (1, 1), "reflect")[..., 2:],
    "pool": lambda x: F.max_pool2d(x, 3, 1, 1) + F.avg_pool1d(x, 3, 1, 1),
    "matmul": lambda x: x @ x.tanh(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None].contiguous()] * 3)[0],
    "batched attention": lambda x: F.scaled_dot_product_attention(*[x[:, None].contiguous()] * 3)[:, 0],
    "cross-entropy": lambda x: F.cross_entropy(x, x.argmin(1), reduction="none")[:, None].expand(N, N, N) * 2,
    "complex": lambda x: torch.view_as_real(torch.complex(x, x.sin()).exp())[..., 1],
    "where": lambda x: torch.where(x > 0, x, x[0]),
    "flip": lambda x: x.flip(2),
}


def build_model(layers, operations):
    def forward(self, x):
        for layer, operation in zip(self.layers, operations, strict=True):
            x = OPERATIONS[operation](layer(x))
        return x

    return FunctionalModel(forward, layers=nn.ModuleList(build_layer() for build_layer in layers))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_with_each_batch_axis(operation, axis):
    """The first layer has a grad sampler for each of the three batch axes."""
    model, x = build_model([make_layer_factory(torch.mul)], [operation]), sample_normal(N, N, N)
    assert_matches_reference(model, lambda: compute_row_losses(model(x).movedim(axis, 0)))


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(LAYER_FACTORIES), st.sampled_from(list(OPERATIONS))), min_size=1, max_size=4),
    st.integers(0, 3),
)
def test_generated_model_matches_reference(stages, axis):
    torch.manual_seed(0)
    model, x = build_model(*zip(*stages, strict=True)), sample_normal(N, N, N)
    losses = compute_row_losses(model(x).flatten(0, 1) if axis == 3 else model(x).movedim(axis, 0))
    assume(compute_per_sample_gradients(model, losses).norm() > 1e-3)  # Some generated models are constant.
    assert_matches_reference(model, lambda: losses, tolerance=1e-6)


def test_instance_norm_across_samples_uses_fallback():
    model = build_model([lambda: nn.Linear(N, N), lambda: nn.InstanceNorm1d(N)], ["transpose", "identity"])
    x = sample_normal(N, N, N)
    assert len(assert_matches_reference(model, lambda: compute_row_losses(model(x).movedim(2, 0))).general) == 2
