"""The clipper in a training loop: precision, loss scaling, non-finite gradients, side effects and invalid arguments."""

import copy
import gc
import io
import logging
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from qstrong.clipping import QuantileClipper
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.smoothing import Smoothed
from tests.clipping.reference import (
    FunctionalModel,
    assert_matches_reference,
    assert_relative_error,
    clip_gradients,
    compute_per_sample_gradients,
    compute_row_losses,
    expect_exclusion_warning,
    get_device_type,
    get_flat_grad,
    sample_normal,
)


def build_network():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh()),
        *(nn.Conv2d(4, 96, 3, 2, 1), nn.BatchNorm2d(96).eval(), nn.Tanh()),
        *(nn.Flatten(), nn.LayerNorm(384), nn.Linear(384, 3)),
    )


def compute_losses(model, x, dtype=None):
    with torch.autocast(get_device_type(), dtype, enabled=dtype is not None):
        return F.cross_entropy(model(x), torch.arange(len(x)) % 3, reduction="none")


def sample_images(batch_size=6):
    return torch.randn(batch_size, 2, 4, 4)


def test_linear_model_matches_closed_form():
    """For the loss w·x, the gradient is x."""
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [0.0, 1.0], [0.0, 0.0], [6.0, 8.0], [2.0, 0.0]])
    stats = QuantileClipper(model, quantile=0.5).backward(model(x)[:, 0])
    torch.testing.assert_close(stats.norms, torch.tensor([5.0, 1, 0, 10, 2]))
    assert (stats.threshold, stats.nonfinite, stats.general) == (pytest.approx(2), (), ())
    torch.testing.assert_close(model.weight.grad, torch.tensor([[1.2 + 1.2 + 2, 1.6 + 1 + 1.6]]) / 5)


def test_zero_gradients_give_zero_threshold():
    model = nn.Linear(2, 1, bias=False)
    assert QuantileClipper(model).backward(model(torch.zeros(3, 2))[:, 0]).threshold == 0
    assert model.weight.grad.tolist() == [[0, 0]]


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
def test_dtypes_and_memory_formats(batch_size, memory_format, dtype, tolerance):
    model = build_network().to(memory_format=memory_format)
    x = sample_images(batch_size).to(memory_format=memory_format)
    assert assert_matches_reference(model, lambda: compute_losses(model, x, dtype), tolerance=tolerance).general == ()
    assert all((p.grad.dtype, p.grad.stride()) == (p.dtype, p.stride()) for p in model.parameters())


def test_bfloat16_parameters():
    model, x = build_network().bfloat16(), sample_images().bfloat16()
    expected = compute_per_sample_gradients(model, compute_losses(model, x)).float()
    assert_matches_reference(model, lambda: compute_losses(model, x), expected=expected, tolerance=3e-2)


def test_backward_disables_autocast():
    model, x = build_network(), sample_images()
    losses = compute_losses(model, x)
    expected = clip_gradients(compute_per_sample_gradients(model, losses), 0.9)[2]
    with torch.autocast(get_device_type(), torch.bfloat16):
        QuantileClipper(model).backward(losses)
    assert_relative_error(get_flat_grad(model), expected, 1e-5)


def test_large_linear_layer():
    model, x = nn.Linear(1024, 512), torch.randn(4, 16, 1024)
    assert_matches_reference(model, lambda: model(x).square().mean((1, 2)), tolerance=1e-4)


def test_gradient_accumulation_with_interleaved_forward_passes():
    model, total = build_network(), 0
    clipper = QuantileClipper(model, window_size=1)
    for batch_size, quantile in [(6, 0.5), (3, 1.0)]:
        clipper.quantile = quantile
        losses = compute_losses(model, sample_images(batch_size))
        total += clip_gradients(compute_per_sample_gradients(model, losses), quantile)[2]
        model(sample_images(5))
        with torch.inference_mode():
            model(sample_images(2))
        clipper.backward(losses)
    assert_relative_error(get_flat_grad(model), total, 1e-5)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.LBFGS])
def test_quantile_one_matches_standard_backward(optimizer):
    clipped, x = build_network().double(), sample_images().double()
    baseline = copy.deepcopy(clipped)
    for model, backward in [
        (clipped, QuantileClipper(clipped, 1).backward),
        (baseline, lambda losses: losses.mean().backward()),
    ]:

        def evaluate_loss(model=model, backward=backward):
            model.zero_grad()
            backward(losses := compute_losses(model, x))
            return losses.mean().item()

        optimizer(model.parameters(), lr=0.01).step(evaluate_loss)
    torch.testing.assert_close(clipped.state_dict(), baseline.state_dict(), rtol=1e-5, atol=1e-6)


def test_norms_exclude_loss_scale():
    model, x, scaler = build_network(), sample_images(), torch.amp.GradScaler(get_device_type(), init_scale=256)
    norms, threshold, mean = clip_gradients(compute_per_sample_gradients(model, compute_losses(model, x)), 0.9)
    stats = QuantileClipper(model, scaler=scaler).backward(compute_losses(model, x, torch.float16))
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_relative_error(stats.norms, norms, 1e-2)
    assert stats.threshold == pytest.approx(threshold, rel=1e-2)
    assert_relative_error(get_flat_grad(model), mean, 1e-2)


