"""The running quantile, in a linear model whose gradient for the loss w·x is x."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from qstrong.clipping import QuantileClipper
from qstrong.exceptions import InvalidParameterError
from tests.clipping.reference import expect_exclusion_warning


@pytest.fixture
def model():
    return nn.Linear(1, 1, bias=False).double()


def sample_norms(count):
    return torch.rand(count, dtype=torch.float64) + 0.1


def clip_batch(clipper, model, norms):
    model.zero_grad()
    return clipper.backward(model(norms[:, None])[:, 0])


@pytest.mark.parametrize("window_size", [1, 5, 12])
def test_threshold_and_gradient_match_reference(model, window_size):
    clipper, history = QuantileClipper(model, 0.7, window_size=window_size), []
    for batch_size in [3, 1, 4, 20, 2, 5, 12, 3]:
        norms = sample_norms(batch_size)
        history += norms.tolist()
        expected = np.quantile(history[-max(window_size, batch_size) :], 0.7)
        assert clip_batch(clipper, model, norms).threshold == pytest.approx(expected)
        assert model.weight.grad.item() == pytest.approx(norms.clamp(max=expected).mean().item())


@pytest.mark.parametrize(
    ("quantile", "batch_size", "expected_count"),
    [(0.9, 19, 256), (0.9, 20, 20), (0.8, 9, 256), (0.8, 10, 10), (0.995, 300, 400), (1, 4, 4)],
)
def test_default_window_applies_only_to_small_batches(model, quantile, batch_size, expected_count):
    clipper, norms = QuantileClipper(model, quantile), sample_norms(500 + batch_size).sort(descending=True).values
    clip_batch(clipper, model, norms[:500])
    expected = norms[-expected_count:].quantile(quantile).item()
    assert clip_batch(clipper, model, norms[500:]).threshold == pytest.approx(expected)


def test_quantile_one_does_not_clip_a_batch_larger_than_the_window(model):
    clip_batch(QuantileClipper(model, 1, window_size=2), model, torch.tensor([9.0, 1, 2]).double())
    assert model.weight.grad.item() == pytest.approx(4)


def test_accumulated_small_batches_bound_an_outlier_like_one_large_batch(model):
    warm_up_norms, norms, gradients = sample_norms(32), sample_norms(32), {}
    norms[13] = 1e4
    for batch_size, window_size in [(32, None), (4, None), (4, 1)]:
        clipper = QuantileClipper(model, window_size=window_size)
        for batch in warm_up_norms.split(batch_size):
            clip_batch(clipper, model, batch)
        model.zero_grad()
        for batch in norms.split(batch_size):
            clipper.backward(model(batch[:, None])[:, 0])
        gradients[batch_size, window_size] = model.weight.grad.item() * batch_size / 32
    assert gradients[4, None] == pytest.approx(gradients[32, None], rel=0.1)
    assert gradients[4, 1] > 100 * gradients[32, None]


def test_nonfinite_norms_are_ignored_in_later_steps(model):
    clipper = QuantileClipper(model, 0.5, window_size=8)
    with expect_exclusion_warning():
        clip_batch(clipper, model, torch.tensor([1, math.inf, math.nan, 2]).double())
    assert clip_batch(clipper, model, torch.tensor([7.0]).double()).threshold == 2


def test_saved_state_resumes_exactly(model):
    original, resumed, buffer = QuantileClipper(model), QuantileClipper(model), io.BytesIO()
    clip_batch(original, model, sample_norms(30))
    torch.save(original.state_dict(), buffer)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True))
    norms = sample_norms(4)
    assert clip_batch(resumed, model, norms).threshold == clip_batch(original, model, norms).threshold


@pytest.mark.parametrize("window_size", [0, -1, 2.5, "256"])
def test_invalid_window_size_raises(model, window_size):
    with pytest.raises(InvalidParameterError, match="window_size must be"):
        QuantileClipper(model, window_size=window_size)


@pytest.mark.parametrize("state_dict", [None, {}, {"norms": [1.0]}, {"norms": torch.ones(2, 2)}])
def test_invalid_state_raises(model, state_dict):
    with pytest.raises(InvalidParameterError, match="state_dict must"):
        QuantileClipper(model).load_state_dict(state_dict)
