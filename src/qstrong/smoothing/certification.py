"""One certification call: its sampling plan, applied to a batch of inputs or to the chunks of a job."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np
from torch import Tensor
lazy import pandas as pd

from qstrong.smoothing.alpha_spending import build_spending_schedule
from qstrong.smoothing.certificates import ABSTAIN, Certificates
from qstrong.smoothing.estimator_adapter import EstimatorAdapter
from qstrong.smoothing.input_validation import check_model_inputs, compute_rounding_distance
from qstrong.smoothing.int8_calibration import reject_calibration_rows
from qstrong.smoothing.jobs.certifier import Certifier, ProgressCallback
from qstrong.smoothing.jobs.options import CertificationOptions
from qstrong.smoothing.jobs.sources import RowSource
from qstrong.smoothing.noise import NoisePurpose, NoiseStream, derive_seed
from qstrong.smoothing.prepared_model import PreparedModel, SmoothingOptions
from qstrong.smoothing.sampler import Sampler, choose_group_size
from qstrong.smoothing.schedule import GapSchedule
from qstrong.smoothing.sequential import certify_from_counts
from qstrong.smoothing.target_radii import filter_certifiable_radii
from qstrong.utils.distributed import DistributedContext
from qstrong.utils.progress import track_progress
lazy from qstrong.smoothing.jobs.certificate_file import OutputFile
lazy from qstrong.smoothing.jobs.job import JobResult, run_job

# Validates the base classifier on example inputs at the given noise levels, and keeps it in eval mode.
type ModelPreparer = Callable[[Tensor, tuple[float, ...]], AbstractContextManager[PreparedModel]]


class CertificationPlan:
    """Fixes the target radii and the alpha-spending schedule before any input is read."""

    def __init__(
        self,
        use_prepared_model: ModelPreparer,
        schedule: GapSchedule,
        smoothing_options: SmoothingOptions,
        options: CertificationOptions,
    ) -> None:
        self._use_prepared_model, self._schedule = use_prepared_model, schedule
        self._mask, self._scales, self._options = smoothing_options.mask, smoothing_options.scales, options
        certifiable_radii = filter_certifiable_radii(options.target_radii or (0.0,), schedule, options.sampling)
        self._target_radii = None if options.target_radii is None else certifiable_radii
        self._spending = build_spending_schedule(options.sampling, schedule, self._target_radii)

    def certify_inputs(self, inputs: Tensor, progress: bool | None) -> Certificates:
        """Certify a batch that is in memory."""
        with self._use_certifier(inputs) as certifier, track_progress("Certifying", len(inputs), progress) as advance:
            return certifier.certify_batch(inputs, self._options.seed, advance)

    def certify_source(
        self,
        source: RowSource,
        context: DistributedContext,
        output: OutputFile | None,
        on_table: Callable[[pd.DataFrame], None] | None = None,
        progress: bool | None = None,
    ) -> JobResult:
        """Certify `source` in chunks. The arguments are those of `run_job`."""
        if source.row_ids is not None:  # A stream can be checked only as it is certified.
            reject_calibration_rows(self._scales, (row.load_row().inputs[0] for row in source.rows))
        return run_job(self._use_certifier, source, self._options.seed, context, output, on_table, progress)

    @contextmanager
    def _use_certifier(self, example_inputs: Tensor) -> Iterator[Certifier]:
        """Yield a `Certifier` for inputs with the shape of `example_inputs`, on which the model is validated."""

        def certify_batch(inputs: Tensor, seed: int | None, advance_progress: ProgressCallback) -> Certificates:
            reject_calibration_rows(self._scales, inputs)
            if inputs is not example_inputs:
                check_model_inputs(model.device_model, inputs, self._schedule.levels[-1], self._mask)
            return self._sample_certificates(model, template, inputs, seed, advance_progress)

        with self._use_prepared_model(example_inputs, self._schedule.levels) as model:
            adapter, options = model.device_model, self._options
            classes = adapter.classes if isinstance(adapter, EstimatorAdapter) else np.arange(model.class_count)
            integers, floats = np.empty(0, np.int64), np.empty(0)
            template = Certificates(
                label=integers,
                radius=floats,
                sigma=floats,
                samples=integers,
                classes=classes,
                schedule=self._schedule,
                sampling=options.sampling,
                radii=options.target_radii,
                device_noise=None if model.options.readout is None else str(model.options.readout),
            )
            yield Certifier(model, template, certify_batch)

    def _sample_certificates(
        self,
        model: PreparedModel,
        template: Certificates,
        inputs: Tensor,
        seed: int | None,
        advance_progress: ProgressCallback,
    ) -> Certificates:
        schedule, spending = self._schedule, self._spending
        samples_per_input = (spending.selection_sample_count + self._options.sampling.n) * len(schedule.levels)
        noise, results = NoiseStream(derive_seed(seed, inputs), NoisePurpose.CERTIFICATION, model.device), []
        for group in inputs.split(choose_group_size(model, samples_per_input)):
            sampler = Sampler(model, group, noise, lambda count: advance_progress(count / samples_per_input))
            draw_class_counts = functools.partial(sampler.draw_class_counts, schedule)
            result = certify_from_counts(draw_class_counts, len(group), schedule, spending, self._target_radii)
            advance_progress(len(group) - result.sample_count.sum() / samples_per_input)
            results.append(result._replace(radius=result.radius - compute_rounding_distance(group, self._mask)))
        class_index, radius, level_index, sample_count = map(np.concatenate, zip(*results, strict=True))
        is_certified = radius > 0
        return replace(
            template,
            label=np.where(is_certified, class_index, ABSTAIN),
            radius=np.where(is_certified, radius, 0.0),
            sigma=np.take(schedule.levels, level_index),
            samples=sample_count,
        )
