"""Conversion between a fitted classifier and the metadata (`model.json`) and tensors of a saved model.

Every key in this module is part of the file format. The `_*_KEYS` tables map Python names to those keys, so that a
field can be renamed without changing the format. A key is never renamed.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from qstrong.data import Preprocessor, deserialize_preprocessor
from qstrong.estimators import storage
from qstrong.estimators.inference import build_smoothed_classifier, get_device_noise, replace_device_noise
from qstrong.exceptions import CorruptModelError, InvalidParameterError, UnsupportedModelError
from qstrong.models import CUSTOM_BACKBONE, Architecture, QStrongNetwork
from qstrong.quantum import DeviceNoise
from qstrong.smoothing import Calibration, GapSchedule, Int8Scales, Smoothed
from qstrong.utils.devices import translate_allocation_errors
from qstrong.utils.io import redact_path
from qstrong.utils.messages import format_option

# Constructor parameter → key. `device` and `progress` describe a process, not a model, and are not saved.
_PARAMETER_KEYS = {
    "augmentation": "augmentation",
    "backbone": "backbone",
    "batch_size": "batch_size",
    "class_weight": "class_weight",
    "consistency": "consistency",
    "effort": "effort",
    "epochs": "epochs",
    "gate": "gate",
    "learning_rate": "learning_rate",
    "loss": "loss",
    "precision": "precision",
    "quantile": "quantile",
    "radii": "radii",
    "random_state": "random_state",
    "scale": "scale",
    "sigma": "sigma",
    "steering": "steering",
    "weight_decay": "weight_decay",
}
# Dataclass field → key.
_ARCHITECTURE_KEYS = {
    "backbone": "backbone",
    "input_shape": "shape",
    "class_count": "classes",
    "feature_count": "features",
    "hilbert_dimension": "dimension",
    "standardize_input": "normalise",
    "pretrained": "pretrained",
}
_SCHEDULE_KEYS = {"levels": "levels", "kappa": "kappa", "beta": "beta", "thresholds": "thresholds"}
_DEVICE_NOISE_KEYS = {
    "depolarizing": "depolarizing",
    "dephasing": "dephasing",
    "readout_error": "readout_error",
    "shots": "shots",
}
_CALIBRATION_KEYS = {
    "schedule": "schedule",
    "accuracy": "accuracy",
    "best_fixed_sigma": "best_fixed_sigma",
    "best_fixed_accuracy": "best_fixed_accuracy",
    "radii": "radii",
}
# Relative to the largest reference feature. It allows for a GPU's rounding.
_REFERENCE_OUTPUT_TOLERANCE = 0.02


class SerializableClassifier(Protocol):
    """The part of `QStrongClassifier` that is saved and restored."""

    classes_: np.ndarray
    target_name_: str | None
    preprocessor_: Preprocessor
    network_: QStrongNetwork
    smoothed_: Smoothed
    radii_: tuple[float, ...]
    coverage_: str
    label_noise_: float
    history_: pd.DataFrame
    data_fingerprints_: tuple[str, ...]
    checksum_: str | None
    checkpoint_: Path | None

    def set_params(self, **parameters: Any) -> Any: ...


def serialize_classifier(classifier: SerializableClassifier) -> dict[str, bytes]:
    """Return the content of each file of the model directory by name."""
    return storage.serialize_model(serialize_metadata(classifier), classifier.network_.state_dict())


def serialize_metadata(classifier: SerializableClassifier) -> dict[str, Any]:
    """Return the fields of `model.json`. `label_issues_` is omitted: it holds the training rows' index and labels."""
    smoothed = classifier.smoothed_
    device_noise = get_device_noise(smoothed)
    return {
        "qstrong": version("qstrong"),
        "parameters": serialize_parameters(classifier),
        "target": classifier.target_name_,
        "data_fingerprints": classifier.data_fingerprints_,
        "classes": {"dtype": classifier.classes_.dtype.str, "values": classifier.classes_.tolist()},
        "encoding": classifier.preprocessor_.to_json(),
        "architecture": _serialize_fields(classifier.network_.architecture, _ARCHITECTURE_KEYS),
        "probe": _compute_reference_output(classifier.network_),
        "smoothing": {
            "schedule": _serialize_fields(smoothed.schedule, _SCHEDULE_KEYS),
            "precision": smoothed.precision,
            "gap": smoothed.gap,
            "scales": smoothed.scales and smoothed.scales.to_json(),
            "device_noise": device_noise and _serialize_fields(device_noise, _DEVICE_NOISE_KEYS),
        },
        "calibration": smoothed.calibration and _serialize_fields(smoothed.calibration, _CALIBRATION_KEYS),
        "radii": classifier.radii_,
        "coverage": classifier.coverage_,
        "label_noise": None if math.isnan(classifier.label_noise_) else classifier.label_noise_,
        "history": classifier.history_.to_dict("list"),
    }


