"""The quantum head as it runs on a modeled device."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from qstrong.models.head import QuantumHead, QuantumOutput
from qstrong.quantum.device import DeviceNoise, measure_device_logits


@dataclass(frozen=True)
class DeviceReadout:
    """A `RandomReadout` that measures the ground state under `noise`. The gap is computed classically, and is exact."""

    noise: DeviceNoise

    def run_head(self, head: QuantumHead, features: Tensor, rng: np.random.Generator) -> QuantumOutput:
        observables = head.build_qubit_observables().detach()
        return head(features, lambda density: measure_device_logits(density, observables, self.noise, rng))

    def __str__(self) -> str:
        return str(self.noise)
