"""Running a trained network: directly as the base classifier, or under randomized smoothing."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qstrong.config import Precision
from qstrong.data import Preprocessor, sample_by_class
from qstrong.models import QStrongNetwork, QuantumOutput
from qstrong.models.device_readout import DeviceReadout
from qstrong.quantum import DeviceNoise
from qstrong.smoothing import GapSchedule, Smoothed
from qstrong.smoothing.classifier import get_readout, replace_readout
from qstrong.smoothing.int8_calibration import MAX_CALIBRATION_ROW_COUNT
from qstrong.smoothing.outputs import GapName
from qstrong.training import TrainingData
from qstrong.utils.devices import translate_allocation_errors

_ELEMENTS_PER_BATCH = 2**18


def compute_network_outputs(network: QStrongNetwork, encoded_inputs: Any) -> QuantumOutput:
    """Return the base classifier's logits and gaps for `encoded_inputs`, without noise, on the CPU."""
    if network.architecture.is_fully_connected:
        # For an MLP float64 is cheap, and makes a row's probabilities independent of its batch in the last digits.
        # It runs on the CPU because MPS has no float64.
        network = copy.deepcopy(network).cpu().double()
    parameter = next(network.head.parameters())
    batch_size = min(max(16, _ELEMENTS_PER_BATCH // math.prod(encoded_inputs.shape[1:])), 8192)
    batches = (
        torch.tensor(encoded_inputs[start : start + batch_size], dtype=parameter.dtype)
        for start in range(0, len(encoded_inputs), batch_size)
    )
    with torch.no_grad(), translate_allocation_errors():
        outputs = [network(batch.to(parameter.device))[:2] for batch in batches]
    logits, gap = (torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True))
    return QuantumOutput(logits, gap)


def build_smoothed_classifier(
    network: QStrongNetwork, preprocessor: Preprocessor, schedule: GapSchedule, precision: Precision, gap: GapName
) -> Smoothed:
    """Return the smoothed classifier of `network`, on its device, with noise on the perturbable features only.

    For "int8" it is in float32, until the caller quantizes it.
    """
    precision = "float32" if precision == "int8" else precision
    device, mask = next(network.parameters()).device, preprocessor.perturbation_mask
    return Smoothed(
        network, schedule, pass_sigma=network.reads_sigma, precision=precision, device=device, gap=gap, mask=mask
    )


def replace_device_noise(smoothed: Smoothed, noise: DeviceNoise | None) -> Smoothed:
    """Return the smoothed classifier of a `QStrongNetwork` on the device with `noise`, or on none."""
    return replace_readout(smoothed, None if noise is None else DeviceReadout(noise))


def get_device_noise(smoothed: Smoothed) -> DeviceNoise | None:
    readout = get_readout(smoothed)
    return readout.noise if isinstance(readout, DeviceReadout) else None


def quantize_classifier(smoothed: Smoothed, data: TrainingData, seed: int) -> Smoothed:
    """Return `smoothed` in int8, with scales from a sample of the training rows that includes the rare classes."""
    indices, _ = sample_by_class(data.labels, MAX_CALIBRATION_ROW_COUNT, np.random.default_rng([seed, 3]))
    scales = smoothed.quantize(data.inputs[indices]).scales
    assert scales is not None
    # The scales are fixed at `fit`, like the weights, so the training rows may be certified.
    return smoothed.with_scales(replace(scales, calibration_hashes=frozenset()))
