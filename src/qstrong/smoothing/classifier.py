"""`Smoothed`, the public smoothed classifier."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
lazy import pandas as pd

from qstrong.config import BackendName, Precision, SamplingConfig
from qstrong.exceptions import InvalidDataError, InvalidParameterError, UnsupportedModelError
from qstrong.smoothing.calibration import Calibration, CalibrationTarget, ClassWeight, choose_schedule
from qstrong.smoothing.certificates import Certificates
from qstrong.smoothing.certification import CertificationPlan
from qstrong.smoothing.device_policy import check_int8_support, get_sampling_device
from qstrong.smoothing.estimator_adapter import (
    Estimator,
    EstimatorAdapter,
    check_estimator,
    check_feature_names,
    is_estimator,
)
from qstrong.smoothing.input_validation import (
    check_model_inputs,
    convert_to_batch,
    convert_to_class_indices,
    convert_to_mask,
    convert_to_weights,
    encode_known_labels,
)
from qstrong.smoothing.int8_calibration import measure_scales, read_calibration_inputs
from qstrong.smoothing.int8_scales import Int8Scales
from qstrong.smoothing.jobs.options import CertificationOptions
from qstrong.smoothing.jobs.sources import RowSource, is_dataset, open_source
from qstrong.smoothing.model_state import Model, get_input_dtype, use_eval_mode
from qstrong.smoothing.noise import NoisePurpose, NoiseStream
from qstrong.smoothing.outputs import Gap, GapName
from qstrong.smoothing.prepared_model import PreparedModel, SmoothingOptions, prepare_model
from qstrong.smoothing.readout import RandomReadout
from qstrong.smoothing.sampler import Sampler, sample_predictions_in_groups
from qstrong.smoothing.schedule import GapSchedule, convert_to_schedule
from qstrong.smoothing.sigma_argument import SigmaConditionedModule, check_sigma_parameter
from qstrong.smoothing.target_radii import check_radii, filter_certifiable_radii
from qstrong.utils.devices import resolve_device, translate_allocation_errors
from qstrong.utils.distributed import DistributedContext, get_distributed_context, join_distributed
from qstrong.utils.progress import track_progress
from qstrong.utils.validation import check_choice, check_integer
lazy from qstrong.smoothing.jobs.certificate_file import OutputFile
lazy from qstrong.smoothing.jobs.job import JobResult


class Smoothed:
    """The smoothed classifier of a base classifier: it predicts the most probable class under Gaussian noise.

    Its predictions are constant within an ℓ₂ radius, which `certify` bounds by Monte Carlo sampling. The base
    classifier should be trained under noise of about the same σ, or the smoothed classifier will often abstain.

    Args:
        model: The base classifier: a module or function that maps a batch to logits, or to an object with `.logits`.
            It runs in eval mode with its current weights, and is not modified. It must be deterministic, and each
            row's output must be independent of the rest of the batch. It may also be a fitted scikit-learn classifier,
            or any other object with `predict` and `classes_`, which receives float64 arrays.
        sigma: The noise standard deviation in the units of the input, or a `GapSchedule` of several.
        pass_sigma: Whether to call `model(x, sigma)`, where `sigma` is the noise level of the batch as a Python float.
            The model may then be a different classifier at each level.
        precision: "float32", or "bfloat16" or "float16", which are faster on hardware that supports them and define
            slightly different classifiers. The noise is always added in float32. For "int8", call `quantize`.
        backend: How the model runs. "eager" calls it as it is, and "fused" runs a copy with fused operators, or raises
            if that differs from the model. "auto" is "fused" where that is possible, and otherwise "eager". A fallback
            is logged with its cause, at level INFO under the logger `qstrong.smoothing`. "compiled" uses
            `torch.compile`, with CUDA graphs on a GPU, and raises if that fails.
        device: The sampling device. By default, a module on the CPU is copied to a GPU if there is one, any other
            module runs on its own device, and a function runs on the device of its input.
        gap: The value that a schedule's gate reads: "spectral" (the output's `.gap`), "metric" (its
            `.metric_gap()`), "margin" (the difference between the top two logits), or a function of the model's
            output. The default is "spectral" if the output has `.gap`, and otherwise "margin".
        mask: A boolean array with the shape of one input. Only features where it is true are perturbed, and the
            radius covers only those.
        batch_size: The number of noise samples per forward pass. The default depends on the model and the device. It
            is reduced after an out-of-memory error.

    Attributes:
        calibration: The `Calibration` if `calibrate` returned this object, and otherwise None.

    Raises:
        InvalidParameterError: If a parameter has an invalid value.
        UnsupportedModelError: If `model` is neither callable nor a fitted classifier, or its parameters do not
            match `pass_sigma`.

    Examples:
        The radius of a linear classifier approaches the distance from the input to the decision boundary.

        >>> import torch
        >>> from qstrong import Smoothed
        >>> model = torch.nn.Linear(2, 2, bias=False)
        >>> _ = torch.nn.init.eye_(model.weight)
        >>> certificates = Smoothed(model, sigma=0.5).certify(torch.tensor([[1.0, 0.0]]), seed=0)
        >>> certificates.label.tolist(), certificates.radius.round(1).tolist()
        ([0], [0.7])

    References:
        Cohen, Rosenfeld and Kolter (2019), "Certified Adversarial Robustness via Randomized Smoothing".
    """

    def __init__(
        self,
        model: Model | Estimator,
        sigma: float | GapSchedule,
        *,
        pass_sigma: bool = False,
        precision: Precision = "float32",
        backend: BackendName = "auto",
        device: str | torch.device | None = None,
        gap: Gap = None,
        mask: Any = None,
        batch_size: int | None = None,
    ) -> None:
        if not (callable(model) or is_estimator(model)):
            raise UnsupportedModelError(
                "model must be a torch module, a function of a batch, or a classifier with predict and classes_, not a "
                f"{type(model).__name__}."
            )
        if not isinstance(pass_sigma, bool | np.bool_):
            raise InvalidParameterError(f"pass_sigma must be True or False, not {pass_sigma!r}.")
        pass_sigma = pass_sigma or isinstance(model, SigmaConditionedModule)
        check_choice("precision", precision, get_args(Precision))
        if precision == "int8":
            raise InvalidParameterError(
                "The precision 'int8' needs scales. Omit precision, and call quantize(calibration_inputs)."
            )
        check_choice("backend", backend, get_args(BackendName))
        if callable(model):
            check_sigma_parameter(model, pass_sigma)
        else:
            check_estimator(model, pass_sigma, precision)
        if not (gap is None or callable(gap)):
            check_choice("gap", gap, get_args(GapName))
        if batch_size is not None:
            check_integer("batch_size", batch_size)
        mask = None if mask is None else convert_to_mask(mask)
        self._model = model
        self._options = SmoothingOptions(bool(pass_sigma), precision, backend, device, gap, mask, batch_size)
        self._schedule = convert_to_schedule(sigma)
        self.calibration: Calibration | None = None
        self._prepared_model: PreparedModel | None = None

    @property
    def schedule(self) -> GapSchedule:
        """The noise levels, thresholds and gate. They are read-only, because the guarantee needs a fixed classifier."""
        return self._schedule

    @property
    def model(self) -> Any:
        """The base classifier as it was given. In int8, sampling runs a quantized copy of it."""
        return self._model

    @property
    def pass_sigma(self) -> bool:
        """Whether the base classifier receives the noise level as its second argument."""
        return self._options.pass_sigma

    @property
    def mask(self) -> Tensor | None:
        """A copy of the perturbation mask, or None if every feature is perturbed."""
        return None if self._options.mask is None else self._options.mask.clone()

    @property
    def precision(self) -> Precision:
        """The precision in which the base classifier runs."""
        return self._options.precision

    @property
    def scales(self) -> Int8Scales | None:
        """A copy of the int8 scales, or None in any other precision."""
        return copy.deepcopy(self._options.scales)

    @property
    def device(self) -> str | torch.device | None:
        """The requested sampling device, or None if each call chooses one."""
        return self._options.device

    @property
    def gap(self) -> Gap:
        """The value that the schedule's gate reads."""
        return self._options.gap

    def certify(
        self,
        x: Any,
        n: int = SamplingConfig.n,
        alpha: float = SamplingConfig.alpha,
        radii: Iterable[float] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
        *,
        output_path: str | Path | None = None,
    ) -> Certificates:
        """Predict a class for each input, and certify an ℓ₂ radius within which the prediction is constant.

        A selection sample chooses the class, and new samples give a Clopper-Pearson bound on its probability.

        Args:
            x: A floating-point tensor or array whose first axis indexes the inputs, or a PyTorch `Dataset` or
                `DataLoader` of inputs or (input, label) pairs, which is read in chunks. The result then has the labels
                in `y` and the dataset's indices in `index`; a `Subset` gives those of its parent.
            n: The maximum number of noise samples per input and noise level, excluding the selection sample. No
                radius can exceed σ·Φ⁻¹(alpha^(1/n)).
            alpha: The maximum probability that one certificate is false.
            radii: Target radii for early stopping. If set, sampling stops for an input once more samples are unlikely
                to certify the next target radius. The returned radius is a valid lower bound, but usually smaller
                than with all `n` samples.
            seed: Makes a call with the same `x` reproducible; a different `x` gets independent noise. The guarantee
                does not cover an input chosen with knowledge of the seed. The default is operating system entropy.
            progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.
            output_path: A file to which rows are written as they finish: a .tsv with the columns of Cohen et al.'s
                logs, or a .csv with those of `Certificates.to_frame`. Repeating the call resumes it. Under `torchrun`,
                every rank must make the same call, and they divide the rows.

        Returns:
            The prediction and radius of each input, including those that `output_path` already held.

        Raises:
            InvalidParameterError: If a parameter is invalid, or no target radius is certifiable with `n` and `alpha`.
            InvalidDataError: If `x` is not a finite floating-point batch, or a perturbed value exceeds 4,096σ in
                magnitude. In int8, also if `x` includes a row on which `quantize` measured the scales.
            UnsupportedModelError: If the model rejects `x`, is random or stateful, or depends on its batch.
            OutputConflictError: If `output_path` holds anything but rows of this model, data and settings, or another
                job is writing it.

        Warns:
            UncertifiableRadiusWarning: If some target radii exceed the maximum certifiable radius.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> certificates = smoothed.certify([[0.8], [-0.3]], radii=[0, 0.5], seed=0)
            >>> certificates.accuracy([1, 0]).tolist()
            [1.0, 0.5]
            >>> dataset = torch.utils.data.TensorDataset(torch.tensor([[0.8], [0.0], [-0.3]]), torch.tensor([1, 1, 0]))
            >>> subset = torch.utils.data.Subset(dataset, [0, 2])
            >>> certificates = smoothed.certify(subset, n=1_000, seed=0, output_path="log.tsv")
            >>> certificates.index.tolist(), certificates.accuracy(radii=[0, 0.5]).tolist()
            ([0, 2], [1.0, 0.5])
        """
        plan = self._plan_certification(SamplingConfig(n, alpha), radii, seed)
        if output_path is None and not is_dataset(x):
            return plan.certify_inputs(self._convert_to_batch(x), progress)
        output = None if output_path is None else OutputFile(Path(output_path).expanduser())
        data = x if is_dataset(x) else self._convert_to_batch(x)
        device = None if self._options.device is None else str(self._options.device)
        with nullcontext(DistributedContext()) if output is None else join_distributed(device) as context:
            source = open_source(data, is_collective=output is not None)
            return plan.certify_source(source, context, output, progress=progress).certificates

    def predict(
        self, x: Any, n: int = SamplingConfig.n, alpha: float = SamplingConfig.alpha, seed: int | None = None
    ) -> NDArray[np.int64]:
        """Predict the class of each input. This is `certify` with the single target radius 0, and raises as it does.

        Args:
            x: A floating-point tensor or array whose first axis indexes the inputs.
            n: The maximum number of noise samples per input and noise level.
            alpha: The maximum probability of returning a class other than the smoothed classifier's.
            seed: Makes a call with the same `x` reproducible.

        Returns:
            The class index of each input, or −1 on abstention. For an estimator, it indexes `classes_`.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> smoothed.predict([[0.8], [-0.3], [0.0]], seed=0).tolist()
            [1, 0, -1]
        """
        return self.certify(x, n, alpha, radii=[0], seed=seed, progress=False).label

    def calibrate(
        self,
        x: Any,
        y: Any,
        radii: Iterable[float],
        *,
        levels: Iterable[float] | None = None,
        class_weight: ClassWeight = "balanced",
        sample_weight: Any = None,
        max_accuracy_loss: float | None = None,
        n: int = SamplingConfig.n,
        alpha: float = SamplingConfig.alpha,
        sample_count: int = 1_000,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Choose the schedule with the highest estimated certified accuracy on validation data.

        The search covers subsets of the noise levels, their thresholds and the gate together. Several levels are chosen
        only if they exceed the best single level by 1.5 standard errors. At radius 0, each class keeps at least half
        of the recall that the smallest level gives it, unless its loss is at most 2 points of balanced accuracy.

        Args:
            x: The validation inputs. Do not use the inputs that will be certified.
            y: The class index of each input or, for an estimator, its label from `classes_`.
            radii: The radii over which certified accuracy is averaged.
            levels: The candidate noise levels. The default is the levels of this schedule if it has several, and
                otherwise σ/2, σ/√2, σ, σ·√2 and 2σ. In int8, the default omits those that the scales do not cover.
            class_weight: "balanced" gives each class in `y` the same total weight. None leaves the weights as they are.
            sample_weight: A weight of at least 0 for each input, applied before `class_weight`.
            max_accuracy_loss: The largest loss of accuracy at radius 0, plain and class-balanced, relative to the
                smallest candidate level. For example, 0.01 is one point. The default is no limit.
            n: The `n` that certification will use.
            alpha: The `alpha` that certification will use.
            sample_count: The number of noise samples per input and level from which to estimate.
            seed: Makes the call reproducible. The noise is independent of that of `certify` for any seed.
            progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.

        Returns:
            A new smoothed classifier with the chosen schedule, and the estimates in its `calibration`.

        Raises:
            InvalidDataError: If `y` does not hold one class index per input, or `sample_weight` one weight. The errors
                of `certify` also apply.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> smoothed.calibrate([[-3.0], [3.0]], [0, 1], radii=[0, 2.5], seed=0).schedule.levels
            (1.0,)
        """
        sampling, target_radii, inputs = SamplingConfig(n, alpha), check_radii(radii), self._convert_to_batch(x)
        check_integer("sample_count", sample_count)
        weights = np.ones(len(inputs)) if sample_weight is None else convert_to_weights(sample_weight, len(inputs))
        if levels is None:
            levels = self._schedule.levels
            levels = levels if len(levels) > 1 else [levels[0] * 2 ** (step / 2) for step in range(-2, 3)]
            levels = filter(self._options.supports_level, levels)
        sigmas = GapSchedule(tuple(sorted(set(levels), reverse=True))).levels
        self._options.check_levels(sigmas)
        filter_certifiable_radii(target_radii, sigmas[0], sampling)
        with (
            self._use_prepared_model(inputs, sigmas) as model,
            track_progress("Calibrating", len(inputs) * sample_count * len(sigmas), progress) as advance_progress,
        ):
            if isinstance(model.device_model, EstimatorAdapter):
                y = encode_known_labels(y, len(inputs), model.device_model.classes)
            labels = convert_to_class_indices(y, len(inputs), model.class_count)
            target = CalibrationTarget(labels, target_radii, weights, class_weight, max_accuracy_loss)
            noise = NoiseStream(seed, NoisePurpose.CALIBRATION, model.device)
            predictions_by_sigma = {
                sigma: sample_predictions_in_groups(
                    model.with_single_level(sigma), inputs, noise, sigma, sample_count, advance_progress
                )
                for sigma in sigmas
            }
        calibration = choose_schedule(predictions_by_sigma, model.class_count, target, sampling)
        calibrated = self.with_sigma(calibration.schedule)
        calibrated.calibration = calibration
        return calibrated

    def quantize(self, calibration_inputs: Any) -> Self:
        """Return a smoothed classifier whose convolutions and linear layers run in int8, on an x86-64 CPU.

        The scales cover the activations on noise samples of `calibration_inputs` at each noise level, and are then
        fixed. The same inputs give the same scales. The model is not modified. If it changes later, the result
        raises until it is quantized again.

        Args:
            calibration_inputs: Typical inputs, such as training rows, in any form that `certify` accepts. A fixed
                random sample of at most 512 rows is used, and the result refuses to certify those. A stream is read
                to its end.

        Returns:
            A different smoothed classifier, to which the certificates of this one do not apply. It samples on the CPU.

        Raises:
            UnsupportedModelError: If the model is not a float32 module that the fused backend can run, the CPU is not
                x86-64, or int8 changes most predictions, overall or of one class. The errors of `certify` also apply.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> model = torch.nn.Linear(2, 2, bias=False)
            >>> _ = torch.nn.init.eye_(model.weight)
            >>> quantized = Smoothed(model, sigma=0.5).quantize(torch.rand(100, 2))
            >>> quantized.precision, quantized.predict([[1.0, 0.0], [0.0, 1.0]], seed=0).tolist()
            ('int8', [0, 1])
        """
        check_int8_support()
        self._check_quantizable()
        inputs, sigmas = read_calibration_inputs(calibration_inputs), self._schedule.levels
        float_classifier = self._with_options(precision="float32", backend="fused", device="cpu", scales=None)
        with float_classifier._use_prepared_model(inputs, sigmas) as model:
            return self.with_scales(measure_scales(model, inputs, sigmas))

    def with_scales(self, scales: Int8Scales) -> Self:
        """Return the int8 classifier with `scales`, which an earlier call to `quantize` measured for this model.

        Args:
            scales: The `scales` of a quantized classifier.

        Returns:
            A different smoothed classifier, to which the certificates of this one do not apply. It samples on the CPU.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(torch.nn.Linear(2, 2), sigma=0.5)
            >>> scales = smoothed.quantize(torch.rand(100, 2)).scales
            >>> smoothed.with_scales(scales).precision
            'int8'
        """
        if not isinstance(scales, Int8Scales):
            raise InvalidParameterError(f"scales must be an Int8Scales, not a {type(scales).__name__}.")
        self._check_quantizable()
        quantized = self._with_options(precision="int8", backend="auto", device="cpu", scales=copy.deepcopy(scales))
        quantized._options.check_levels(self._schedule.levels)
        return quantized

    def sample_class_counts(self, x: Any, sigmas: Iterable[float], sample_count: int) -> NDArray[np.int64]:
        """Count the base classifier's predictions under noise, without a gate. No certificate follows from the counts.

        Args:
            x: A floating-point tensor or array whose first axis indexes the inputs.
            sigmas: One noise level per input.
            sample_count: The number of noise samples per input.

        Returns:
            The class counts, of shape (inputs, classes).

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> smoothed = Smoothed(lambda x: torch.cat([-x, x], dim=1), sigma=0.5)
            >>> smoothed.sample_class_counts([[9.0], [-9.0]], sigmas=[0.5, 1.0], sample_count=100).tolist()
            [[0, 100], [100, 0]]
        """
        inputs, schedules = self._convert_to_batch(x), [GapSchedule((sigma,)) for sigma in sigmas]
        if len(schedules) != len(inputs):
            raise InvalidDataError(
                f"sigmas must hold one level for each of the {len(inputs)} inputs, not {len(schedules)}."
            )
        self._options.check_levels(schedule.levels[0] for schedule in schedules)
        class_counts = []
        with self._use_prepared_model(inputs, self._schedule.levels) as model:
            noise = NoiseStream(None, NoisePurpose.CALIBRATION, model.device)
            for single_input, schedule in zip(inputs.split(1), schedules, strict=True):
                sampler = Sampler(model.with_single_level(schedule.levels[0]), single_input, noise, lambda count: None)
                class_counts.append(sampler.draw_class_counts(schedule, np.arange(1), 0, sample_count))
        return np.concatenate(class_counts)

    def with_sigma(self, sigma: float | GapSchedule) -> Self:
        """Smooth the same base classifier, with the same options, at other noise levels.

        Args:
            sigma: The new noise level or schedule.

        Returns:
            A different smoothed classifier, to which the certificates of this one do not apply.

        Raises:
            InvalidParameterError: In int8, if the scales do not cover a new noise level.

        Examples:
            >>> import torch
            >>> from qstrong import Smoothed
            >>> Smoothed(torch.nn.Linear(2, 2), sigma=0.5).with_sigma(0.25).schedule.levels
            (0.25,)
        """
        smoothed = self._with_options()
        smoothed._schedule = convert_to_schedule(sigma)
        self._options.check_levels(smoothed._schedule.levels)
        return smoothed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared_model": None}

    def _with_options(self, **changes: Any) -> Self:
        """Return a copy with other options, and without the calibration and the prepared model."""
        smoothed = copy.copy(self)
        smoothed._options, smoothed.calibration = replace(self._options, **changes), None
        return smoothed

    def _check_quantizable(self) -> None:
        if not (isinstance(self._model, nn.Module) and get_input_dtype(self._model) == torch.float32):
            raise UnsupportedModelError("The precision 'int8' needs a torch module with float32 weights.")

    def _convert_to_batch(self, x: Any) -> Tensor:
        if not callable(self._model):
            check_feature_names(self._model, x)
        return convert_to_batch(x)

    def _plan_certification(
        self, sampling: SamplingConfig, radii: Iterable[float] | None, seed: int | None
    ) -> CertificationPlan:
        options = CertificationOptions(sampling, None if radii is None else check_radii(radii), seed)
        return CertificationPlan(self._use_prepared_model, self._schedule, self._options, options)

    @contextmanager
    def _use_prepared_model(self, inputs: Tensor, sigmas: tuple[float, ...]) -> Iterator[PreparedModel]:
        """Validate `inputs` and yield the prepared model in eval mode, reusing the cached one if it is valid."""
        check_model_inputs(self._model, inputs, sigmas[-1], self._options.mask)
        model = self._model if callable(self._model) else EstimatorAdapter(self._model)
        device = resolve_device(self._options.device or get_sampling_device(model, inputs))
        with use_eval_mode(model, device), translate_allocation_errors():
            prepared_model = self._prepared_model
            if prepared_model is None or not prepared_model.is_cache_valid(inputs, device, sigmas):
                prepared_model = prepare_model(model, inputs, device, sigmas, self._options)
            prepared_model.verify_scales()  # Before caching, because the caller may revert a detected change.
            self._prepared_model = prepared_model
            yield prepared_model


def get_readout(smoothed: Smoothed) -> RandomReadout | None:
    """Return the random readout of `smoothed`, or None if its base classifier is deterministic."""
    return smoothed._options.readout


def replace_readout(smoothed: Smoothed, readout: RandomReadout | None) -> Smoothed:
    """Return a different smoothed classifier, whose head runs through `readout`. This is not public."""
    return smoothed._with_options(readout=readout)


def certify_source(
    smoothed: Smoothed,
    source: RowSource,
    options: CertificationOptions,
    output: OutputFile | None,
    on_table: Callable[[pd.DataFrame], None] | None,
) -> JobResult:
    """Run `smoothed.certify` for a command, which has its own row IDs, overwrite policy and distributed context."""
    plan = smoothed._plan_certification(options.sampling, options.target_radii, options.seed)
    return plan.certify_source(source, get_distributed_context(), output, on_table)
