import math

import pytest
import torch

from qstrong import losses
from qstrong.exceptions import InvalidDataError, InvalidParameterError


def compute_derivative(loss, u):
    """Return the derivative of `loss` with respect to the cross-entropy, at logits whose cross-entropy is `u`."""
    logits = torch.tensor([[0.0, math.log(math.expm1(u))]], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([0])
    loss_grad, cross_entropy_grad = (
        torch.autograd.grad(function(logits, y).sum(), logits)[0] for function in (loss, losses.cross_entropy)
    )
    return (loss_grad / cross_entropy_grad)[0, 1].item()


@pytest.mark.parametrize("u", [0.1, 1.5, 3.0, 20.0])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda logits, y: losses.huber(logits, y, tau=2.0), lambda u: min(1, u / 2)),
        (lambda logits, y: losses.printed_huber(logits, y, tau=2.0), lambda u: 1 if u <= 2 else (u - 2) / 2),
        (lambda logits, y: losses.catoni(logits, y, alpha=0.5), lambda u: math.tanh(u / 2)),
        (lambda logits, y: losses.phuber(logits, y, tau=5.0), lambda u: min(1, 5 * math.exp(-u))),
        (lambda logits, y: losses.gce(logits, y, q=0.7), lambda u: math.exp(-0.7 * u)),
    ],
)
def test_derivatives_match_closed_forms(loss, expected, u):
    assert compute_derivative(loss, u) == pytest.approx(expected(u))


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.huber, losses.catoni, losses.phuber, losses.gce])
def test_loss_is_finite_and_zero_for_confident_correct_prediction(loss):
    values = loss(torch.tensor([[1e4, -1e4], [1e4, -1e4]]), torch.tensor([0, 1]))
    assert values[0] == pytest.approx(0, abs=1e-6)
    assert 0 < values[1] < math.inf


def test_consistency_is_kl_plus_entropy():
    logits = torch.randn(3, 4, 5)
    distributions = torch.distributions.Categorical(logits=logits)
    mean = torch.distributions.Categorical(distributions.probs.mean(0))
    expected = 5 * torch.distributions.kl_divergence(mean, distributions).mean(0) + 0.5 * mean.entropy()
    torch.testing.assert_close(losses.consistency(logits), expected)


@pytest.mark.parametrize(
    ("loss", "value"), [(losses.huber, 0), (losses.catoni, -1), (losses.phuber, 1), (losses.gce, 2)]
)
def test_invalid_parameter_raises(loss, value):
    with pytest.raises(InvalidParameterError, match="must be"):
        loss(torch.zeros(1, 2), torch.tensor([0]), value)


def test_invalid_shapes_raise():
    with pytest.raises(InvalidDataError, match=r"same batch size, not shapes \(4, 2\) and \(2,\)"):
        losses.huber(torch.zeros(4, 2), torch.tensor([0, 1]))
    with pytest.raises(InvalidDataError, match=r"noise samples, batch, classes\), not \(4, 2\)"):
        losses.consistency(torch.zeros(4, 2))
