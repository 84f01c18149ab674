"""The directory in which `train` or `run` saves a model."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data import Dataset, compute_fingerprint, encode_labels, fit_encoding
from qstrong.data.paths import expand_home
from qstrong.estimators import QStrongClassifier, load, storage
from qstrong.estimators.serialization import serialize_classifier
from qstrong.exceptions import OutputConflictError, QStrongError
from qstrong.utils.io import hash_files
from qstrong.utils.subsampling import sample_row_indices
from qstrong.workflows.outputs.formats import read_json_object
from qstrong.workflows.outputs.policy import OverwritePolicy

logger = logging.getLogger(__name__)

_MAX_SCORED_ROW_COUNT = 200
# Four standard errors of an accuracy on that many rows, and a margin for the lag of the recorded running mean.
_ACCURACY_TOLERANCE = 0.2


class TrainingSource:
    """A job's training rows, and the fingerprints that identify its data.

    Args:
        dataset: the data as read from `data_source`.
        train_set: the rows to fit, after any split and injected noise.
    """

    def __init__(self, data_source: str, dataset: Dataset, train_set: Dataset) -> None:
        self.train_set, source_path = train_set, expand_home(data_source)
        # The file's hash does not depend on --drop or --keep, and the values' hash not on the file format.
        file_hashes = [hash_files([source_path])] if source_path.is_file() else []
        self.fingerprints = (hash_dataset(dataset), *file_hashes)

    def serialize_classifier(self, classifier: QStrongClassifier) -> dict[str, bytes]:
        """Record the fingerprints in `classifier`, and return the content of each model file by name."""
        classifier.data_fingerprints_ = self.fingerprints
        return serialize_classifier(classifier)


def check_model_directory(directory: Path, policy: OverwritePolicy, data: TrainingSource | None = None) -> None:
    """Apply `policy` to `model.json`. Given `data`, a model of other data or another target needs `force` too."""
    policy.check_regular_file(directory / "model.json", storage.is_model_metadata)
    metadata = read_json_object(directory / "model.json")
    if data is None or policy.force or not metadata:  # It is empty if there is no model, or a corrupt one.
        return
    cause: str | None
    if (target := metadata.get("target")) not in (None, data.train_set.target):
        cause = f"for the target {target!r}"
    elif (fingerprints := metadata.get("data_fingerprints")) and isinstance(fingerprints, list):
        cause = None if any(fingerprint in data.fingerprints for fingerprint in fingerprints) else "on other data"
    else:
        cause = None if _matches_training_data(directory, metadata, data.train_set) else "on other rows"
    if cause:
        raise OutputConflictError(
            f"{directory} holds a model that was trained {cause}. Choose another --out, or replace it with --force."
        )


def write_model_directory(
    directory: Path, policy: OverwritePolicy, data: TrainingSource, classifier: QStrongClassifier
) -> None:
    """Save `classifier`, after repeating `check_model_directory` under the directory's lock."""
    storage.write_model(
        directory, data.serialize_classifier(classifier), lambda: check_model_directory(directory, policy, data)
    )
    if classifier.checkpoint_ is not None:  # write_model keeps the checkpoints in runs/, which jobs share.
        classifier.checkpoint_.unlink(missing_ok=True)


def hash_dataset(dataset: Dataset) -> str:
    """Return one hash of all the inputs and labels. No hash of a single row is stored."""
    labels = list(map(str, np.asarray(dataset.y).tolist()))
    if isinstance(dataset.x, pd.DataFrame):
        row_hashes = pd.util.hash_pandas_object(dataset.x, index=False).to_numpy()
        return compute_fingerprint(row_hashes, list(map(str, dataset.x.columns)), labels)
    return compute_fingerprint(dataset.x, dataset.x.shape, labels)


def _matches_training_data(directory: Path, metadata: dict[str, Any], train_set: Dataset) -> bool:
    """Compare `train_set` with what a model without fingerprints (format 1, or saved in Python) records of its data.

    That is the classes and each numeric column's median or, without such columns, the training accuracy.
    """
    try:
        class_names = map(str, encode_labels(train_set.y)[0].tolist())
        if set(class_names) != set(map(str, metadata["classes"]["values"])):
            return False
        if saved_medians := _get_column_medians(metadata["encoding"]):
            # The columns that a reader keeps can differ between releases.
            encoding = fit_encoding(train_set.x).to_json()
            rounded_medians = _get_column_medians(encoding)
            frame = pd.DataFrame(train_set.x).set_axis([column["name"] for column in encoding["columns"]], axis=1)
            common_names = rounded_medians.keys() & saved_medians.keys()
            # Format 1 stores exact medians.
            return bool(common_names) and all(
                saved_medians[name] in (rounded_medians[name], frame[name].quantile(0.5, interpolation="lower"))
                for name in common_names
            )
        sample = train_set.take(sample_row_indices(len(train_set), _MAX_SCORED_ROW_COUNT, np.random.default_rng(0)))
        accuracy = np.mean(load(directory, device="cpu").predict(sample.x) == sample.y)
        return bool(accuracy >= metadata["history"]["agreement"][-1] - _ACCURACY_TOLERANCE)
    # The model is corrupt, or rejects these inputs.
    except (AttributeError, LookupError, TypeError, QStrongError) as error:
        logger.info("Cannot compare the model in %s with the training data: %r", directory, error)
        return False


def _get_column_medians(encoding: dict[str, Any]) -> dict[str, float]:
    return {column["name"]: column["centre"] for column in encoding.get("columns", ()) if "centre" in column}
