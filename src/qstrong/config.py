"""Defaults of the library and the command line. This module does not import PyTorch, so help starts quickly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Literal, get_args

from qstrong.exceptions import InvalidParameterError
from qstrong.utils.validation import check_choice, check_integer, check_positive

Precision = Literal["float32", "bfloat16", "float16", "int8"]
BackendName = Literal["auto", "eager", "fused", "compiled"]
ClipSchedule = Literal["time", "gap"]
Loss = Literal["adaptive", "cross_entropy", "huber", "printed_huber", "catoni", "phuber", "gce"]
Augmentation = Literal["warp", "crop", "none"]
Effort = Literal["quick", "standard", "best"]
EvaluationName = Literal["attacks", "corruptions", "device"]
Experiment = Literal["digits", "mnist", "cifar10", "manifolds"]

# Follows a column's name in the heading of its per-feature bound, in a certificates file.
FEATURE_BOUND_SUFFIX = " alone may change by"


@dataclass(frozen=True)
class SamplingConfig:
    """`n` is the maximum sample count per noise level and input; `alpha` is each certificate's error probability."""

    n: int = 100_000
    alpha: float = 0.001

    def __post_init__(self) -> None:
        check_integer("n", self.n)
        if not (isinstance(self.alpha, Real) and 0 < float(self.alpha) < 0.5):
            raise InvalidParameterError(f"alpha must lie between 0 and 0.5, not {self.alpha!r}.")


@dataclass(frozen=True)
class TrainingConfig:
    """The training parameters of `QStrongClassifier`. A field that is None is derived from the data and the loss."""

    effort: Effort = "standard"
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 3e-3
    weight_decay: float | None = None
    loss: Loss = "adaptive"
    quantile: tuple[float, float] | None = None
    steering: ClipSchedule = "time"
    consistency: float = 1.0
    augmentation: Augmentation = "warp"

    paper_clip_quantiles: ClassVar[tuple[float, float]] = (0.95, 0.80)

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_integer("epochs", self.epochs)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, minimum=2)
        check_positive("learning_rate", self.learning_rate)
        check_choice("effort", self.effort, get_args(Effort))
        check_choice("loss", self.loss, get_args(Loss))
        check_choice("steering", self.steering, get_args(ClipSchedule))
        check_choice("augmentation", self.augmentation, get_args(Augmentation))
        if not all(
            isinstance(value, Real) and float(value) >= 0 for value in (self.weight_decay or 0, self.consistency)
        ):
            raise InvalidParameterError("weight_decay and consistency must be numbers of at least 0.")
        if self.quantile is None:
            return
        if not (isinstance(self.quantile, tuple | list) and len(self.quantile) == 2):
            raise InvalidParameterError(f"quantile must be a pair such as (0.95, 0.8), not {self.quantile!r}.")
        if not all(isinstance(quantile, Real) and 0 < float(quantile) <= 1 for quantile in self.quantile):
            raise InvalidParameterError(f"Each quantile must be above 0 and at most 1, not {self.quantile!r}.")


@dataclass(frozen=True)
class TrainingRecipe:
    """The defaults that depend on the backbone.

    Attributes:
        total_weight_decay: The product of weight decay, peak learning rate and step count.
        beta2: AdamW's decay of the squared gradients.
        epoch_factor: Multiplies the default number of epochs.
        batch_size_factor: The default batch size over the square root of the row count.
    """

    learning_rate: float = TrainingConfig.learning_rate
    consistency: float = TrainingConfig.consistency
    total_weight_decay: float = 6.0
    beta2: float = 0.999
    epoch_factor: float = 1.0
    batch_size_factor: int = 2


DEFAULT_RECIPE = TrainingRecipe()
# One noise sample per row allows larger batches. A table's gradients shrink within a few hundred steps, and a long
# memory of the large ones would let weight decay erase a rare class.
TABULAR_RECIPE = TrainingRecipe(
    learning_rate=0.015, consistency=0.0, total_weight_decay=4.0, beta2=0.95, epoch_factor=1.25, batch_size_factor=4
)