def serialize_parameters(classifier: SerializableClassifier) -> dict[str, Any]:
    """Return the constructor parameters that determine the model, by key. A module or `RandomState` becomes None."""
    parameters = _serialize_fields(classifier, _PARAMETER_KEYS)
    if isinstance(parameters["backbone"], nn.Module):
        parameters["backbone"] = None
    elif isinstance(parameters["backbone"], str):
        parameters["backbone"] = redact_path(parameters["backbone"])
    if isinstance(parameters["random_state"], np.random.RandomState):
        parameters["random_state"] = None
    if isinstance(parameters["class_weight"], Mapping):
        # The keys of a JSON object are strings, and a label need not be one.
        parameters["class_weight"] = list(parameters["class_weight"].items())
    return parameters


def restore_classifier(
    classifier: SerializableClassifier, directory: Path, backbone: nn.Module | None, device: torch.device
) -> None:
    """Set the parameters and fitted attributes of `classifier` to those of the model in `directory`."""
    metadata, tensors = storage.read_model(directory)
    with _translate_schema_errors(directory):
        format_version = metadata["format_version"]
        parameters = _deserialize_fields(metadata["parameters"], _PARAMETER_KEYS)
        if isinstance(parameters["sigma"], dict):
            parameters["sigma"] = _deserialize_schedule(parameters["sigma"], format_version)
        if isinstance(parameters.get("class_weight"), tuple):
            parameters["class_weight"] = {
                _deserialize_label(label): weight for label, weight in parameters["class_weight"]
            }
        classifier.checksum_, classifier.checkpoint_ = metadata["checksum"], None
        classifier.data_fingerprints_ = tuple(metadata.get("data_fingerprints", ()))
        classifier.target_name_, classifier.coverage_ = metadata["target"], str(metadata["coverage"])
        classifier.classes_ = _deserialize_classes(metadata["classes"])
        classifier.preprocessor_ = deserialize_preprocessor(metadata["encoding"])
        classifier.radii_ = tuple(metadata["radii"])
        classifier.label_noise_ = math.nan if metadata["label_noise"] is None else float(metadata["label_noise"])
        classifier.history_ = pd.DataFrame(metadata["history"])
        architecture = Architecture(**_deserialize_fields(metadata["architecture"], _ARCHITECTURE_KEYS))
        reference_output = np.array(metadata["probe"], dtype=float)
        smoothing = metadata["smoothing"]
        schedule = _deserialize_schedule(smoothing["schedule"], format_version)
        smoothing_arguments = schedule, smoothing["precision"], smoothing["gap"]
        scales = Int8Scales.from_json(smoothing["scales"]) if smoothing["precision"] == "int8" else None
        device_noise = None if format_version == 1 else _deserialize_device_noise(smoothing["device_noise"])
        calibration = _deserialize_calibration(metadata["calibration"], format_version)

    expected_shapes = classifier.preprocessor_.shape, classifier.classes_.shape
    if (architecture.input_shape, (architecture.class_count,)) != expected_shapes:
        raise storage.build_corruption_error(directory, "the architecture does not match the input shape or classes")
    classifier.set_params(**(parameters if backbone is None else {**parameters, "backbone": backbone}))
    classifier.network_ = _load_network(directory, architecture, tensors, backbone, device)
    if backbone is not None:
        _check_reference_output(directory, classifier.network_, reference_output)
    try:
        classifier.smoothed_ = build_smoothed_classifier(
            classifier.network_, classifier.preprocessor_, *smoothing_arguments
        )
        if scales is not None:
            classifier.smoothed_ = classifier.smoothed_.with_scales(scales)
    except InvalidParameterError as error:
        raise storage.build_corruption_error(directory, _summarize_error(error)) from error
    classifier.smoothed_ = replace_device_noise(classifier.smoothed_, device_noise)
    classifier.smoothed_.calibration = calibration


def _serialize_fields(instance: object, keys: dict[str, str]) -> dict[str, Any]:
    values = {key: getattr(instance, name) for name, key in keys.items()}
    return {
        key: _serialize_fields(value, _SCHEDULE_KEYS) if isinstance(value, GapSchedule) else value
        for key, value in values.items()
    }


