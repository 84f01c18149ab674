"""The fixed scales of an int8 classifier."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from qstrong.exceptions import InvalidParameterError
from qstrong.smoothing.backends.quantization import LayerRanges
from qstrong.smoothing.fingerprint import ModelFingerprint


@dataclass(frozen=True)
class Int8Scales:
    """The activation ranges that, with the weights, define an int8 base classifier. `Smoothed.quantize` measures them.

    Attributes:
        ranges: For each quantized layer, the minimum and maximum of its input, output and residual. The key is the
            noise level with `pass_sigma`, and otherwise None.
        max_sigma: The largest noise level that the ranges cover.
        fingerprint: Identifies the float32 model and the mask on which the ranges were measured.
        calibration_hashes: A hash of each calibration row, which may not be certified. `to_json` omits them.

    Examples:
        >>> import json
        >>> import torch
        >>> from qstrong.smoothing import Int8Scales, Smoothed
        >>> scales = Smoothed(torch.nn.Linear(2, 2), sigma=0.5).quantize(torch.rand(50, 2)).scales
        >>> Int8Scales.from_json(json.loads(json.dumps(scales.to_json()))) == scales
        True
    """

    ranges: dict[float | None, tuple[LayerRanges, ...]]
    max_sigma: float
    fingerprint: ModelFingerprint = field(repr=False)
    calibration_hashes: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    def __post_init__(self) -> None:
        layers = [layer for level_ranges in self.ranges.values() for layer in level_ranges]
        is_valid = all(
            -math.inf < minimum <= 0 <= maximum < math.inf
            for layer in layers
            for minimum, maximum in itertools.batched(layer, 2, strict=True)
        )
        if not (is_valid and layers and all(self.ranges.values())):
            raise InvalidParameterError("int8 scales need one or more layers, whose ranges are finite and include 0.")

    def to_json(self) -> dict[str, Any]:
        """Return the scales as lists, dicts and numbers. The keys are part of the format of saved models."""
        weights_hash, mask_hash, input_shape, probe_logits = self.fingerprint
        return {
            "levels": [
                {"sigma": sigma, "ranges": list(map(list, ranges)), "probe": probe_logits[sigma]}
                for sigma, ranges in self.ranges.items()
            ],
            "max_sigma": self.max_sigma,
            "weights": weights_hash,
            "mask": mask_hash,
            "input_shape": list(input_shape),
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Int8Scales:
        """Return the scales for which `to_json` returned `fields`."""
        levels = {level["sigma"]: level for level in fields["levels"]}
        ranges = {
            sigma: tuple(LayerRanges(*map(float, layer)) for layer in level["ranges"])
            for sigma, level in levels.items()
        }
        probe_logits = {sigma: level["probe"] for sigma, level in levels.items()}
        fingerprint = ModelFingerprint(fields["weights"], fields["mask"], tuple(fields["input_shape"]), probe_logits)
        return Int8Scales(ranges, float(fields["max_sigma"]), fingerprint)
