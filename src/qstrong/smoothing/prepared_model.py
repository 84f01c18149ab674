"""Preparing a base classifier for sampling: validating it, then choosing its batch size and backends.

With `pass_sigma`, each noise level has its own base classifier x ↦ model(x, σ). Each is validated, fused and checked
for equivalence separately, so no backend runs at a level other than the one that it was built for.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from qstrong.config import BackendName, Precision
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.smoothing.backbone_head import split_backbone_and_head
from qstrong.smoothing.backend_selection import BackendSelector
from qstrong.smoothing.backends import Backend, CompiledBackend, EagerBackend, FusedBackend, QuantizedBackend
from qstrong.smoothing.batch_size import BatchSizer, measure_activation_bytes
from qstrong.smoothing.device_policy import choose_batch_size, get_rounding_tolerance
from qstrong.smoothing.equivalence import EquivalenceChecker
from qstrong.smoothing.estimator_adapter import EstimatorAdapter
from qstrong.smoothing.fingerprint import ModelFingerprint, compute_model_fingerprint, hash_weights
from qstrong.smoothing.int8_scales import Int8Scales
from qstrong.smoothing.model_state import Model, ModelSnapshot, copy_to_device, get_input_dtype, iter_state_tensors
from qstrong.smoothing.model_validation import (
    ScoreComparator,
    check_batch_independence,
    check_class_counts,
    forbid_batch_statistics,
    forbid_state_changes,
    translate_forward_errors,
)
from qstrong.smoothing.noise import NoisePurpose, NoiseStream
from qstrong.smoothing.outputs import Gap, OutputReader, Scores
from qstrong.smoothing.readout import RandomReadout

_VALIDATION_SAMPLE_COUNT = 8


@dataclass(frozen=True, eq=False)
class SmoothingOptions:
    """The keyword arguments of `Smoothed`, the scales if `precision` is "int8", and any random readout."""

    pass_sigma: bool
    precision: Precision
    backend: BackendName
    device: str | torch.device | None
    gap: Gap
    mask: Tensor | None
    batch_size: int | None
    scales: Int8Scales | None = None
    readout: RandomReadout | None = None

    @property
    def allows_fallback(self) -> bool:
        """Whether a certified input may cause a change of backend. Only in float32 is the classifier then the same."""
        return self.backend == "auto" and self.precision == "float32"

    def get_sigma_argument(self, sigma: float) -> float | None:
        """Return the second argument of the model at noise level `sigma`, or None if it takes none."""
        return sigma if self.pass_sigma else None

    def supports_level(self, sigma: float) -> bool:
        """Return whether the int8 scales, if there are any, cover the noise level `sigma`."""
        scales = self.scales
        return scales is None or (self.get_sigma_argument(sigma) in scales.ranges and sigma <= scales.max_sigma)

    def check_levels(self, sigmas: Iterable[float]) -> None:
        """Raise if the int8 scales do not cover one of `sigmas`. Activations would saturate at that level."""
        sigma = next((sigma for sigma in sigmas if not self.supports_level(sigma)), None)
        if sigma is None or self.scales is None:
            return
        ranges = self.scales.ranges
        coverage = (
            f"σ ≤ {self.scales.max_sigma} with pass_sigma=False"
            if None in ranges
            else f"σ in {[*ranges]} with pass_sigma=True"
        )
        raise InvalidParameterError(
            f"The int8 scales are for {coverage}, not {sigma} with pass_sigma={self.pass_sigma}. Choose the noise "
            "levels first, then call quantize."
        )


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """What sampling needs to run a validated base classifier. Build and use it inside `use_eval_mode`."""

    device_model: Model
    options: SmoothingOptions
    device: torch.device
    input_shape: torch.Size
    perturbation_mask: Tensor | int  # 1 if every feature is perturbed.
    class_count: int
    activation_bytes: int
    reader: OutputReader
    batch_sizer: BatchSizer
    selectors: dict[float | None, BackendSelector]  # By the result of `get_sigma_argument`.
    snapshot: ModelSnapshot
    is_device_copy: bool

    def activate_level(self, sigma: float, example_input: Tensor) -> None:
        """Call the caller's model at `sigma`, so that any state derived from `sigma` belongs to that noise level.

        A fused copy does not update the caller's model, which a hook, the head or `gap` can still read.
        """
        if len(self.selectors) > 1:
            self.selectors[sigma].run_eager_backend(example_input)

    def get_backend(self, sigma: float) -> Backend:
        """Return the current backend of the noise level `sigma`."""
        return self.selectors[self.options.get_sigma_argument(sigma)].backend

    def verify_backends(self, inputs: Tensor) -> None:
        """Run the equivalence check of every noise level's backend on `inputs`."""
        for selector in self.selectors.values():
            selector.verify_backend(inputs)

    def compute_fingerprint(self, input_shape: tuple[int, ...], max_sigma: float) -> ModelFingerprint:
        """Return the fingerprint of the float32 model at this preparation's noise levels."""
        return compute_model_fingerprint(
            self.device_model, self._weights_hash, self.options.mask, input_shape, self.selectors, max_sigma
        )

    @functools.cached_property
    def _weights_hash(self) -> str:
        """It is computed once, because a preparation is reused only while `snapshot` is current."""
        return hash_weights(self.device_model)

    def verify_scales(self) -> None:
        """Raise if the int8 scales were measured on another model, or on this one before it changed.

        The equivalence check cannot detect that, because it compares the int8 backend only with itself.
        """
        if (scales := self.options.scales) is None:
            return
        fingerprint = self.compute_fingerprint(scales.fingerprint.input_shape, scales.max_sigma)
        if difference := scales.fingerprint.describe_difference(fingerprint):
            raise UnsupportedModelError(
                f"The int8 scales were measured on a model with {difference}. Call quantize again."
            )

    def with_single_level(self, sigma: float) -> Self:
        """Return a copy that samples at `sigma` only. A new level is not validated, so do not certify with it."""
        argument = self.options.get_sigma_argument(sigma)
        if argument in self.selectors:
            return replace(self, selectors={argument: self.selectors[argument]})
        backbone, _ = split_backbone_and_head(self.device_model, argument)
        reference = _build_quantized_backend(backbone, self.options, argument) or EagerBackend(
            backbone, self.reader.dtype, self.options.precision
        )
        return replace(self, selectors={argument: next(iter(self.selectors.values())).with_reference(reference)})

    def is_cache_valid(self, x: Tensor, device: torch.device, sigmas: tuple[float, ...]) -> bool:
        """Return whether this preparation can be reused for the inputs `x` on `device`, at the levels `sigmas`.

        A copy on another device is never reused: it is checked only against itself, so a change to the caller's model
        would go undetected.
        """
        if self.is_device_copy or self.selectors.keys() != set(map(self.options.get_sigma_argument, sigmas)):
            return False
        if isinstance(self.device_model, EstimatorAdapter) and not self.device_model.is_current():
            return False
        return (self.input_shape, self.device) == (x.shape[1:], device) and self.snapshot.is_current()


