"""User-defined grad samplers from `register_rule`, and Functions that declare `rowwise`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from qstrong.clipping import QuantileClipper, register_rule
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from tests.clipping.reference import (
    FunctionalModel,
    assert_matches_reference,
    compute_per_sample_gradients,
    compute_row_losses,
    get_device_type,
    sample_normal,
)


class Quadratic(nn.Module):
    """Computes x·w² + Σw, which no built-in grad sampler covers."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        self.product = x @ self.weight.square()
        return self.product + self.weight.sum()


@register_rule(Quadratic)
def compute_quadratic_grad_sample(layer, inputs, output_grad):
    assert inputs.dtype == output_grad.dtype == layer.weight.dtype
    outer = inputs[:, :, None] * output_grad[:, None]
    return {"weight": 2 * layer.weight * outer + output_grad.sum(1)[:, None, None]}


class InheritedForward(Quadratic):
    pass


class OverriddenForward(Quadratic):
    def forward(self, x):
        return super().forward(x) * 3


class LargestEigenvalue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        values, vectors = torch.linalg.eigh(rows.diag_embed().float() + 1)
        ctx.save_for_backward(vectors[..., -1])
        return values[:, -1:].to(rows.dtype), values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0].square()


def build_model(function, layer=Quadratic):
    return FunctionalModel(function, first=nn.Linear(3, 3), layer=layer(), last=nn.Linear(1, 2))


def apply_layers(self, x):
    return self.layer(self.first(x))


@pytest.mark.parametrize(
    ("function", "layer", "uses_fallback"),
    [
        (apply_layers, Quadratic, False),
        (lambda self, x: self.layer(x), Quadratic, False),
        (apply_layers, InheritedForward, False),
        (lambda self, x: self.layer(apply_layers(self, x).tanh()), Quadratic, False),
        (lambda self, x: apply_layers(self, x).sin_(), Quadratic, False),
        (lambda self, x: self.last(LargestEigenvalue.apply(apply_layers(self, x))[0]), Quadratic, False),
        (apply_layers, OverriddenForward, True),
        (lambda self, x: apply_layers(self, x) * self.layer.product, Quadratic, True),
        (lambda self, x: apply_layers(self, x) @ self.layer.weight, Quadratic, True),
        (lambda self, x: self.layer(x=self.first(x)), Quadratic, True),
        (lambda self, x: self.layer(self.first(x)[None])[0], Quadratic, True),
    ],
)
def test_registered_rule_is_used_only_if_it_covers_all_gradients(function, layer, uses_fallback):
    model, x = build_model(function, layer), sample_normal(8, 3)
    stats = assert_matches_reference(model, lambda: compute_row_losses(model(x)).view(2, 4).mean(0), tolerance=1e-6)
    assert stats.general == (("layer.weight",) if uses_fallback else ())


@pytest.mark.parametrize(("is_rowwise", "expected_calls"), [(False, 3), (True, 1)])
def test_rowwise_function_skips_layout_inference(is_rowwise, expected_calls):
    calls = []

    class CumulativeSum(torch.autograd.Function):
        rowwise = is_rowwise

        @staticmethod
        def forward(ctx, rows):
            return rows.cumsum(1)

        @staticmethod
        def backward(ctx, gradient):
            calls.append(None)
            return gradient.flip(1).cumsum(1).flip(1)

    model, x = nn.Linear(3, 3).double(), sample_normal(8, 3)
    expected = compute_per_sample_gradients(model, compute_row_losses(model(x).cumsum(1)).view(2, 4).mean(0))
    stats = assert_matches_reference(
        model, lambda: compute_row_losses(CumulativeSum.apply(model(x))).view(2, 4).mean(0), expected=expected
    )
    assert (stats.general, len(calls)) == ((), expected_calls)


def test_registered_rule_under_autocast():
    model, x = build_model(apply_layers).float(), torch.randn(4, 3)
    losses = torch.autocast(get_device_type(), torch.bfloat16)(lambda: model(x).float().square().sum(1))
    assert assert_matches_reference(model, losses, tolerance=3e-2).general == ()


def test_rule_with_invalid_shape_raises():
    class InvalidRuleLayer(Quadratic):
        pass

    register_rule(InvalidRuleLayer)(lambda layer, inputs, output_grad: {"weight": inputs.T @ output_grad})
    model = build_model(apply_layers, InvalidRuleLayer)
    clipper = QuantileClipper(model)
    with pytest.raises(
        UnsupportedModelError, match=r"InvalidRuleLayer returned shape \(3, 3\) for 'weight'.*\(4, 3, 3\)"
    ):
        clipper.backward(compute_row_losses(model(sample_normal(4, 3))))


def test_registering_an_instance_raises():
    with pytest.raises(InvalidParameterError, match=r"subclass of nn\.Module"):
        register_rule(Quadratic())


def test_hooked_layer_is_picklable_and_remove_deletes_hook():
    layer = Quadratic()
    with QuantileClipper(layer):
        assert pickle.loads(pickle.dumps(layer)).weight.equal(copy.deepcopy(layer).weight)
        assert layer._forward_hooks
    assert not layer._forward_hooks
