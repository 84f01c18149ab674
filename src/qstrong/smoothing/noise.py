"""Standard normal float32 noise, drawn from a stream that never reuses a value."""

import functools
import hashlib
import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from qstrong.smoothing.device_policy import create_generator
from qstrong.utils.validation import check_integer

_HASH_CHUNK_VALUES = 2**22


class NoisePurpose(IntEnum):
    """The spawn key of a stream. One seed gives an independent stream for each purpose."""

    CERTIFICATION = 0
    CALIBRATION = 1
    VALIDATION = 2
    QUANTIZATION = 3


class NoiseStream:
    """A source of Gaussian noise. If `seed` is None it uses operating system entropy, which no global seed affects."""

    def __init__(self, seed: int | None, purpose: NoisePurpose, device: torch.device) -> None:
        if seed is not None:
            check_integer("seed", seed, minimum=0)
        self._entropy = np.random.SeedSequence(seed, spawn_key=(purpose,))
        self._generator = create_generator(self._entropy, device)

    @functools.cached_property
    def readout_rng(self) -> np.random.Generator:
        """The generator of a `RandomReadout`. It is independent of the Gaussian noise."""
        return np.random.default_rng(self._entropy.spawn(1)[0])

    def draw_normal(self, shape: tuple[int, ...]) -> Tensor:
        """Return the next standard normal values of the stream, as a float32 tensor of `shape`."""
        if isinstance(self._generator, torch.Generator):
            return torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)
        value_count = math.prod(shape)
        random_integers = torch.from_numpy(self._generator.random_raw((value_count + 1) // 2).view(np.int32))
        return apply_box_muller(random_integers.view(2, -1)).view(-1)[:value_count].view(shape)


def derive_seed(seed: int | None, inputs: Tensor) -> int | None:
    """Combine `seed` with a hash of `inputs`, so that calls with one seed and different inputs are independent."""
    if seed is None:
        return None
    check_integer("seed", seed, minimum=0)
    digest = hashlib.sha256(f"{seed}:{tuple(inputs.shape)}".encode())
    for chunk in inputs.split(max(1, _HASH_CHUNK_VALUES // inputs[0].numel())):
        digest.update(chunk.float().cpu().numpy().tobytes())
    return int.from_bytes(digest.digest())


def apply_box_muller(random_integers: Tensor) -> Tensor:
    """Transform uniform int32 values of shape (2, N) into independent standard normals, of magnitude up to 6.66."""
    pairs = random_integers.to(torch.float32)
    magnitude, angle = pairs
    # For an integer w, |w + ½| / 2³¹ is uniform on (0, 1]. It is exact near 0, which determines the tails.
    magnitude.add_(0.5).abs_().mul_(2.0**-31).log_().mul_(-2).sqrt_()
    angle.mul_(math.pi * 2.0**-31)
    cosine = angle.cos()
    angle.sin_().mul_(magnitude)
    magnitude.mul_(cosine)
    return pairs
