"""Under batch statistics, the clipped gradient is that of the losses multiplied by constant clip factors."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qstrong.clipping import QuantileClipper
from tests.clipping.reference import (
    FunctionalModel,
    assert_relative_error,
    compute_batch_norm_per_sample_gradients,
    compute_row_losses,
    compute_weighted_loss_gradient,
    expect_exclusion_warning,
    get_device_type,
    get_flat_grad,
    sample_normal,
)
from tests.clipping.test_batch_layouts import LOSS_FUNCTIONS, SAMPLE_INDICES, build_loss_function, build_network


def assert_gradient_matches_weighted_loss(model, compute_losses):
    stats = QuantileClipper(model, quantile=0.5).backward(compute_losses())
    assert (stats.norms > stats.threshold).any()
    expected = compute_weighted_loss_gradient(model, compute_losses(), stats.norms, stats.threshold)
    assert_relative_error(get_flat_grad(model), expected, 1e-9)
    return stats


@pytest.mark.parametrize("name", SAMPLE_INDICES)
@pytest.mark.parametrize("use_fallback", [False, True])
def test_norms_and_gradient_match_reference(name, use_fallback):
    model, sample_indices = build_network(), SAMPLE_INDICES[name]
    model[2] = nn.PReLU(3).double() if use_fallback else model[2]
    x, loss_function = sample_normal(len(sample_indices), 2, 3, 3), build_loss_function(sample_indices)
    stats = assert_gradient_matches_weighted_loss(model, lambda: loss_function(model(x)))
    expected_norms = compute_batch_norm_per_sample_gradients(model, x, sample_indices, loss_function).norm(dim=1)
    assert_relative_error(stats.norms, expected_norms, 1e-9)
    assert stats.general == (("2.weight",) if use_fallback else ())


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_gradient_matches_for_each_loss_formulation(name):
    model = build_network().to(memory_format=torch.channels_last)
    x = sample_normal(8, 2, 3, 3).to(memory_format=torch.channels_last)
    assert_gradient_matches_weighted_loss(model, lambda: LOSS_FUNCTIONS[name](model(x)))


def apply_tensor_hook(self, x):
    normalized = self.norm(self.a(x))
    normalized.register_hook(lambda gradient: -2 * gradient)
    return self.b(normalized)


TOPOLOGIES = {
    "residual": lambda self, x: self.b(self.norm(hidden := self.a(x)).tanh() + hidden),
    "parallel branches": lambda self, x: self.b(x) * self.norm(self.a(x)),
    "parallel branches, reversed": lambda self, x: self.norm(self.a(x)) * self.b(x),
    "first layer": lambda self, x: self.b(self.a(self.norm(x)).tanh()),
    "weight used before and after": lambda self, x: self.b(self.a(self.norm(self.a(x)).tanh())),
    "two forward passes": lambda self, x: self.b(self.norm(self.a(x)) * self.norm(self.a(x.sin()))),
    "fallback after": lambda self, x: self.b(self.norm(self.a(x)) / self.b.bias),
    "rows mixed after": lambda self, x: self.b((hidden := self.norm(self.a(x))) * hidden.roll(1, 0)),
    "checkpointed": lambda self, x: self.b(checkpoint(lambda x: self.norm(self.a(x)), x, use_reentrant=False)),
    "tensor hook": apply_tensor_hook,
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_gradient_matches_for_each_topology(name):
    model = FunctionalModel(TOPOLOGIES[name], a=nn.Linear(3, 3), norm=nn.BatchNorm1d(3), b=nn.Linear(3, 3))
    x = sample_normal(6, 3)
    assert_gradient_matches_weighted_loss(model, lambda: compute_row_losses(model(x)))


@pytest.mark.parametrize(
    ("norm", "quantile", "expected_counts"),
    [
        (nn.BatchNorm1d(3), 0.5, [2, 1]),
        (nn.BatchNorm1d(3), 1, [1, 1]),
        (nn.BatchNorm1d(3).eval(), 0.5, [1, 1]),
        (nn.InstanceNorm1d(3), 0.5, [1, 1]),
    ],
)
def test_only_layers_before_batch_statistics_run_twice(norm, quantile, expected_counts):
    model, counts = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Tanh(), norm, nn.Tanh()).to(get_device_type()), [0, 0]

    def count_call(index):
        counts[index] += 1

    hidden = model[:2](torch.randn(4, 3, 5))
    outputs = model[2:](hidden)
    hidden.grad_fn.register_hook(lambda *_: count_call(0))
    outputs.grad_fn.register_hook(lambda *_: count_call(1))
    QuantileClipper(model, quantile).backward(compute_row_losses(outputs))
    assert counts == expected_counts


def test_nan_loss_does_not_reach_other_samples():
    model, sample_indices, x = build_network(), SAMPLE_INDICES["cat"], sample_normal(8, 2, 3, 3)
    loss_function, weights = LOSS_FUNCTIONS["view, noise samples first"], torch.tensor([1, 1, math.nan, 1])

    def compute_finite_losses(outputs):
        return loss_function(outputs) * weights.nan_to_num()

    norms = compute_batch_norm_per_sample_gradients(model, x, sample_indices, compute_finite_losses).norm(dim=1)
    expected = compute_weighted_loss_gradient(model, compute_finite_losses(model(x)), norms, norms[[0, 1, 3]].median())
    with expect_exclusion_warning():
        assert QuantileClipper(model, 0.5).backward(loss_function(model(x)) * weights).nonfinite == (2,)
    assert_relative_error(get_flat_grad(model), expected, 1e-9)


def test_nan_input_gives_zero_gradient():
    model, x = build_network(), sample_normal(4, 2, 3, 3)
    x[1] = math.nan
    with expect_exclusion_warning():
        assert QuantileClipper(model).backward(compute_row_losses(model(x))).nonfinite == (0, 1, 2, 3)
    assert not get_flat_grad(model).any()


def test_overflow_reaches_the_scaler():
    model, scaler = build_network().float(), torch.amp.GradScaler(get_device_type(), init_scale=2.0**100)
    losses = compute_row_losses(model(torch.randn(4, 2, 3, 3))) * torch.tensor([1e-30, 1e30, 1e-30, 1e-30])
    QuantileClipper(model, scaler=scaler).backward(losses)
    assert model[0].weight.grad.isnan().all()
