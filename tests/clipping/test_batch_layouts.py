"""The mapping from rows to samples, for each stacking order, with and without batch statistics."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qstrong.clipping import QuantileClipper
from tests.clipping.reference import (
    FunctionalModel,
    assert_matches_reference,
    compute_per_sample_gradients,
    compute_row_losses,
    sample_normal,
)

SAMPLE_INDICES = {
    "one row per sample": torch.arange(4),
    "cat": torch.arange(4).repeat(2),
    "repeat_interleave": torch.arange(4).repeat_interleave(2),
    "square, cat": torch.arange(3).repeat(3),
    "square, repeat_interleave": torch.arange(3).repeat_interleave(3),
    "shuffled": torch.tensor([2, 0, 3, 1]),
    "uneven": torch.tensor([1, 0, 1, 2, 1, 0, 3]),
}


def build_network(norm=nn.BatchNorm2d):
    layers = [nn.Conv2d(2, 3, 2), norm(3), nn.Tanh(), nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(), nn.Linear(32, 4)]
    return nn.Sequential(*layers, nn.BatchNorm1d(4) if norm is nn.BatchNorm2d else nn.LayerNorm(4)).double()


def build_loss_function(sample_indices):
    return lambda outputs: (F.one_hot(sample_indices).T.double() @ outputs).sin().sum(1)


@pytest.mark.parametrize("name", SAMPLE_INDICES)
def test_rows_are_assigned_to_their_sample(name):
    model, x = build_network(nn.Identity), sample_normal(len(SAMPLE_INDICES[name]), 2, 3, 3)
    offsets = sample_normal(int(SAMPLE_INDICES[name].max()) + 1, 4)
    assert (
        assert_matches_reference(
            model, lambda: compute_row_losses(offsets.index_add(0, SAMPLE_INDICES[name], model(x)))
        ).general
        == ()
    )


LOSS_FUNCTIONS = {
    "view, noise samples first": lambda outputs: compute_row_losses(outputs.view(2, 4, -1).softmax(2).mean(0)),
    "view, batch first": lambda outputs: compute_row_losses(outputs.view(4, 2, -1).softmax(2).mean(1)),
    "chunk": lambda outputs: compute_row_losses(torch.mul(*outputs.chunk(2))),
    "stack": lambda outputs: compute_row_losses(torch.stack(outputs.chunk(2), 1)),
    "slices": lambda outputs: compute_row_losses(outputs[:4] * outputs[4:]),
    "strided slices": lambda outputs: compute_row_losses(outputs[::2] * outputs[1::2]),
    "indexed": lambda outputs: outputs.log_softmax(1)[torch.arange(8), torch.arange(8) % 4],
    "prefix": lambda outputs: compute_row_losses(outputs)[:5],
    "top-k": lambda outputs: compute_row_losses(outputs).topk(3, largest=False).values,
    "masked": lambda outputs: compute_row_losses(outputs)[torch.arange(8) % 3 > 0],
    "reversed": lambda outputs: compute_row_losses(outputs).flip(0),
}


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_loss_formulations_use_fast_path(name):
    model, x = build_network(nn.Identity), sample_normal(8, 2, 3, 3)
    assert assert_matches_reference(model, lambda: LOSS_FUNCTIONS[name](model(x))).general == ()


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_per_sample_gradients_sum_to_batch_gradient(name):
    model, x = build_network(), sample_normal(8, 2, 3, 3)
    expected = torch.autograd.grad(LOSS_FUNCTIONS[name](model(x)).mean(), list(model.parameters()))
    QuantileClipper(model, quantile=1).backward(LOSS_FUNCTIONS[name](model(x)))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


def test_layout_may_change_between_steps():
    """The graph has the same operations and shapes each time; only a saved tensor's values differ."""
    model, x = build_network(nn.Identity), sample_normal(8, 2, 3, 3)
    clipper = QuantileClipper(model)
    for sample_indices in [SAMPLE_INDICES["cat"], SAMPLE_INDICES["repeat_interleave"], SAMPLE_INDICES["cat"].flip(0)]:
        losses = build_loss_function(sample_indices)(model(x))
        expected = compute_per_sample_gradients(model, losses).norm(dim=1)
        torch.testing.assert_close(clipper.backward(losses).norms, expected)


def test_noise_samples_in_separate_forward_passes():
    model, x = build_network(nn.Identity), sample_normal(2, 4, 2, 3, 3)
    assert assert_matches_reference(model, lambda: compute_row_losses(model(x[0]) * model(x[1]))).general == ()


def test_branch_with_empty_tensor():
    model, x = nn.Linear(3, 2).double(), sample_normal(4, 3)
    assert_matches_reference(model, lambda: compute_row_losses(model(x)) + model(sample_normal(4, 0, 3)).sum((1, 2)))


def test_row_used_by_two_losses_uses_fallback():
    model, x = build_network(nn.Identity), sample_normal(4, 2, 3, 3)
    assert (
        len(
            assert_matches_reference(
                model, lambda: compute_row_losses((outputs := model(x)) * outputs.roll(1, 0))
            ).general
        )
        == 8
    )


@pytest.mark.parametrize(("batch_size", "source", "target"), [(4, 0, 1), (300, 5, 133), (300, 299, 43)])
def test_small_dependency_between_two_samples_is_detected(batch_size, source, target):
    mixing_matrix = torch.eye(batch_size, dtype=torch.float64)
    mixing_matrix[target, source] = 1e-4
    model = FunctionalModel(lambda self, x: mixing_matrix @ self.layer(x), layer=nn.Linear(2, 2, bias=False))
    x = sample_normal(batch_size, 2)
    assert assert_matches_reference(model, lambda: compute_row_losses(model(x))).general == ("layer.weight",)


def test_large_shuffled_batch_uses_fast_path():
    model, x, permutation = nn.Linear(2, 2).double(), sample_normal(300, 2), torch.randperm(300)
    assert assert_matches_reference(model, lambda: compute_row_losses(model(x)[permutation])).general == ()


def test_layout_inference_preserves_global_rng_state():
    model, x = nn.Linear(2, 2).double(), sample_normal(4, 2)
    state = torch.get_rng_state()
    QuantileClipper(model).backward(compute_row_losses(model(x).flip(0)))
    assert torch.equal(torch.get_rng_state(), state)
