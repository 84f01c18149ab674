"""The directory in which `evaluate` writes its page and tables, in one transaction."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from qstrong.utils.io import RUNS_DIRECTORY, check_parent_directories, create_run_directory, lock_directory
from qstrong.utils.transaction import replace_files
from qstrong.workflows.outputs.formats import create_csv_recognizer, is_evaluation_page
from qstrong.workflows.outputs.policy import OverwritePolicy

_RECOGNIZERS = {
    "evaluation.html": is_evaluation_page,
    "attacks.csv": create_csv_recognizer("radius,network,smoothed,certified"),
    "corruptions.csv": create_csv_recognizer("corruption,network,smoothed"),
    "device-noise.csv": create_csv_recognizer("noise,accuracy,changed"),
    "device-certified.csv": create_csv_recognizer("error_probability,shots,radius,certified"),
    "drift.csv": create_csv_recognizer("row,gap,drift"),
}
_TABLES_BY_EVALUATION = {
    "attacks": ["attacks.csv"],
    "corruptions": ["corruptions.csv"],
    "device": ["device-noise.csv", "device-certified.csv", "drift.csv"],
}


class EvaluationDirectory:
    """Applies `policy` to the files of `evaluation_names` in `path`.

    If `path` is None, `write_files` creates runs/`default_name`.
    """

    def __init__(
        self, path: Path | None, default_name: str, evaluation_names: Iterable[str], policy: OverwritePolicy
    ) -> None:
        self._path, self._default_name, self._policy = path, default_name, policy
        check_parent_directories((path or RUNS_DIRECTORY) / "evaluation.html")
        if path is not None:
            table_names = (
                name for evaluation in evaluation_names for name in _TABLES_BY_EVALUATION.get(evaluation, ())
            )
            self._check_files(path, ["evaluation.html", *table_names])

    def write_files(self, files: Mapping[str, str]) -> Path:
        """Write `files`, delete an earlier evaluation's other tables, and return the directory."""
        path = self._path or create_run_directory(self._default_name)
        with lock_directory(path):
            earlier_files = dict.fromkeys(self._check_files(path, files))
            replace_files(path, {**earlier_files, **files})
        return path

    def _check_files(self, path: Path, new_names: Iterable[str]) -> list[str]:
        """Check the files to write and those of an earlier evaluation, and return the names of the latter."""
        earlier_names = [
            name
            for name, is_recognized in _RECOGNIZERS.items()
            if (path / name).is_file() and is_recognized(path / name)
        ]
        for name in (*new_names, *earlier_names):
            self._policy.check_regular_file(path / name, _RECOGNIZERS[name])
        return earlier_names
