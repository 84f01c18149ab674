"""A model of a quantum device, and the logits that it measures."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from qstrong.exceptions import InvalidParameterError
from qstrong.quantum import channels
from qstrong.quantum.hermitian import unpack_hermitian
from qstrong.quantum.padding import pad_states
from qstrong.utils.validation import check_integer

_PROBABILITIES_PER_CHUNK = 2**20
# Beyond these error probabilities, a channel inverts the state instead of erasing it.
_MAX_ERROR_PROBABILITIES = {"depolarizing": 0.75, "dephasing": 0.5, "readout_error": 0.5}


@dataclass(frozen=True)
class DeviceNoise:
    """The noise of a modeled quantum device that measures the quantum head's ground state.

    Both channels act once on each qubit of the prepared state. Each class's observable is then measured in its
    eigenbasis, and its logit is the mean outcome.

    Attributes:
        depolarizing: The probability p of ρ → (1 − p)ρ + p(XρX + YρY + ZρZ)/3, up to 0.75. Qiskit Aer's λ is 4p/3.
        dephasing: The probability p of ρ → (1 − p)ρ + pZρZ, up to 0.5.
        readout_error: The probability that a measured bit is flipped, up to 0.5. The bits encode the rank of the
            outcome among the observable's eigenvalues.
        shots: The number of measurements per class and noise sample. None gives the exact expectation values.

    Examples:
        >>> from qstrong import DeviceNoise
        >>> print(DeviceNoise(depolarizing=0.01, readout_error=0.02, shots=1000))
        DeviceNoise(depolarizing=0.01, dephasing=0.0, readout_error=0.02, shots=1000)
    """

    depolarizing: float = 0.0
    dephasing: float = 0.0
    readout_error: float = 0.0
    shots: int | None = None

    def __post_init__(self) -> None:
        # Built-in number types give equal devices the same description, and are JSON serializable.
        for name, maximum in _MAX_ERROR_PROBABILITIES.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= maximum):
                raise InvalidParameterError(f"{name} must be a probability from 0 to {maximum}, not {value!r}.")
            object.__setattr__(self, name, float(value))
        if self.shots is not None:
            check_integer("shots", self.shots)
            object.__setattr__(self, "shots", int(self.shots))


def measure_device_logits(density: Tensor, observables: Tensor, noise: DeviceNoise, rng: np.random.Generator) -> Tensor:
    """Return the logits (B, C) that a device with `noise` measures for the packed density matrices `density` (B, K, K).

    `observables` (C, N, N) are complex and padded. Every row has its own shots, and a non-finite row gives NaN. The
    computation is in float64 on the CPU, so the eigenbases do not depend on the accelerator.
    """
    dimension = density.shape[-1]
    # Outcome probabilities are linear in the state, so apply the channels to a basis instead of to every row.
    basis = pad_states(unpack_hermitian(torch.eye(dimension**2, dtype=torch.float64).view(-1, dimension, dimension)))
    basis = channels.apply_depolarizing_channel(basis, noise.depolarizing)
    basis = channels.apply_dephasing_channel(basis, noise.dephasing)
    outcomes, weights = channels.measure_observables(basis, observables.cpu().to(basis.dtype), noise.readout_error)

    def measure_rows(rows: Tensor) -> Tensor:
        is_finite = rows.isfinite().all(1, keepdim=True)
        frequencies = torch.tensordot(rows.where(is_finite, 0), weights, 1)
        if noise.shots is not None:
            frequencies = channels.sample_frequencies(frequencies, noise.shots, rng)
        return torch.linalg.vecdot(frequencies, outcomes).where(is_finite, torch.nan)

    chunks = density.flatten(1).cpu().double().split(max(1, _PROBABILITIES_PER_CHUNK // outcomes.numel()))
    return torch.cat([measure_rows(chunk) for chunk in chunks]).to(density)