class _LevelProbe:
    """The eager base classifier of the noise level `sigma`, and noise samples of `first_input` to validate it on."""

    def __init__(
        self, model: Model, options: SmoothingOptions, sigma: float, first_input: Tensor, standard_noise: Tensor
    ) -> None:
        dtype, self.sigma_argument = get_input_dtype(model), options.get_sigma_argument(sigma)
        self.backbone, head = split_backbone_and_head(model, self.sigma_argument)
        self.reference = EagerBackend(self.backbone, dtype, options.precision)
        if head is None and options.readout is not None:
            raise UnsupportedModelError("Device noise replaces the network's head, so the network may not have hooks.")
        self.reader = OutputReader(head, dtype, options.gap, options.readout)
        self.noise = standard_noise * sigma
        self.samples = first_input + self.noise
        self._translate_errors = functools.partial(
            translate_forward_errors, dtype, first_input.shape[1:], first_input.device, self.sigma_argument
        )

    def run_backbone(self, batch: Tensor, backend: Backend | None = None) -> Any:
        with self._translate_errors():
            return (backend or self.reference).run_full_precision(batch.clone())

    def compute_scores(self, batch: Tensor, backend: Backend | None = None) -> Scores:
        with self._translate_errors():
            return self.reader.read_scores(self.run_backbone(batch, backend), len(batch))


