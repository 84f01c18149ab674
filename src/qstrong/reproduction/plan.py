"""The configuration of each experiment, and the estimator parameters of each variant."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from qstrong.config import Experiment, TrainingConfig
from qstrong.utils.validation import check_choice, check_integer

# The paper states neither its σ nor its attack radius. Its MNIST radii, at 1,000 noise samples, match this σ.
SIGMA = 0.25
NOISE_SAMPLE_COUNT = 1_000

CE, HUBER, PRINTED_HUBER, DYNCLIP, DYN_SMOOTH, DEFAULT = VARIANTS = (
    "CE",
    "Huber",
    "Huber as printed",
    "DynClip",
    "Dyn+Smooth",
    "qstrong",
)
_UNCLIPPED_QUANTILES = (1.0, 1.0)
# Dyn+Smooth is DynClip's base classifier with another noise schedule, so it is not trained separately.
_PARAMETERS_BY_VARIANT: dict[str, dict[str, Any]] = {
    CE: {"loss": "cross_entropy", "quantile": _UNCLIPPED_QUANTILES},
    HUBER: {"loss": "huber", "quantile": _UNCLIPPED_QUANTILES},
    PRINTED_HUBER: {"loss": "printed_huber", "quantile": _UNCLIPPED_QUANTILES},
    DYNCLIP: {"loss": "huber", "quantile": TrainingConfig.paper_clip_quantiles},
}

# The keys are the format of settings.json. Changing one would prevent existing experiments from resuming.
_SETTINGS_KEY_BY_FIELD = {
    "experiment": "experiment",
    "backbone": "backbone",
    "attack_radius": "attack_radius",
    "max_train_row_count": "rows",
    "max_test_row_count": "test_rows",
    "epochs": "epochs",
    "seed_count": "seeds",
    "noise_rates": "noises",
    "dimensions": "dimensions",
    "trained_variants": "trained",
}


@dataclass(frozen=True)
class Plan:
    """An experiment. It has one trial for each combination of seed, dimension, noise rate and trained variant.

    Attributes:
        attack_radius: The ℓ₂ radius of PGD.
        max_train_row_count: The maximum number of training rows, or None for all of them.
        max_test_row_count: The maximum number of test rows to attack and certify.
        epochs: The number of training epochs, or None for the estimator's default.
        noise_rates: Fractions of flipped labels or, for the manifolds, of outliers.
        dimensions: The intrinsic dimensions of the manifolds. It is empty for the other experiments.
    """

    experiment: Experiment
    backbone: str
    attack_radius: float
    max_train_row_count: int | None = None
    max_test_row_count: int = 1_000
    epochs: int | None = None
    seed_count: int = 3
    noise_rates: tuple[float, ...] = (0.0, 0.2, 0.4)
    dimensions: tuple[int, ...] = ()
    trained_variants: tuple[str, ...] = (*_PARAMETERS_BY_VARIANT, DEFAULT)

    def __post_init__(self) -> None:
        # The messages name the parameters of `reproduce`.
        check_integer("seeds", self.seed_count)
        check_integer("test_rows", self.max_test_row_count)
        if self.max_train_row_count is not None:
            check_integer("rows", self.max_train_row_count, minimum=100)
        TrainingConfig(epochs=self.epochs)

    def to_settings(self) -> dict[str, Any]:
        """Return the fields under their keys in settings.json."""
        return {key: getattr(self, field_name) for field_name, key in _SETTINGS_KEY_BY_FIELD.items()}

    def get_estimator_parameters(self, variant: str) -> dict[str, Any]:
        """Return the parameters of `QStrongClassifier`. The paper's variants use its batch size and a single σ."""
        common_parameters: dict[str, Any] = {"backbone": self.backbone, "epochs": self.epochs}
        if self.experiment == "cifar10":
            common_parameters |= {"augmentation": "crop"}
        if self.experiment == "manifolds":
            common_parameters |= {"scale": 1, "sigma": SIGMA / 2}
        if variant == DEFAULT:
            return common_parameters
        paper_parameters = {"sigma": SIGMA, "batch_size": 128, "consistency": 0, "augmentation": "none"}
        return paper_parameters | common_parameters | _PARAMETERS_BY_VARIANT[variant]


FULL_PLANS = {
    "digits": Plan("digits", "conv4", attack_radius=0.5),
    "mnist": Plan("mnist", "conv4", attack_radius=1.0),
    "cifar10": Plan("cifar10", "resnet18", attack_radius=0.25),
    "manifolds": Plan(
        "manifolds",
        "mlp",
        attack_radius=0.1,
        max_train_row_count=2_000,
        max_test_row_count=500,
        noise_rates=(0.0, 0.1, 0.3),
        dimensions=(1, 2, 4, 8),
        trained_variants=(CE, DYNCLIP, DEFAULT),
    ),
}


def build_plan(experiment: Experiment, quick: bool, **overrides: Any) -> Plan:
    """Return the full or quick plan of `experiment`, with the fields in `overrides` that are not None replaced."""
    check_choice("experiment", experiment, get_args(Experiment))
    plan = FULL_PLANS[experiment]
    if quick:
        plan = replace(
            plan,
            backbone="conv4" if experiment == "digits" else "mlp",
            max_train_row_count=1_000,
            max_test_row_count=50,
            epochs=15,
            seed_count=1,
            noise_rates=plan.noise_rates[::2],
            dimensions=plan.dimensions[1::2],
        )
    return replace(plan, **{name: value for name, value in overrides.items() if value is not None})