def test_overflow_in_one_sample_makes_scaler_skip_step():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler(get_device_type(), init_scale=1024)
    expected = copy.deepcopy(model.state_dict())
    with torch.autocast(get_device_type(), torch.float16):
        losses = model(torch.randn(3, 2)).float()[:, 0] * torch.tensor([1, 1e3, 1])
    assert QuantileClipper(model, scaler=scaler).backward(losses).nonfinite == (1,)
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert scaler.get_scale() == 512
    torch.testing.assert_close(model.state_dict(), expected)


MODEL_CASES = {
    "fast": (build_network, (2, 4, 4)),
    "prelu": (lambda: nn.Sequential(nn.Linear(3, 4), nn.PReLU(4), nn.Linear(4, 3)), (3,)),
    "lstm": (
        lambda: FunctionalModel(lambda self, x: self.rnn(x)[0][:, -1], rnn=nn.LSTM(2, 3, 2, batch_first=True)).float(),
        (4, 2),
    ),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), (3,)),
}


@pytest.mark.parametrize("use_scaler", [False, True])
@pytest.mark.parametrize("name", MODEL_CASES)
def test_sample_with_nan_input_is_excluded_and_reported(name, use_scaler, device):
    if (name, device) == ("lstm", "cuda"):
        pytest.skip("The NaN remains in cuDNN's opaque workspace, so all samples are excluded.")
    build_model, shape = MODEL_CASES[name]
    model, x = build_model(), torch.randn(6, *shape)
    norms, threshold, mean = clip_gradients(
        compute_per_sample_gradients(model, compute_losses(model, x))[[0, 1, 3, 4, 5]], 0.9
    )
    x[2] = math.nan
    clipper = QuantileClipper(model, scaler=torch.amp.GradScaler(get_device_type(), init_scale=4, enabled=use_scaler))
    with expect_exclusion_warning():
        stats = clipper.backward(compute_losses(model, x))
    assert stats.nonfinite == (2,)
    assert stats.threshold == pytest.approx(threshold, rel=1e-4)
    assert_relative_error(stats.norms[[0, 1, 3, 4, 5]], norms, 1e-4)
    assert_relative_error(get_flat_grad(model), mean * 5 / 6 * (4 if use_scaler else 1), 1e-4)
    assert x[2].isnan().all()


def test_finite_loss_with_infinite_gradient_is_excluded():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [0.0], [1.0]])
    nn.init.ones_(model.weight)
    with expect_exclusion_warning():
        assert QuantileClipper(model).backward(model(x)[:, 0].sqrt()).nonfinite == (1,)
    assert model.weight.grad.item() == pytest.approx(1 / 3)


def test_gradient_is_zero_if_all_samples_are_nonfinite():
    model = build_network()
    with expect_exclusion_warning():
        stats = QuantileClipper(model).backward(compute_losses(model, sample_images(3) * math.nan))
    assert stats.nonfinite == (0, 1, 2)
    assert not get_flat_grad(model).any()


