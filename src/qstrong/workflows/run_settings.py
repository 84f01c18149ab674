"""The mapping from a run's configuration to the keys of settings.json."""

from importlib.metadata import version
from typing import Any

from qstrong.config import CorruptionConfig, RunConfig
from qstrong.estimators import QStrongClassifier
from qstrong.utils.io import redact_path
from qstrong.workflows.fitting import LabeledSourceConfig


def serialize_run_settings(
    source: LabeledSourceConfig, corruption: CorruptionConfig, classifier: QStrongClassifier, config: RunConfig
) -> dict[str, Any]:
    """Return the settings of a run, without absolute paths. The keys are a file format, and must not be renamed."""
    return {
        "data": redact_path(source.data),
        "target": source.target,
        "drop": source.drop,
        "keep": source.keep,
        "image_size": source.image_size,
        "verified": tuple(redact_path(str(path)) for path in source.verified),
        "skip_unlabeled": source.skip_unlabeled,
        "label_noise": corruption.label_noise,
        "input_noise": corruption.input_noise,
        "outliers": corruption.outliers,
        "augmentation": classifier.augmentation,
        "backbone": redact_path(str(classifier.backbone)),
        "batch_size": classifier.batch_size,
        "class_weight": classifier.class_weight,
        "consistency": classifier.consistency,
        "device": classifier.device,
        "effort": classifier.effort,
        "epochs": len(classifier.history_),
        "gate": classifier.gate,
        "learning_rate": classifier.learning_rate,
        "loss": classifier.loss,
        "precision": classifier.precision,
        "progress": classifier.progress,
        "quantile": classifier.quantile,
        "radii": classifier.radii,
        "random_state": classifier.random_state,
        "scale": classifier.scale,
        "sigma": classifier.sigma,
        "steering": classifier.steering,
        "weight_decay": classifier.weight_decay,
        "rows": config.rows,
        "n": config.n,
        "alpha": config.alpha,
        "full": config.full,
        "evaluate": config.evaluate,
        "schedule": str(classifier.smoothed_.schedule),
        "qstrong": version("qstrong"),
        "torch": version("torch"),
    }


def select_applied_settings(settings: dict[str, Any], classifier: QStrongClassifier) -> dict[str, Any]:
    """Return the `settings` of `serialize_run_settings` that were set and that had an effect on `classifier`."""
    is_clipped = bool((classifier.history_["quantile"] < 1).any())
    conditions = {
        **{name: settings[name] for name in ("skip_unlabeled", "label_noise", "input_noise", "outliers", "evaluate")},
        "augmentation": len(classifier.preprocessor_.shape) == 3,
        "gate": len(classifier.smoothed_.schedule.levels) > 1,
        "quantile": is_clipped,
        "steering": is_clipped,
        "progress": False,
    }
    return {name: value for name, value in settings.items() if value not in (None, ()) and conditions.get(name, True)}