def _deserialize_fields(saved: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """Return keyword arguments, with lists as tuples. A key that an older format lacks leaves its field's default."""
    values = {name: saved[key] for name, key in keys.items() if key in saved}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _deserialize_device_noise(saved: dict[str, Any] | None) -> DeviceNoise | None:
    # Every key is required: a default would define a different smoothed classifier.
    return None if saved is None else DeviceNoise(**{name: saved[key] for name, key in _DEVICE_NOISE_KEYS.items()})


def _deserialize_schedule(saved: dict[str, Any], format_version: int) -> GapSchedule:
    # Every key is required: a default would define a different smoothed classifier. Format 1 has no thresholds.
    saved = {**saved, "thresholds": ()} if format_version == 1 else saved
    return GapSchedule(**{name: saved[key] for name, key in _SCHEDULE_KEYS.items()})


def _deserialize_calibration(saved: dict[str, Any] | None, format_version: int) -> Calibration | None:
    if saved is None:
        return None
    values = _deserialize_fields(saved, _CALIBRATION_KEYS)
    return Calibration(**{**values, "schedule": _deserialize_schedule(values["schedule"], format_version)})


def _deserialize_classes(saved: dict[str, Any]) -> np.ndarray:
    return np.array(list(map(_deserialize_label, saved["values"])), dtype=saved["dtype"])


def _deserialize_label(saved: Any) -> Any:
    return pd.Interval(**saved) if isinstance(saved, dict) else saved


@contextmanager
def _translate_schema_errors(directory: Path) -> Iterator[None]:
    """Report a missing key, or a value of an invalid type or range, as a corrupt model. Use it only around parsing."""
    try:
        yield
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise storage.build_corruption_error(directory, _summarize_error(error)) from error


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def _load_network(
    directory: Path,
    architecture: Architecture,
    tensors: dict[str, Tensor],
    backbone: nn.Module | None,
    device: torch.device,
) -> QStrongNetwork:
    if architecture.backbone == CUSTOM_BACKBONE and backbone is None:
        raise UnsupportedModelError(
            f"{directory} has a custom backbone, and model files contain no code. Load it in Python with "
            "qstrong.load(path, backbone=module)."
        )
    if architecture.backbone != CUSTOM_BACKBONE and backbone is not None:
        raise InvalidParameterError(
            f"{directory} has the built-in {architecture.backbone} backbone. Omit {format_option('backbone')}."
        )
    with torch.random.fork_rng([]), translate_allocation_errors():
        network = QStrongNetwork(architecture, backbone)
        try:
            with translate_allocation_errors():
                # Format 1 has no energy scale.
                network.load_state_dict({"head.energy_scale": torch.ones(()), **tensors})
        except RuntimeError as error:  # PyTorch's error for missing, unexpected or misshapen tensors.
            raise _build_weight_mismatch_error(directory, architecture, _summarize_error(error)) from error
        return network.to(device).eval()


def _build_weight_mismatch_error(
    directory: Path, architecture: Architecture, cause: str
) -> CorruptModelError | UnsupportedModelError:
    if architecture.backbone == CUSTOM_BACKBONE:
        return UnsupportedModelError(f"The backbone does not match the model at {directory} ({cause}).")
    return storage.build_corruption_error(directory, cause)


def _check_reference_output(directory: Path, network: QStrongNetwork, expected: np.ndarray) -> None:
    with torch.random.fork_rng([]), translate_allocation_errors():
        actual = np.array(_compute_reference_output(network))
    if not np.abs(actual - expected).max() <= _REFERENCE_OUTPUT_TOLERANCE * np.abs(expected).max():
        cause = "with the saved weights, its output on a fixed input differs from the saved output"
        raise _build_weight_mismatch_error(directory, network.architecture, cause)


def _compute_reference_output(network: QStrongNetwork) -> list[float] | None:
    """Return a custom backbone's features for a fixed input, or None for any other backbone.

    The weights alone would also load into a module with different activation functions.
    """
    if network.architecture.backbone != CUSTOM_BACKBONE:
        return None
    input_shape = network.architecture.input_shape
    reference_input = torch.arange(math.prod(input_shape)).add(1).sin().view(1, *input_shape)
    with torch.no_grad():
        return network.compute_features(reference_input.to(next(network.head.parameters())))[0].tolist()