def prepare_model(
    model: Model, x: Tensor, device: torch.device, sigmas: tuple[float, ...], options: SmoothingOptions
) -> PreparedModel:
    """Validate `model` on noise samples of the first input of `x`, and select its batch size and backends."""
    input_shape, dtype = x.shape[1:], get_input_dtype(model)
    device_model = copy_to_device(model, device)
    snapshot = ModelSnapshot(device_model)

    perturbation_mask: Tensor | int = 1 if options.mask is None else options.mask.to(device, torch.float32)
    noise_stream = NoiseStream(0, NoisePurpose.VALIDATION, device)
    standard_noise = noise_stream.draw_normal((_VALIDATION_SAMPLE_COUNT, *input_shape)) * perturbation_mask
    first_input, tolerance = x[:1].float().to(device), get_rounding_tolerance(dtype, device)
    probes = [
        _LevelProbe(device_model, options, sigma, first_input, standard_noise)
        for sigma in (sigmas if options.pass_sigma else sigmas[:1])
    ]

    def check_probe(probe: _LevelProbe, backend: Backend | None = None) -> ScoreComparator:
        compute_scores = functools.partial(probe.compute_scores, backend=backend)
        batch_size = max(batch_sizer.batch_size, 2)
        return check_batch_independence(compute_scores, probe.samples, perturbation_mask, batch_size, tolerance)

    level_scores = []
    for probe in probes:  # Check the state after every level, because the next could change it back.
        with forbid_state_changes(snapshot), forbid_batch_statistics(device_model):
            level_scores.append(probe.compute_scores(probe.samples))
    class_count = check_class_counts(level_scores)
    with forbid_state_changes(snapshot):
        activation_bytes = max(measure_activation_bytes(probe.run_backbone, probe.samples) for probe in probes)
        weight_bytes = sum(tensor.numel() * tensor.itemsize for tensor in iter_state_tensors(probes[0].backbone))
        sampling_bytes = activation_bytes // (4 if options.precision == "int8" else 1)
        batch_sizer = BatchSizer(choose_batch_size(sampling_bytes, weight_bytes, device), options.batch_size)
        # Each level's check follows a call at another level, so it also detects a dependence on the previous sigma.
        comparators = [batch_sizer.retry_on_oom(functools.partial(check_probe, probe)) for probe in probes]

    selectors = {}
    for probe, comparator in zip(probes, comparators, strict=True):
        if len(probes) > 1:
            # A model can store sigma in an attribute, which tracing turns into a constant. It must be this level's.
            probe.run_backbone(probe.samples)
        checker = EquivalenceChecker(probe.reference, probe.reader, comparator, batch_sizer, tolerance)
        selectors[probe.sigma_argument] = selector = BackendSelector(checker, probe.noise, options.allows_fallback)
        if quantized_backend := _build_quantized_backend(probe.backbone, options, probe.sigma_argument):
            batch_sizer.retry_on_oom(functools.partial(check_probe, probe, quantized_backend))
            selector.pin_backend(quantized_backend)
        elif options.backend == "compiled":
            compile_backend = functools.partial(CompiledBackend, probe.reference, probe.reader, batch_sizer, device)
            selector.try_backend(CompiledBackend.name, compile_backend, first_input, is_required=True)
        elif options.backend != "eager":
            build_backend = functools.partial(FusedBackend, probe.backbone, dtype, options.precision)
            selector.try_backend(FusedBackend.name, build_backend, first_input, is_required=options.backend != "auto")
    return PreparedModel(
        device_model=device_model,
        options=options,
        device=device,
        input_shape=input_shape,
        perturbation_mask=perturbation_mask,
        class_count=class_count,
        activation_bytes=activation_bytes,
        reader=probes[0].reader,
        batch_sizer=batch_sizer,
        selectors=selectors,
        snapshot=snapshot,
        is_device_copy=device_model is not model,
    )


def _build_quantized_backend(backbone: Model, options: SmoothingOptions, argument: float | None) -> Backend | None:
    """Return the int8 backend of the level whose second argument is `argument`, or None in any other precision."""
    if options.scales is None:
        return None
    assert isinstance(backbone, nn.Module)
    return QuantizedBackend(backbone, options.scales.ranges[argument])
