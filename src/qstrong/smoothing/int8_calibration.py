"""Measuring the scales of an int8 classifier on noise samples of calibration inputs."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qstrong.exceptions import InvalidDataError
from qstrong.smoothing.backbone_head import split_backbone_and_head
from qstrong.smoothing.backends import Backend, QuantizedBackend
from qstrong.smoothing.backends.quantization import measure_layer_ranges
from qstrong.smoothing.fingerprint import hash_tensors
from qstrong.smoothing.int8_agreement import check_agreement
from qstrong.smoothing.int8_scales import Int8Scales
from qstrong.smoothing.jobs.sources import RowSource, open_source
from qstrong.smoothing.noise import NoisePurpose, NoiseStream
from qstrong.smoothing.outputs import predict_class_indices
from qstrong.smoothing.prepared_model import PreparedModel

MAX_CALIBRATION_ROW_COUNT = 512
# Per noise level. Fewer inputs are repeated with new noise.
_MIN_SAMPLE_COUNT = 128


def read_calibration_inputs(x: Any) -> Tensor:
    """Return a random sample of the rows of a `RowSource`, or of any input of `Smoothed.certify`. Its seed is fixed.

    A fixed stride or a prefix could omit whole classes of ordered data.
    """
    source = x if isinstance(x, RowSource) else open_source(x, is_collective=True)
    rng = np.random.default_rng(0)

    def sample_items[T](items: Iterable[T]) -> list[T]:
        return heapq.nsmallest(MAX_CALIBRATION_ROW_COUNT, items, key=lambda _: rng.random())

    if source.row_ids is None:  # A stream's row must be loaded before the next is taken.
        rows = sample_items(row.load_row().inputs for row in source.rows)
    else:
        rows = [row.load_row().inputs for row in sample_items(source.rows)]
    if len(shapes := {tuple(row.shape[1:]) for row in rows}) != 1:
        raise InvalidDataError(f"The calibration data must hold inputs of one shape, not of shapes {sorted(shapes)}.")
    return torch.cat(rows).cpu()


def measure_scales(model: PreparedModel, inputs: Tensor, sigmas: tuple[float, ...]) -> Int8Scales:
    """Return the scales of the float32 `model` at the noise levels `sigmas`, and check the int8 predictions."""
    # The seed is fixed, so that repeating a job gives the same classifier. No certificate counts these samples.
    noise, inputs, ranges = NoiseStream(0, NoisePurpose.QUANTIZATION, model.device), inputs.float(), {}
    centers = inputs.repeat(math.ceil(_MIN_SAMPLE_COUNT / len(inputs)), *[1] * len(model.input_shape))
    model.verify_backends(inputs[:_MIN_SAMPLE_COUNT])

    def iter_batches(levels: tuple[float, ...]) -> Iterator[Tensor]:
        for sigma in levels:
            # One draw per level makes the samples independent of the batch size.
            samples = noise.draw_normal(centers.shape).mul_(sigma * model.perturbation_mask).add_(centers)
            yield from model.batch_sizer.split_samples(samples)

    for levels in [(sigma,) for sigma in sigmas] if model.options.pass_sigma else [sigmas]:
        argument = model.options.get_sigma_argument(levels[0])
        model.activate_level(levels[0], inputs[:1])
        backbone, _ = split_backbone_and_head(model.device_model, argument)
        assert isinstance(backbone, nn.Module)  # The fused backend has accepted it.
        ranges[argument] = measure_layer_ranges(backbone, iter_batches(levels))
        float_backend, int8_backend = model.get_backend(levels[0]), QuantizedBackend(backbone, ranges[argument])
        for sigma in levels:
            batches = list(iter_batches((sigma,)))
            expected, actual = (_predict_classes(model, backend, batches) for backend in (float_backend, int8_backend))
            resampled = _predict_classes(model, float_backend, iter_batches((sigma,)))
            check_agreement(actual, expected, is_stable=expected == resampled, sigma=sigma)
    fingerprint = model.compute_fingerprint(model.input_shape, sigmas[0])
    return Int8Scales(ranges, sigmas[0], fingerprint, frozenset(map(_hash_row, inputs)))


def reject_calibration_rows(scales: Int8Scales | None, rows: Iterable[Tensor]) -> None:
    """Raise if `scales` were measured on one of `rows`. Without calibration hashes, `rows` is not iterated."""
    if scales and scales.calibration_hashes and not scales.calibration_hashes.isdisjoint(map(_hash_row, rows)):
        raise InvalidDataError(
            "The inputs include a row of the int8 calibration data, but the scales must not depend on a certified "
            "input. Quantize on other rows, such as training rows, and remove any duplicates of the certified rows."
        )


def _hash_row(row: Tensor) -> str:
    return hash_tensors([row.float() + 0.0])  # The sum converts −0 to 0.


def _predict_classes(model: PreparedModel, backend: Backend, batches: Iterable[Tensor]) -> Tensor:
    scores = (model.reader.read_scores(backend.run_batch(batch.clone()), len(batch)) for batch in batches)
    return torch.cat([predict_class_indices(batch_scores.logits) for batch_scores in scores])