class OpaqueScale(torch.autograd.Function):
    """Keeps its input outside the saved tensors, like the workspace of a cuDNN RNN."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x = x
        return x * weight

    @staticmethod
    def backward(ctx, output_grad):
        return None, (output_grad * ctx.x).sum(0)


def test_nan_in_opaque_saved_state_does_not_reach_grad():
    model = FunctionalModel(lambda self, x: OpaqueScale.apply(x, self.weight), weight=sample_normal(3))
    x = sample_normal(4, 3)
    x[2] = math.nan
    with expect_exclusion_warning():
        stats = QuantileClipper(model).backward(compute_row_losses(model(x)))
    assert stats.nonfinite == (0, 1, 2, 3)
    assert model.weight.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x / self.weight[0], "no grad sampler supports this use of DivBackward0"),
        (lambda self, x: x @ self.weight.exp(), "passes through ExpBackward0"),
        (lambda self, x: x @ self.weight @ self.weight.view(3, 3), "2 uses cannot be merged"),
    ],
)
def test_fallback_is_logged_once_with_its_cause(forward, cause, caplog):
    model = FunctionalModel(forward, weight=sample_normal(3, 3))
    clipper = QuantileClipper(model)
    with caplog.at_level(logging.DEBUG, logger="qstrong.clipping"):
        for _ in range(2):
            clipper.backward(compute_row_losses(model(sample_normal(4, 3))))
    (message,) = caplog.messages
    assert "'weight'" in message
    assert cause in message


def test_external_tensors_are_clipped_but_excluded_from_norms():
    model = nn.Linear(3, 2).double()
    x = sample_normal(5, 3).requires_grad_()
    temperature = sample_normal().requires_grad_()
    losses = compute_row_losses(model(x) * temperature)
    norms, threshold, _ = clip_gradients(compute_per_sample_gradients(model, losses), 0.5)
    expected = torch.autograd.grad(
        (losses * (threshold / norms).clamp(max=1)).mean(), [x, temperature], retain_graph=True
    )
    torch.testing.assert_close(QuantileClipper(model, 0.5).backward(losses).norms, norms)
    torch.testing.assert_close((x.grad, temperature.grad), expected)


def test_layer_replaced_after_clipper_creation():
    model = build_network()
    clipper = QuantileClipper(model)
    model[-1] = nn.Linear(384, 3)
    losses = compute_losses(model, sample_images())
    expected = compute_per_sample_gradients(model, losses).norm(dim=1)
    assert_relative_error(clipper.backward(losses).norms, expected, 1e-5)


def test_parameter_hooks_receive_clipped_gradient_once():
    model, hook_gradients = build_network(), []
    model[0].weight.register_hook(hook_gradients.append)
    QuantileClipper(model).backward(compute_losses(model, sample_images()))
    torch.testing.assert_close(hook_gradients, [model[0].weight.grad])


@pytest.mark.parametrize("name", MODEL_CASES)
def test_backward_frees_activations(name):
    build_model, shape = MODEL_CASES[name]
    model, x = build_model(), torch.randn(6, *shape)
    clipper, storage = QuantileClipper(model), weakref.ref(x.untyped_storage())
    gc.disable()  # In a training loop, memory that only the cycle collector frees accumulates like a leak.
    try:
        stats = clipper.backward(compute_losses(model, x))
        del x
        assert storage() is None
    finally:
        gc.enable()
    assert not stats.norms.requires_grad


def test_clipper_does_not_affect_serialization_or_certification():
    model, x, buffer = build_network().eval(), sample_images(), io.BytesIO()
    expected = Smoothed(model, sigma=0.1).certify(x, n=100, seed=0).radius
    clipper = QuantileClipper(model)
    clipper.backward(compute_losses(model, x))
    torch.save(copy.deepcopy(model), buffer)
    assert b"qstrong" not in buffer.getvalue()
    assert expected.max() > 0
    assert Smoothed(model, sigma=0.1).certify(x, n=100, seed=0).radius.tolist() == expected.tolist()


@pytest.mark.parametrize("build_losses", [lambda model: model(torch.randn(0, 3)).sum(1), lambda model: torch.empty(0)])
def test_empty_batch_changes_neither_gradient_nor_window(build_losses):
    model = nn.Linear(3, 2)
    clipper = QuantileClipper(model)
    stats = clipper.backward(build_losses(model))
    assert (stats.norms.shape, stats.nonfinite, stats.general, model.weight.grad) == ((0,), (), (), None)
    assert math.isnan(stats.threshold)
    clipper.backward(model(torch.randn(4, 3)).sum(1))
    expected = (get_flat_grad(model), clipper.state_dict())
    clipper.backward(build_losses(model))
    torch.testing.assert_close((get_flat_grad(model), clipper.state_dict()), expected, rtol=0, atol=0)


def test_scaler_can_step_after_empty_batch():
    model, scaler = build_network(), torch.amp.GradScaler(get_device_type())
    expected = copy.deepcopy(model.state_dict())
    QuantileClipper(model, scaler=scaler).backward(compute_losses(model, sample_images(0)))
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert not get_flat_grad(model).any()
    torch.testing.assert_close(model.state_dict(), expected)


def test_backward_after_remove_raises():
    model = build_network()
    with QuantileClipper(model) as clipper:
        pass
    with pytest.raises(InvalidParameterError, match="removed"):
        clipper.backward(compute_losses(model, sample_images()))


@pytest.mark.parametrize("quantile", [0, -0.1, 90, math.nan, "0.9", None])
def test_invalid_quantile_raises(quantile):
    with pytest.raises(InvalidParameterError, match="quantile must be"):
        QuantileClipper(build_network(), quantile)


class ReentrantFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.clone().requires_grad_()).backward(gradient)
        return x.grad, None


@pytest.mark.parametrize(
    ("build_losses", "error_type", "message"),
    [
        (lambda model, x: compute_losses(model, x).mean(), InvalidParameterError, 'reduction="none"'),
        (lambda model, x: model(x), InvalidParameterError, r"shape \(6, 3\)"),
        (lambda model, x: compute_losses(model, x).detach(), InvalidParameterError, "no autograd graph"),
        (lambda model, x: compute_losses(copy.deepcopy(model), x), InvalidParameterError, "do not depend"),
        (
            lambda model, x: checkpoint(model[1:], model[0](x), use_reentrant=True).sum(1),
            UnsupportedModelError,
            "use_reentrant=False",
        ),
        (
            lambda model, x: ReentrantFunction.apply(model[0](x), model[1:]).sum(1),
            UnsupportedModelError,
            "wrote to .grad",
        ),
    ],
)
def test_invalid_losses_raise(build_losses, error_type, message):
    model = build_network()
    with pytest.raises(error_type, match=message):
        QuantileClipper(model).backward(build_losses(model, sample_images()))
