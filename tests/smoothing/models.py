"""Base classifiers for tests, including some whose smoothed classifier has a closed form."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binom, norm
from torch import nn

SHAPE = (3, 8, 8)
needs_int8 = pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="needs x86-64")


def build_linear_model(weight, bias=0.0):
    """Return a layer that predicts class 1 where weight·x + bias > 0."""
    layer = nn.Linear(len(weight), 2)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([[0.0] * len(weight), list(weight)]))
        layer.bias.copy_(torch.tensor([0.0, bias]))
    return layer


class ShiftedBoundaryModel(nn.Module):
    """Takes the noise level, and predicts class 1 where x > 4σ."""

    def __init__(self):
        super().__init__()
        self.linear_layer = build_linear_model([1.0])

    def forward(self, x, sigma):
        return self.linear_layer(x - 4 * sigma)


@dataclass
class PiecewiseConstantModel:
    """A 1-D classifier with one class and one gap on each interval between `edges`."""

    edges: np.ndarray
    classes: np.ndarray
    gaps: np.ndarray
    class_count: int = 3

    def __call__(self, x):
        interval = torch.bucketize(x[:, 0].double().contiguous(), x.new_tensor(self.edges, dtype=torch.float64))
        logits = nn.functional.one_hot(torch.tensor(self.classes, device=x.device)[interval], self.class_count).float()
        return SimpleNamespace(logits=logits, gap=torch.tensor(self.gaps, device=x.device)[interval])

    def compute_probabilities(self, x, sigma, passes_gate=True):
        """Return the exact probability that a noise sample passes the gate and has each class: (points, classes)."""
        mass = np.diff(norm.cdf((np.r_[-np.inf, self.edges, np.inf] - np.asarray(x)[:, None]) / sigma))
        return (mass * passes_gate) @ np.eye(self.class_count)[self.classes]

    def predict_smoothed(self, x, schedule):
        """Return the exact prediction of the smoothed classifier, from its definition."""
        return predict_cascade(dict.fromkeys(schedule.levels, self), schedule, x)


def predict_cascade(models_by_sigma, schedule, x):
    """Return the exact prediction of the smoothed classifier with one `PiecewiseConstantModel` per noise level."""
    prediction = models_by_sigma[schedule.levels[-1]].compute_probabilities(x, schedule.levels[-1]).argmax(1)
    for sigma, threshold in reversed(list(zip(schedule.levels[:-1], schedule.thresholds, strict=True))):
        model = models_by_sigma[sigma]
        probabilities = model.compute_probabilities(x, sigma, schedule.kappa * model.gaps**-schedule.beta >= sigma)
        prediction = np.where(probabilities.max(1) > threshold, probabilities.argmax(1), prediction)
    return prediction


def draw_piecewise_constant_model(rng):
    return PiecewiseConstantModel(np.sort(rng.uniform(-3, 3, 6)), rng.integers(3, size=7), rng.lognormal(0, 1, 7))


def build_model_with_probabilities(probabilities):
    """Return a model whose class c has probability `probabilities[c]` at x = 0 and σ = 1."""
    edges, class_count = norm.ppf(np.cumsum(probabilities)[:-1]), len(probabilities)
    return PiecewiseConstantModel(edges, np.arange(class_count), np.ones(class_count), class_count)


def has_counterexample(predict, x, label, radius):
    """Return whether `predict` differs from `label` at a grid point within `radius` of `x`."""
    return bool((predict(x + radius * np.linspace(-1, 1, 801)[1:-1]) != label).any())


def is_within_rate(event_count, trial_count, rate):
    """Return whether a one-sided binomial test at level 10⁻⁶ accepts that the event probability is at most `rate`."""
    return event_count <= binom.isf(1e-6, trial_count, rate)


class RecordingModel(nn.Module):
    """Predicts the sign of the first feature, and records every input batch."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, x):
        self.batches.append(x.to("cpu", copy=True))
        first_feature = x.flatten(1)[:, 0]
        return torch.stack([-first_feature, first_feature], 1)

    def record_samples(self, call):
        """Return the noise samples of a repeated `call` on one input, without the four of the equivalence check."""
        call()
        self.batches.clear()
        call()
        return torch.cat(self.batches)[4:]


class CustomForwardModel(nn.Module):
    """Layers for inputs of `SHAPE`, whose forward pass is `function(module, x)`."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Linear(192, 4)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def randomize_batch_norm(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight.data, module.bias.data):
                tensor.uniform_(0.2, 1.0)
            module.bias.data.sub_(0.6)
    return model


NAN_SOURCES = ("bias", "input statistics", "folded statistics", "negative variance", "zero divisor")


def build_nan_model(source):
    """Return a model of 4 features whose logits are NaN because of `source`, which precedes a ReLU."""
    layers = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    model = CustomForwardModel(lambda module, x: module.layers(x * module.scale / module.scale))
    model.layers, model.scale = layers, nn.Buffer(torch.ones(4))
    tensor, value = {
        "bias": (layers[1].bias.data, torch.nan),
        "input statistics": (layers[0].running_var, torch.nan),
        "folded statistics": (layers[2].running_mean, torch.nan),
        "negative variance": (layers[0].running_var, -1),
        "zero divisor": (model.scale, 0),
    }[source]
    tensor[0] = value
    return model.eval()
