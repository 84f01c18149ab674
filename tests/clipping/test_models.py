"""Edge cases of per-sample gradient computation, each compared with one backward pass per sample."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.clipping.reference import FunctionalModel, assert_matches_reference, compute_row_losses, sample_normal

B = 4  # The batch size. Sequence lengths and most widths equal it, so that shapes do not identify the batch axis.


def sample_tokens():
    return torch.randint(5, (B, B))


def apply_residual_block(self, x):
    out = self.second(F.relu(self.first(x), inplace=True))
    out += x
    return out.relu_()


def build_tied_model():
    model = FunctionalModel(
        lambda self, x: self.head(self.table(x).tanh()), table=nn.Embedding(5, B), head=nn.Linear(B, 5)
    )
    model.head.weight = model.table.weight
    return model


def build_frozen_model():
    model = FunctionalModel(
        lambda self, x: self.b(self.a(x).tanh()), a=nn.Linear(B, B), b=nn.Linear(B, B), unused=nn.Linear(1, 1)
    )
    model.a.bias.requires_grad_(False)
    model.b.weight.requires_grad_(False)
    return model


def wrap_in_linear_layers(module, function=lambda self, x: self.layer(x)):
    """Return `module` between two linear layers, so that gradients also pass through it."""
    return FunctionalModel(
        lambda self, x: self.last(function(self, self.first(x).tanh())),
        first=nn.Linear(B, B),
        layer=module,
        last=nn.Linear(B, B),
    )


def prepend_convolution(module):
    return nn.Sequential(nn.Conv2d(2, 4, 2), module).double()


def initialize_running_stats(norm):
    norm(torch.randn(8, 4, 2, 2) * 3 + 1)
    return norm.eval()


class SquaredWeightLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight**2, self.bias)


class ScaleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x, constant, weight):
        ctx.factor = factor
        ctx.save_for_backward(x, weight)
        return factor * x * weight + constant, x.detach().argmax(-1), x * 2

    @staticmethod
    def backward(ctx, gradient, _, doubled_grad):
        x, weight = ctx.saved_tensors
        return None, ctx.factor * gradient * weight + 2 * doubled_grad, None, (ctx.factor * gradient * x).sum(0)


def build_hooked_model():
    model = wrap_in_linear_layers(nn.Linear(B, B))
    model.layer.register_forward_hook(lambda module, args, output: output * output)
    model.layer.register_full_backward_hook(lambda *args: None)
    return model


def reverse_output_gradient(self, x):
    outputs = self.layer(x)
    outputs.register_hook(torch.neg)
    return outputs


FAST_PATH_CASES = {
    "in place": (
        lambda: FunctionalModel(apply_residual_block, first=nn.Conv2d(2, 3, 1), second=nn.Conv2d(3, 2, 3, padding=1)),
        (B, 2, 3, 3),
    ),
    "in place on a view": (
        lambda: wrap_in_linear_layers(nn.Sequential(nn.Linear(B, B), nn.ReLU(inplace=True))),
        (B, B, B),
    ),
    "called twice": (
        lambda: wrap_in_linear_layers(nn.Linear(B, B), lambda self, x: self.layer(self.layer(x).tanh())),
        (B, B),
    ),
    "convolution called twice": (
        lambda: FunctionalModel(lambda self, x: self.conv(self.conv(x).tanh()), conv=nn.Conv2d(2, 2, 3, padding=1)),
        (B, 2, 3, 3),
    ),
    "batch first": (lambda: wrap_in_linear_layers(nn.Linear(B, B)), (B, B, B)),
    "time first": (
        lambda: wrap_in_linear_layers(nn.Linear(B, B), lambda self, x: self.layer(x.transpose(0, 1)).transpose(0, 1)),
        (B, B, B),
    ),
    "flattened": (
        lambda: wrap_in_linear_layers(nn.Linear(B, B), lambda self, x: self.layer(x.flatten(0, 1)).view_as(x)),
        (B, B, B),
    ),
    "frozen and unused": (build_frozen_model, (B, B)),
    "weight used outside its layer": (
        lambda: wrap_in_linear_layers(nn.Linear(B, B), lambda self, x: x @ self.layer.weight.T),
        (B, B),
    ),
    "standalone scale": (lambda: wrap_in_linear_layers(sample_normal(B), lambda self, x: x * self.layer), (B, B, B)),
    "standalone scalar": (lambda: wrap_in_linear_layers(sample_normal(), lambda self, x: self.layer * x), (B, B)),
    "standalone positions": (
        lambda: wrap_in_linear_layers(sample_normal(B, B), lambda self, x: torch.sub(x, self.layer, alpha=2)),
        (B, B, B),
    ),
    "class token": (
        lambda: wrap_in_linear_layers(
            sample_normal(1, 1, B), lambda self, x: torch.cat([self.layer.expand(B, 1, B), x], 1)
        ),
        (B, B, B),
    ),
    "layer norm": (lambda: wrap_in_linear_layers(nn.LayerNorm(B)), (B, B, B)),
    "wide layer norm": (lambda: wrap_in_linear_layers(nn.LayerNorm((B, B), bias=False)), (B, B, B)),
    "rms norm": (lambda: wrap_in_linear_layers(nn.RMSNorm(B)), (B, B, B)),
    "group norm": (lambda: prepend_convolution(nn.GroupNorm(2, 4)), (B, 2, 3, 3)),
    "instance norm": (lambda: prepend_convolution(nn.InstanceNorm2d(4, affine=True)), (B, 2, 3, 3)),
    "batch norm in eval mode": (lambda: prepend_convolution(initialize_running_stats(nn.BatchNorm2d(4))), (B, 2, 3, 3)),
    "dropout": (lambda: wrap_in_linear_layers(nn.Dropout()), (B, B)),
    "reflected padding": (
        lambda: prepend_convolution(nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")),
        (B, 2, 4, 4),
    ),
    "circular padding": (
        lambda: prepend_convolution(nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")),
        (B, 2, 4, 4),
    ),
    "same padding": (
        lambda: prepend_convolution(nn.Conv2d(4, 2, (3, 1), padding="same", dilation=2, groups=2)),
        (B, 2, 5, 4),
    ),
    "self-attention": (lambda: wrap_in_linear_layers(nn.TransformerEncoderLayer(B, 2, 8, batch_first=True)), (B, B, B)),
    "gru": (lambda: wrap_in_linear_layers(nn.GRU(B, B, batch_first=True), lambda self, x: self.layer(x)[0]), (B, B, B)),
    "checkpointed": (
        lambda: wrap_in_linear_layers(nn.Linear(B, B), lambda self, x: checkpoint(self.layer, x, use_reentrant=False)),
        (B, B),
    ),
    "hooks": (build_hooked_model, (B, B)),
    "tensor hook": (lambda: wrap_in_linear_layers(nn.Linear(B, B), reverse_output_gradient), (B, B)),
    "padding index": (lambda: nn.Embedding(5, 3, padding_idx=-2).double(), None),
    "tied": (build_tied_model, None),
    "tied, with two lookups": (
        lambda: FunctionalModel(
            lambda self, x: (
                (F.embedding(x, self.table, 1) * F.embedding(x.flip(1).int(), self.table, sparse=True))[:, 1:]
                @ self.table.t()
            ),
            table=sample_normal(5, B),
        ),
        None,
    ),
    "tied to an input projection": (
        lambda: FunctionalModel(
            lambda self, x: F.embedding(x, self.table).tanh() @ self.table, table=sample_normal(5, 5)
        ),
        None,
    ),
    "weight and its transpose": (
        lambda: wrap_in_linear_layers(sample_normal(B, 3), lambda self, x: (x @ self.layer).tanh() @ self.layer.T),
        (B, B),
    ),
    "sparse embedding": (lambda: nn.Embedding(5, 3, sparse=True).double(), None),
}

FALLBACK_CASES = {
    "positions without a batch axis": (
        lambda: FunctionalModel(
            lambda self, x: self.token(x) + self.position(torch.arange(B)[None]),
            token=nn.Embedding(5, B),
            position=nn.Embedding(B, B),
        ),
        None,
        {"position.weight"},
    ),
    "embedding bag": (lambda: nn.EmbeddingBag(5, 3).double(), None, {"weight"}),
    "subclass": (lambda: wrap_in_linear_layers(SquaredWeightLinear(B, B)), (B, B), {"layer.weight"}),
    "weight and its reshape": (
        lambda: wrap_in_linear_layers(sample_normal(B, 2), lambda self, x: x @ self.layer @ self.layer.view(2, B)),
        (B, B),
        {"layer"},
    ),
    "standalone divisor": (
        lambda: wrap_in_linear_layers(sample_normal(B) + 5, lambda self, x: x / self.layer),
        (B, B),
        {"layer"},
    ),
    "a parameter row for each sample": (
        lambda: wrap_in_linear_layers(sample_normal(B, B), lambda self, x: x * self.layer),
        (B, B),
        {"layer"},
    ),
    "prelu": (lambda: wrap_in_linear_layers(nn.PReLU(B)), (B, B), {"layer.weight"}),
    "bilinear": (
        lambda: wrap_in_linear_layers(nn.Bilinear(B, B, B), lambda self, x: self.layer(x, x)),
        (B, B),
        {"layer.weight"},
    ),
    "weight norm": (
        lambda: wrap_in_linear_layers(parametrizations.weight_norm(nn.Linear(B, B))),
        (B, B),
        {"layer.parametrizations.weight.original0", "layer.parametrizations.weight.original1"},
    ),
    "cross-attention": (
        lambda: wrap_in_linear_layers(
            nn.MultiheadAttention(B, 2, batch_first=True), lambda self, x: self.layer(x, x * 2, x * 3)[0]
        ),
        (B, B, B),
        {"layer.in_proj_weight", "layer.in_proj_bias"},
    ),
    "custom function": (
        lambda: wrap_in_linear_layers(
            sample_normal(B), lambda self, x: ScaleFunction.apply(3, x, torch.ones(B), self.layer)[0]
        ),
        (B, B),
        {"layer"},
    ),
    "complex": (
        lambda: wrap_in_linear_layers(
            torch.randn(B, B, dtype=torch.complex128), lambda self, x: (torch.fft.fft(x) @ self.layer).abs()
        ),
        (B, B),
        {"layer"},
    ),
    "mean over the batch": (
        lambda: wrap_in_linear_layers(nn.Identity(), lambda self, x: x - x.mean(0)),
        (B, B),
        {"first.weight", "first.bias"},
    ),
    "attention across samples": (
        lambda: wrap_in_linear_layers(nn.Identity(), lambda self, x: (x @ x.T).softmax(1) @ x),
        (B, B),
        {"first.weight", "first.bias"},
    ),
}


def run_case(build_model, shape):
    model, x = build_model(), sample_tokens() if shape is None else sample_normal(*shape)
    return assert_matches_reference(model, lambda: compute_row_losses(model(x)))


@pytest.mark.parametrize("name", FAST_PATH_CASES)
def test_fast_path_matches_reference(name, device):
    fallback_names = run_case(*FAST_PATH_CASES[name]).general
    if (name, device) == ("gru", "cuda"):  # cuDNN fuses the GRU into one node, which has no grad sampler.
        assert all(parameter_name.startswith("layer.") for parameter_name in fallback_names)
    else:
        assert fallback_names == ()


@pytest.mark.parametrize("name", FALLBACK_CASES)
def test_fallback_is_limited_to_parameters_without_grad_sampler(name):
    build_model, shape, expected_fallback_names = FALLBACK_CASES[name]
    assert set(run_case(build_model, shape).general) == expected_fallback_names


@pytest.mark.parametrize("name", [*FAST_PATH_CASES, *FALLBACK_CASES])
def test_batch_size_one_with_multiple_rows(name):
    build_model, shape, *_ = (FAST_PATH_CASES | FALLBACK_CASES)[name]
    model, x = build_model(), sample_tokens() if shape is None else sample_normal(*shape)
    assert_matches_reference(model, lambda: compute_row_losses(model(x)).sum()[None])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lstm_matches_reference(batch_first, dtype):
    """On a CPU, the LSTM is one fused operation in float32 and a sequence of elementary ones in float64."""
    model = wrap_in_linear_layers(
        nn.LSTM(B, B // 2, 2, batch_first=batch_first, bidirectional=True), lambda self, x: self.layer(x)[0]
    )
    model, x = model.to(dtype), sample_normal(B, B, B).to(dtype)
    stats = assert_matches_reference(
        model, lambda: compute_row_losses(model(x).transpose(0, 1 - batch_first)), tolerance=1e-4
    )
    assert all(name.startswith("layer.") for name in stats.general)


def test_unused_and_frozen_parameters_get_no_gradient():
    model, x = build_frozen_model(), sample_normal(B, B)
    assert_matches_reference(model, lambda: compute_row_losses(model(x)))
    assert {name for name, p in model.named_parameters() if p.grad is not None} == {"a.weight", "b.bias"}


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted sum"])
def test_sparse_embedding_bag_keeps_sparse_gradient(mode):
    model = nn.EmbeddingBag(50, 3, mode=mode.removeprefix("weighted "), sparse=True).double()
    tokens, offsets = torch.tensor([1, 4, 4, 2, 1, 7, 4]), torch.tensor([0, 3, 3, 4])
    weights = sample_normal(7).requires_grad_() if mode == "weighted sum" else None
    assert_matches_reference(model, lambda: compute_row_losses(model(tokens, offsets, weights)))
    assert model.weight.grad.is_sparse
    assert model.weight.grad.coalesce().indices().tolist() == [[1, 2, 4, 7]]
    torch.optim.SparseAdam(model.parameters()).step()


def test_scale_grad_by_freq_uses_per_sample_counts():
    model, x = nn.Embedding(5, 3, scale_grad_by_freq=True).double(), sample_tokens()
    expected = [torch.autograd.grad(compute_row_losses(model(row[None])), model.weight)[0].flatten() for row in x]
    assert_matches_reference(model, lambda: compute_row_losses(model(x)), expected=torch.stack(expected))


def test_weight_penalty_in_losses_uses_fallback():
    model, x = wrap_in_linear_layers(nn.Identity()), sample_normal(B, B)
    assert assert_matches_reference(
        model, lambda: compute_row_losses(model(x)) + model.last.weight.square().sum()
    ).general == ("last.weight",)
