"""The directory in which `run` writes a model and its results, in one transaction."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qstrong.data import Dataset
from qstrong.data.paths import expand_home
from qstrong.estimators import QStrongClassifier, storage
from qstrong.exceptions import OutputConflictError
from qstrong.training.checkpoint import delete_checkpoints
from qstrong.utils.io import RUNS_DIRECTORY, check_parent_directories, create_run_directory, lock_directory
from qstrong.utils.transaction import replace_files
from qstrong.workflows.outputs import formats
from qstrong.workflows.outputs.model_directory import TrainingSource, check_model_directory
from qstrong.workflows.outputs.policy import OverwritePolicy

_RECOGNIZERS = {
    "certificates.csv": formats.is_run_certificate_table,
    "label-issues.csv": formats.is_label_issue_table,
    "curve.png": formats.is_run_curve,
    "report.html": formats.is_run_page,
    "review.html": formats.is_review_page,
    "settings.json": formats.is_run_settings,
}


class RunDirectory:
    """Applies the overwrite policy to `path`. If `path` is None, `write_files` creates a new directory in `runs/`.

    Construct it before reading `data_source`, and call `check_data` before training.
    """

    def __init__(self, path: Path | None, data_source: str, policy: OverwritePolicy) -> None:
        self._path, self._data_source = path, data_source
        self._policy = policy
        self.checkpoint_directory = path or RUNS_DIRECTORY
        check_parent_directories(self.checkpoint_directory / "settings.json")
        if path is not None:
            self._check_files(path)

    def check_data(self, dataset: Dataset, train_set: Dataset) -> None:
        """Check that no input image or model of other data would be replaced. The arguments are `TrainingSource`'s."""
        self._data = TrainingSource(self._data_source, dataset, train_set)
        if self._path is None:
            return
        curve_path = self._path / "curve.png"
        if curve_path.exists() and _contains_image(dataset, expand_home(self._data_source), curve_path):
            raise OutputConflictError(
                f"{curve_path} is one of the input images. Choose an --out outside {self._data_source}."
            )
        self._check_files(self._path, self._data)

    def write_files(
        self, classifier: QStrongClassifier, files: Mapping[str, str | bytes], settings: dict[str, Any]
    ) -> Path:
        """Write the model, `files` and settings.json, delete the checkpoints, and return the directory."""
        path = self._path or create_run_directory(Path(self._data_source).resolve().stem)
        settings_text = json.dumps({"format": formats.RUN_FORMAT, **settings}, indent=1, default=str) + "\n"
        model_files = {
            f"model/{name}": content for name, content in self._data.serialize_classifier(classifier).items()
        }
        with lock_directory(path), lock_directory(path / "model"):
            self._check_files(path, self._data)
            old_weights = dict.fromkeys(f"model/{file.name}" for file in storage.find_weight_files(path / "model"))
            replace_files(path, {**old_weights, **model_files, **files, "settings.json": settings_text})
            storage.delete_leftover_files(path / "model")
        with lock_directory(self.checkpoint_directory):
            delete_checkpoints(self.checkpoint_directory, classifier.checkpoint_)
        return path

    def _check_files(self, path: Path, data: TrainingSource | None = None) -> None:
        for name, is_command_output in _RECOGNIZERS.items():
            self._policy.check_regular_file(path / name, is_command_output)
        check_model_directory(path / "model", self._policy, data)


def _contains_image(dataset: Dataset, source_path: Path, image_path: Path) -> bool:
    """Return whether `image_path` is a row of `dataset`, whose row IDs are paths relative to `source_path`."""
    splits = [dataset] if dataset.test is None else [dataset, dataset.test]
    row_paths = (source_path / row_id for split in splits for row_id in split.rows if isinstance(row_id, str))
    return any(row_path.is_file() and row_path.samefile(image_path) for row_path in row_paths)
