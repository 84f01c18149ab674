"""A step on an accelerator reads no tensor value on the host. The meta device has no values, so a read raises."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qstrong.clipping import QuantileClipper, batch_layout, tensor_ops
from qstrong.models.backbones import conv4
from tests.clipping.reference import compute_row_losses, get_flat_grad
from tests.clipping.test_clipper import build_network
from tests.clipping.test_models import build_tied_model

MODEL_CASES = {
    "group norm": (build_network, lambda: torch.randn(8, 2, 4, 4)),
    "batch norm": (lambda: conv4((1, 8, 8), 3), lambda: torch.randn(8, 1, 8, 8)),
    "transformer": (
        lambda: nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)),
        lambda: torch.randint(9, (8, 5)),
    ),
    "tied": (build_tied_model, lambda: torch.randint(5, (8, 4))),
}


class ForbidTransfers(TorchDispatchMode):
    """A copy from the host waits for the device too."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [value for value in tree_leaves((args, result)) if isinstance(value, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.ndim and tensor.numel()}) <= 1, function
        return result


@pytest.mark.parametrize("use_scaler", [False, True])
@pytest.mark.parametrize("name", MODEL_CASES)
def test_step_reads_no_values(name, use_scaler):
    build_model, sample_inputs = MODEL_CASES[name]
    model, x = build_model().to("meta"), sample_inputs().to("meta")
    clipper = QuantileClipper(model, scaler=torch.amp.GradScaler("cpu", enabled=use_scaler))
    for _ in range(2):
        logits = model(x).flatten(1)
        losses = F.cross_entropy(logits, logits.argmin(1), reduction="none")
        with ForbidTransfers():
            stats = clipper.backward(losses)
    assert stats.threshold_tensor.is_meta
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:Samples with an infinite")
@pytest.mark.parametrize("loss_weight", [1, math.nan])
@pytest.mark.parametrize("name", MODEL_CASES)
def test_unconditional_masking_gives_the_same_gradient(name, loss_weight, monkeypatch):
    build_model, sample_inputs = MODEL_CASES[name]
    model, x, gradients = build_model(), sample_inputs(), []
    for is_on_host in [True, False]:
        for module in (tensor_ops, batch_layout):
            monkeypatch.setattr(module, "is_on_host", lambda tensor, result=is_on_host: result)
        model.zero_grad()
        QuantileClipper(model).backward(compute_row_losses(model(x)) * torch.tensor([loss_weight, *[1] * 7]))
        gradients.append(get_flat_grad(model))
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)