@dataclass(frozen=True)
class TrainingPreset:
    """The defaults that a value of `effort` selects.

    Attributes:
        epoch_multiplier: Scales the default number of epochs.
        image_sigmas: The noise levels for images.
        adversarial_epsilon_ratio: The ℓ₂ norm of the adversarial perturbation of an image's second noise sample
            (SmoothAdv), as a multiple of the largest σ. 0 disables it.
        max_image_batch_size: The largest default batch size of a convolutional network.
        max_validation_rows: The largest number of rows held out for calibration.
        calibration_sample_count: Noise samples per validation row and noise level.
    """

    epoch_multiplier: float
    image_sigmas: tuple[float, ...]
    adversarial_epsilon_ratio: float
    max_image_batch_size: int
    max_validation_rows: int
    calibration_sample_count: int


PRESETS: dict[Effort, TrainingPreset] = {
    "quick": TrainingPreset(1 / 3, (0.5, 0.25), 0, 128, 250, 200),
    "standard": TrainingPreset(1, (0.5, 0.25), 0, 128, 500, 400),
    "best": TrainingPreset(8, (0.7, 0.5), 1.5, 512, 1_000, 1_000),
}


@dataclass(frozen=True)
class FitConfig:
    """The estimator's defaults that do not depend on `effort`."""

    # A table or a tiny image has little redundancy with which to average noise out. The tabular backbone has its own.
    small_input_sigmas: tuple[float, ...] = (0.25, 0.125)
    # One level needs no calibration, for which a large backbone is too slow.
    pretrained_sigmas: tuple[float, ...] = (0.25,)
    validation_fraction: float = 0.1
    # The loss of accuracy at radius 0 that a table's schedule may have on the validation rows.
    max_table_accuracy_loss: float = 0.007


@dataclass(frozen=True)
class DataSourceConfig:
    """A command's data source, and the options for reading it."""

    data: str
    target: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    image_size: int | None = None


@dataclass(frozen=True)
class CorruptionConfig:
    """Noise to inject into training data: a fraction of flipped labels, a Student's t scale, a fraction of outliers."""

    label_noise: float = 0.0
    input_noise: float = 0.0
    outliers: float = 0.0

    def __post_init__(self) -> None:
        for name, fraction in {"label_noise": self.label_noise, "outliers": self.outliers}.items():
            if not 0 <= fraction <= 1:
                raise InvalidParameterError(f"{name} must be a fraction from 0 to 1, not {fraction!r}.")
        if not 0 <= self.input_noise < math.inf:
            raise InvalidParameterError(f"input_noise must be a finite number of at least 0, not {self.input_noise!r}.")


@dataclass(frozen=True)
class EvaluationConfig:
    """The size of an evaluation, and the severity at which it reads CIFAR-10-C."""

    rows: int = 500
    n: int = 2_000
    severity: int = 3
    seed: int = 0

    pretrained_rows: ClassVar[int] = 2

    def __post_init__(self) -> None:
        SamplingConfig(self.n)
        check_integer("rows", self.rows)
        check_integer("seed", self.seed, minimum=0)
        if self.severity not in range(1, 6):
            raise InvalidParameterError(f"severity must be an integer from 1 to 5, not {self.severity!r}.")


@dataclass(frozen=True)
class RunConfig:
    """The test split and certification options of a run. A field that is None is derived from the backbone."""

    rows: int | None = None
    n: int | None = None
    alpha: float = SamplingConfig.alpha
    full: bool | None = None
    evaluate: bool = False

    default_rows: ClassVar[int] = 1_000
    default_n: ClassVar[int] = 10_000
    pretrained_seconds: ClassVar[int] = 600
    test_fraction: ClassVar[float] = 0.3
    max_test_rows: ClassVar[int] = 10_000
    seed: ClassVar[int] = 0

    def __post_init__(self) -> None:
        SamplingConfig(self.default_n if self.n is None else self.n, self.alpha)
        if self.rows is not None:
            check_integer("rows", self.rows)
