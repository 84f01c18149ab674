"""Every fallback keeps the predictions correct, and is logged with its cause."""

import logging
import threading

import pytest
import torch
from torch import nn

from qstrong import Smoothed
from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends import EagerBackend, FusedBackend
from qstrong.smoothing.backends.fusion import fuse_if_equivalent
from tests.smoothing.models import CustomForwardModel, build_linear_model

X = torch.tensor([[0.0], [6.0]])
pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def _capture_logs(caplog):
    caplog.set_level(logging.DEBUG, "qstrong.smoothing")


def build_threshold_model(forward=lambda module, x: module.fc(x)):
    """Return a model whose layer `fc` predicts class 1 where x > 4."""
    model = CustomForwardModel(forward).eval()
    model.fc = build_linear_model([1.0], -4.0)
    return model


def build_uncopyable_model():
    model = build_threshold_model()
    model.lock = threading.Lock()
    return model


def build_mistraced_model():
    """Return a model that clamps its input to [−3, 3], except in its traced graph, where `x` is a proxy."""
    return build_threshold_model(lambda module, x: module.fc(x.clamp(-3, 3) if isinstance(x, torch.Tensor) else x))


def get_backend(smoothed):
    return smoothed._prepared_model.get_backend(0.5)


def test_nothing_is_logged_without_a_fallback(caplog):
    smoothed = Smoothed(build_threshold_model(), 0.5)
    assert smoothed.predict(X, seed=0).tolist() == [0, 1]
    assert isinstance(get_backend(smoothed), FusedBackend)
    assert caplog.messages == []


def test_tracing_failure_is_logged_for_the_model_and_its_submodules(caplog):
    inner_model = build_threshold_model(lambda module, x: module.fc(x) if x.sum() == x.sum() else None)
    smoothed = Smoothed(nn.Sequential(inner_model), 0.5)
    assert smoothed.predict(X, seed=0).tolist() == [0, 1]
    assert isinstance(get_backend(smoothed), FusedBackend)
    assert [(record.levelname, record.message.split(";")[0]) for record in caplog.records] == [
        ("INFO", "Tracing Sequential failed"),
        ("DEBUG", "Tracing CustomForwardModel failed"),
    ]
    assert all("control flow" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("build_model", "cause"),
    [
        (lambda: lambda x: torch.cat([4 - x, x - 4], 1), "needs a torch module, not a function"),
        (lambda: build_threshold_model().double(), "not a torch.float64"),
        (lambda: CustomForwardModel(lambda module, x: torch.cat([4 - x, x - 4], 1)), "no layer to fuse"),
    ],
)
def test_unsupported_model_is_logged(build_model, cause, caplog):
    smoothed = Smoothed(build_model(), 0.5)
    assert smoothed.predict(X, seed=0).tolist() == [0, 1]
    assert isinstance(get_backend(smoothed), EagerBackend)
    (message,) = caplog.messages
    assert "fused backend is unavailable" in message and cause in message


def test_copy_failure_is_logged(caplog):
    smoothed = Smoothed(build_uncopyable_model(), 0.5, device="cpu")
    assert smoothed.predict(X, seed=0).tolist() == [0, 1]
    assert isinstance(get_backend(smoothed), EagerBackend)
    assert "_thread.lock" in caplog.text


def test_failure_of_a_bfloat16_kernel_is_logged(caplog, monkeypatch):
    def forward(layer, x):
        if layer.dtype == torch.bfloat16:
            raise RuntimeError("No bfloat16 kernel.")
        return nn.functional.linear(x, layer.weight, layer.bias)

    monkeypatch.setattr("qstrong.smoothing.backends.fused_layers.FusedLinear.forward", forward)
    smoothed = Smoothed(build_threshold_model(), 0.5, precision="bfloat16")
    assert smoothed.predict(X, seed=0).tolist() == [0, 1]
    assert isinstance(get_backend(smoothed), EagerBackend)
    assert "No bfloat16 kernel." in caplog.text


@pytest.mark.parametrize(("inputs", "location"), [(X.flip(0), "the first input"), (X, "a group of 2 inputs")])
def test_failed_equivalence_check_is_logged(inputs, location, caplog):
    smoothed = Smoothed(build_mistraced_model(), 0.5)
    assert smoothed.predict(inputs, seed=0).tolist() == [0, 0]
    assert isinstance(get_backend(smoothed), EagerBackend)
    (message,) = caplog.messages
    assert f"fused backend failed the equivalence check on {location}" in message


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"backend": "fused"}])
@pytest.mark.parametrize("inputs", [X.flip(0), X])
def test_certified_inputs_cannot_change_a_16_bit_or_requested_backend(inputs, options):
    with pytest.raises(UnsupportedModelError, match="fused backend failed the equivalence check"):
        Smoothed(build_mistraced_model(), 0.5, **options).predict(inputs)
    smoothed = Smoothed(build_mistraced_model(), 0.5, **{**options, "backend": "eager"})
    assert smoothed.predict(inputs, seed=0).tolist() == [0, 0]


def test_requested_backend_raises_if_unavailable():
    with pytest.raises(UnsupportedModelError, match=r"fused backend cannot run this model.*_thread.lock"):
        Smoothed(build_uncopyable_model(), 0.5, backend="fused", device="cpu").predict(X)


def test_out_of_memory_retry_is_logged(caplog):
    def model(x):
        if len(x) > 50:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")
        return torch.cat([4 - x, x - 4], 1)

    assert Smoothed(model, 0.5, batch_size=100).predict(X, seed=0).tolist() == [0, 1]
    assert "Batch size 100 ran out of memory; retrying with 50: OutOfMemoryError('Tried to allocate" in caplog.text


@pytest.mark.parametrize(
    ("build_model", "cause"),
    [(build_uncopyable_model, "_thread.lock"), (build_mistraced_model, "equivalence check with relative error")],
)
def test_feature_extraction_fallback_is_logged(build_model, cause, caplog):
    model = build_model()
    with torch.no_grad():
        assert fuse_if_equivalent(model, X) is model
    assert cause in caplog.text


def test_feature_extraction_uses_an_equivalent_fused_model():
    model = build_threshold_model()
    with torch.no_grad():
        forward = fuse_if_equivalent(model, X)
        torch.testing.assert_close(forward(X), model(X))
    assert forward is not model
