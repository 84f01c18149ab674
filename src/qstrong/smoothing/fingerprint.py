"""Identifying a model: its tensors by a hash, and its code and other state by its output on fixed noise."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qstrong.smoothing.device_policy import get_rounding_tolerance
from qstrong.smoothing.model_state import Model
from qstrong.smoothing.model_validation import ScoreComparator, translate_forward_errors
from qstrong.smoothing.noise import NoisePurpose, NoiseStream
from qstrong.smoothing.outputs import Scores, read_logits
from qstrong.smoothing.sigma_argument import bind_sigma

_CPU = torch.device("cpu")
# Probe noise ranges from σ to this multiple of σ.
_MAX_PROBE_SCALE = 16
_PROBE_SAMPLE_COUNT = 8

type ProbeLogits = list[list[float]]


class ModelFingerprint(NamedTuple):
    """Identifies a float32 module on the CPU and its perturbation mask. It holds no data.

    The keys of `probe_logits` are the model's second argument, or None if it takes none.
    """

    weights_hash: str
    mask_hash: str
    input_shape: tuple[int, ...]
    probe_logits: dict[float | None, ProbeLogits]

    def describe_difference(self, other: ModelFingerprint) -> str | None:
        """Return how `other` differs at its noise levels, or None if only by the rounding of another CPU."""
        if other.weights_hash != self.weights_hash:
            return "other weights or buffers"
        if other.mask_hash != self.mask_hash:
            return "another mask"
        for argument, logits in other.probe_logits.items():
            actual, expected = _convert_to_scores(logits), _convert_to_scores(self.probe_logits[argument])
            if not ScoreComparator(expected).are_close(actual, expected, get_rounding_tolerance(torch.float32, _CPU)):
                return "other outputs, from a change to its code or attributes"
        return None


def compute_model_fingerprint(
    model: Model,
    weights_hash: str,
    mask: Tensor | None,
    input_shape: tuple[int, ...],
    sigma_arguments: Iterable[float | None],
    sigma: float,
) -> ModelFingerprint:
    """Run the module `model` on probe noise of scale `sigma` around 0, once for each of `sigma_arguments`."""
    samples = draw_probe_noise(_PROBE_SAMPLE_COUNT, input_shape, sigma)
    if mask is not None:  # An unperturbed feature may be an indicator or an index, so it is 0 or 1.
        samples = samples.where(mask.cpu(), (samples > 0).float())
    probe_logits = {}
    for argument in sigma_arguments:
        with translate_forward_errors(torch.float32, samples.shape[1:], _CPU, argument):
            logits = read_logits(bind_sigma(model, argument)(samples.clone()), len(samples))
        probe_logits[argument] = logits.nan_to_num(0, 0, 0).tolist()  # JSON has no NaN or infinity.
    return ModelFingerprint(weights_hash, hash_mask(mask), tuple(input_shape), probe_logits)


def draw_probe_noise(sample_count: int, input_shape: tuple[int, ...], sigma: float) -> Tensor:
    """Return the same noise in every call, on the CPU. Its scale increases from `sigma` with the row index."""
    noise = NoiseStream(0, NoisePurpose.VALIDATION, _CPU).draw_normal((sample_count, *input_shape))
    exponents = torch.linspace(0, 1, sample_count, dtype=noise.dtype).view(-1, *[1] * len(input_shape))
    return noise * (sigma * _MAX_PROBE_SCALE**exponents)


def hash_weights(model: Model) -> str:
    """Return a hash of a module's `state_dict`. It omits non-persistent buffers, whose rounding depends on the CPU."""
    assert isinstance(model, nn.Module)
    return hash_tensors(value for _, value in sorted(model.state_dict().items()) if isinstance(value, Tensor))


def hash_mask(mask: Tensor | None) -> str:
    """Return a hash of a perturbation mask or of its absence."""
    return hash_tensors([] if mask is None else [mask])


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a hash of the values of `tensors`, which is independent of their device and memory layout."""
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(values.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:15]


def _convert_to_scores(logits: ProbeLogits) -> Scores:
    values = torch.tensor(logits, dtype=torch.float64)
    return Scores(values, values[:, :0])
