"""Simulated device noise: on the parameters of any module, and on the state and measurement of the quantum head."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from qstrong.evaluation.context import EvaluationContext, compute_true_fraction
from qstrong.models import QStrongNetwork
from qstrong.models.device_readout import DeviceReadout
from qstrong.quantum import DeviceNoise
from qstrong.smoothing import Smoothed
from qstrong.smoothing.outputs import predict_class_indices, read_gap

# The relative parameter noise under which logit drift is measured.
DRIFT_NOISE = 0.01
# Independent draws of each stochastic noise model.
_DRAWS = 8
_PARAMETER_NOISE_SCALES = (0.03, 0.1, 0.3)
_ERROR_PROBABILITIES = (0.01, 0.1, 0.3)
_SHOT_COUNTS = (100, 10, 1)


def evaluate_device_noise(context: EvaluationContext, rng: np.random.Generator) -> pd.DataFrame:
    """Return the base classifier's accuracy under each noise model, and the fraction of predictions that change."""
    noiseless_logits = context.compute_logits(context.inputs)
    noiseless_predictions, records = predict_class_indices(noiseless_logits), []
    for name, logits in [("none", noiseless_logits[None]), *generate_noisy_logits(context, rng)]:
        predictions = predict_class_indices(logits.flatten(0, 1)).view(len(logits), -1)
        records.append(
            {
                "noise": name,
                "accuracy": compute_true_fraction(predictions == context.labels),
                "changed": compute_true_fraction(predictions != noiseless_predictions),
            }
        )
    return pd.DataFrame(records)


def generate_noisy_logits(context: EvaluationContext, rng: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    """Yield each noise model's name and the logits under it, with shape (draws, inputs, classes)."""
    for noise_scale in _PARAMETER_NOISE_SCALES:
        yield f"parameter noise, {noise_scale:.0%}", _sample_logits_with_parameter_noise(context, noise_scale)
    network = context.smoothed.model
    if not isinstance(network, QStrongNetwork):
        return
    with context.use_base_classifier():
        features = torch.cat([network.compute_features(batch) for batch in context.inputs.split(context.batch_size)])
    devices = {f"depolarising, p = {p}": DeviceNoise(depolarizing=p) for p in _ERROR_PROBABILITIES}
    devices |= {f"dephasing, p = {p}": DeviceNoise(dephasing=p) for p in _ERROR_PROBABILITIES}
    devices |= {f"readout error, p = {p}": DeviceNoise(readout_error=p) for p in _ERROR_PROBABILITIES}
    devices |= {f"shots per class, {count}": DeviceNoise(shots=count) for count in _SHOT_COUNTS}
    for name, noise in devices.items():
        draw_count = _DRAWS if noise.shots else 1
        with torch.no_grad():
            logits = DeviceReadout(noise).run_head(network.head, features.repeat(draw_count, 1), rng).logits
        yield name, logits.unflatten(0, (draw_count, -1))


def measure_gap_and_drift(context: EvaluationContext) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's gap, and the mean ℓ₂ change of its logits under parameter noise of scale `DRIFT_NOISE`."""
    with context.use_base_classifier() as base_classifier:
        batches = context.inputs.split(context.batch_size)
        gaps = [read_gap(base_classifier(batch), len(batch), context.smoothed.gap) for batch in batches]
    noisy_logits = _sample_logits_with_parameter_noise(context, DRIFT_NOISE)
    drift = (noisy_logits - context.compute_logits(context.inputs)).norm(dim=2).mean(0)
    return torch.cat(gaps).cpu().double().numpy(), drift.cpu().double().numpy()


def _sample_logits_with_parameter_noise(context: EvaluationContext, noise_scale: float) -> Tensor:
    """Return logits (draws, inputs, classes), adding Gaussian noise of `noise_scale` times each parameter's RMS."""
    model = context.smoothed.model
    assert isinstance(model, nn.Module)
    noisy_model, logits = copy.deepcopy(model), []
    noisy_smoothed = Smoothed(noisy_model, context.smoothed.schedule, pass_sigma=context.smoothed.pass_sigma)
    noisy_context = replace(context, smoothed=noisy_smoothed)
    for _ in range(_DRAWS):
        for noisy_parameter, parameter in zip(noisy_model.parameters(), model.parameters(), strict=True):
            values = parameter.detach()
            noisy_parameter.data = values + noise_scale * values.square().mean().sqrt() * torch.randn_like(values)
        logits.append(noisy_context.compute_logits(context.inputs))
    return torch.stack(logits)
