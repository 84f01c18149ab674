"""The smoothed classifier and the labeled inputs that every evaluation operates on."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from qstrong.estimators import QStrongClassifier
from qstrong.exceptions import InvalidDataError, InvalidParameterError, UnsupportedModelError
from qstrong.smoothing import Certificates, Smoothed
from qstrong.smoothing.input_validation import convert_to_batch, convert_to_labels
from qstrong.smoothing.model_state import get_input_dtype, get_model_device, use_eval_mode
from qstrong.smoothing.outputs import predict_class_indices, read_logits
from qstrong.smoothing.sigma_argument import bind_sigma, has_default_sigma
from qstrong.utils.subsampling import sample_row_indices

_ELEMENTS_PER_BATCH = 2**17
_MAX_BATCH_SIZE = 4_096


@dataclass(frozen=True)
class EvaluationContext:
    """A smoothed classifier with a batch of labeled inputs.

    Attributes:
        smoothed: The smoothed classifier. Its `model` is the base classifier.
        inputs: A float32 batch on the model's device, in the units of the certified radii.
        labels: The class index of each input, or −1 for a label that is not one of the model's classes.
        row_indices: The index of each input in the caller's data.
        units: A description of the units of `inputs`.
    """

    smoothed: Smoothed
    inputs: Tensor
    labels: Tensor
    row_indices: np.ndarray
    units: str

    @classmethod
    def from_model(
        cls, model: QStrongClassifier | Smoothed, x: Any, y: Any, max_row_count: int, rng: np.random.Generator
    ) -> Self:
        """Build a context from a random subset of at most `max_row_count` rows of `x` and `y`."""
        if isinstance(model, QStrongClassifier):
            all_inputs, smoothed, units = model.encode_inputs(x), model.smoothed_, model.preprocessor_.units
        elif isinstance(model, Smoothed):
            if not callable(model.model):
                raise UnsupportedModelError(
                    f"evaluate needs a PyTorch base classifier, not a {type(model.model).__name__}."
                )
            all_inputs, smoothed, units = convert_to_batch(x), model, Certificates.units
        else:
            raise InvalidParameterError(
                f"model must be a fitted QStrongClassifier or Smoothed(model, sigma), not a {type(model).__name__}."
            )
        all_labels = convert_to_labels(y, len(all_inputs))
        row_indices = sample_row_indices(len(all_inputs), max_row_count, rng)
        inputs = torch.as_tensor(all_inputs[row_indices])
        # A function has no parameters that determine its device, so it runs on the device that `smoothed` samples on.
        inputs = inputs.float().to(get_model_device(smoothed.model) or smoothed.device or inputs.device)
        # This minimal certification also validates the model on the inputs, before any slow evaluation starts.
        output_classes = smoothed.certify(inputs, n=2, alpha=0.4, progress=False).classes
        classes = getattr(model, "classes_", output_classes).tolist()
        class_indices = {label: index for index, label in enumerate(classes)}
        labels = [class_indices.get(label, -1) for label in all_labels[row_indices].tolist()]
        unknown_count = labels.count(-1)
        if unknown_count == len(labels):
            raise InvalidDataError(
                f"y holds labels such as {all_labels.tolist()[0]!r}, but the classes are {classes[:10]}."
            )
        if unknown_count:
            warnings.warn(
                f"{unknown_count:,} inputs have labels that are not among the model's classes, and count as incorrect.",
                stacklevel=3,
            )
        return cls(smoothed, inputs, inputs.new_tensor(labels, dtype=torch.int64), row_indices, units)

    @property
    def has_image_inputs(self) -> bool:
        """Whether the inputs are images with pixels in [0, 1]. Perturbed inputs are then clipped to that range."""
        return self.inputs.ndim == 4 and bool(self.inputs.min() >= 0) and bool(self.inputs.max() <= 1)

    @property
    def perturbation_mask(self) -> Tensor:
        """1 for each feature that a certified radius covers, and 0 for each unperturbed feature."""
        mask = self.smoothed.mask
        return torch.ones_like(self.inputs[0]) if mask is None else mask.to(self.inputs)

    @property
    def batch_size(self) -> int:
        return min(max(4, _ELEMENTS_PER_BATCH // math.prod(self.inputs.shape[1:])), _MAX_BATCH_SIZE)

    @contextmanager
    def use_base_classifier(self) -> Iterator[Callable[..., Any]]:
        """Yield the base classifier as a function of a float32 batch, in eval mode and with gradients disabled.

        Its optional second argument is the noise level of the batch. For a batch without noise, a model that takes
        `sigma` uses the default of that parameter or, if it has none, the smallest noise level.
        """
        smoothed, dtype = self.smoothed, get_input_dtype(self.smoothed.model)
        noiseless_sigma = None if has_default_sigma(smoothed.model) else smoothed.schedule.levels[-1]

        def run_base_classifier(batch: Tensor, sigma: float | None = noiseless_sigma) -> Any:
            return bind_sigma(smoothed.model, sigma if smoothed.pass_sigma else None)(batch.to(dtype, copy=True))

        with use_eval_mode(smoothed.model, self.inputs.device):
            yield run_base_classifier

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the base classifier's logits for `inputs`, in float32."""
        with self.use_base_classifier() as base_classifier:
            logits = [read_logits(base_classifier(batch), len(batch)) for batch in inputs.split(self.batch_size)]
            return torch.cat(logits).float()

    def is_base_correct(self, inputs: Tensor) -> Tensor:
        """Return whether the base classifier predicts `labels` for each of `inputs`."""
        return predict_class_indices(self.compute_logits(inputs)) == self.labels

    def is_smoothed_correct(self, inputs: Tensor, n: int) -> Tensor:
        """Return whether the smoothed classifier predicts `labels` for each of `inputs`. An abstention is incorrect."""
        predictions = torch.from_numpy(self.smoothed.predict(inputs, n)).to(self.labels)
        return (predictions == self.labels) & (self.labels >= 0)


def compute_true_fraction(mask: Tensor) -> float:
    """Return the fraction of `mask` that is true. It is computed on the CPU, because MPS has no float64."""
    return float(mask.cpu().double().mean())
