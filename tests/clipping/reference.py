"""The reference implementation of per-sample clipping, with one backward pass per sample, and test helpers."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from qstrong.clipping import QuantileClipper


class FunctionalModel(nn.Module):
    """A float64 model from a function `forward(self, x)` and named layers or parameters."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, attribute in attributes.items():
            setattr(self, name, nn.Parameter(attribute) if isinstance(attribute, torch.Tensor) else attribute)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def get_device_type():
    return torch.get_default_device().type


def expect_exclusion_warning():
    """The clipper warns only on a CPU, where reading the norms needs no synchronization."""
    return pytest.warns(RuntimeWarning, match="excluded") if get_device_type() == "cpu" else nullcontext()


def sample_normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def compute_row_losses(outputs):
    """Return one loss per row, with a different gradient for each element."""
    outputs = outputs.reshape(len(outputs), -1)
    return (outputs + torch.arange(outputs.shape[1])).sin().sum(1)


def get_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def flatten_gradients(gradients):
    return torch.cat([gradient.to_dense().flatten() for gradient in gradients])


def compute_per_sample_gradients(model, losses):
    """Return the flattened gradient of each loss, of shape (batch, parameters)."""
    return torch.stack(
        [
            flatten_gradients(
                torch.autograd.grad(loss, get_trainable_parameters(model), retain_graph=True, materialize_grads=True)
            )
            for loss in losses
        ]
    )


def compute_batch_norm_per_sample_gradients(model, inputs, sample_indices, compute_losses):
    """Return the per-sample gradients of a Sequential with BatchNorm, from one copy of the parameters per sample."""
    samples = range(int(sample_indices.max()) + 1)
    replicas = [{name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()} for _ in samples]
    rows = inputs
    for prefix, layer in model.named_children():
        layer_parameters = [
            {name: replica[f"{prefix}.{name}"] for name, _ in layer.named_parameters()} for replica in replicas
        ]
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            rows = nn.functional.batch_norm(rows, None, None, training=True)
            shape = (-1, *[1] * (rows.ndim - 2))
            outputs = [
                row * layer_parameters[i]["weight"].view(shape) + layer_parameters[i]["bias"].view(shape)
                for row, i in zip(rows, sample_indices, strict=True)
            ]
        else:
            outputs = [
                torch.func.functional_call(layer, layer_parameters[i], row[None])[0]
                for row, i in zip(rows, sample_indices, strict=True)
            ]
        rows = torch.stack(outputs)
    compute_losses(rows).sum().backward()
    return torch.stack([flatten_gradients(parameter.grad for parameter in replica.values()) for replica in replicas])


def clip_gradients(gradients, quantile):
    """Return the norms, the threshold and the mean clipped gradient."""
    norms = torch.linalg.vector_norm(gradients, dim=1)
    threshold = norms.quantile(quantile).item()
    return norms, threshold, (gradients * torch.where(norms > threshold, threshold / norms, 1)[:, None]).mean(0)


def get_flat_grad(model):
    return flatten_gradients(torch.zeros_like(p) if p.grad is None else p.grad for p in get_trainable_parameters(model))


def assert_relative_error(actual, expected, tolerance):
    assert torch.linalg.vector_norm(actual - expected) <= tolerance * torch.linalg.vector_norm(expected)


def compute_weighted_loss_gradient(model, losses, norms, threshold):
    """Return the gradient of the mean of `losses`, each multiplied by its constant clip factor."""
    weighted_loss = (losses * torch.where(norms > threshold, threshold / norms, 1)).mean()
    return flatten_gradients(torch.autograd.grad(weighted_loss, get_trainable_parameters(model), retain_graph=True))


def assert_matches_reference(model, compute_losses, *, expected=None, tolerance=1e-9, quantile=0.6):
    """Clip `compute_losses()` and compare the norms, threshold and gradient with the reference."""
    model.zero_grad()
    with QuantileClipper(model, quantile) as clipper:
        losses = compute_losses()
        norms, threshold, mean = clip_gradients(
            compute_per_sample_gradients(model, losses) if expected is None else expected, quantile
        )
        stats = clipper.backward(losses)
    assert norms.max() > 0
    torch.testing.assert_close(stats.norms.to(norms.dtype), norms, rtol=tolerance, atol=tolerance * float(norms.mean()))
    assert abs(stats.threshold - threshold) <= tolerance * threshold
    assert_relative_error(get_flat_grad(model), mean, tolerance)
    return stats
