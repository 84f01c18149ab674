"""The output directory of a reproduction: its settings, one file per finished trial, and the results."""

import json
import re
from pathlib import Path
from typing import Any

from qstrong.data import load_training_data
from qstrong.exceptions import InvalidDataError, OutputConflictError
from qstrong.reproduction.columns import OPTIONAL_COLUMNS
from qstrong.reproduction.plan import Plan
from qstrong.utils.io import check_parent_directories, lock_directory, redact_path, write_atomically
from qstrong.utils.messages import format_option
from qstrong.utils.transaction import replace_files
from qstrong.workflows.outputs import formats
from qstrong.workflows.outputs.model_directory import hash_dataset
from qstrong.workflows.outputs.policy import OverwritePolicy

_TRIAL_FILE_PATTERN = re.compile(r".+-[\d.]+-(all|\d+)-\d+\.json")


def _is_settings_file(path: Path) -> bool:
    settings = formats.read_json_object(path)
    # Release 0.1 wrote no `format` field.
    has_legacy_keys = {"experiment", "attack_radius", "noises", "trained", "data"} <= settings.keys()
    return settings["format"] == formats.REPRODUCTION_FORMAT if "format" in settings else has_legacy_keys


_RECOGNIZERS = {
    "settings.json": _is_settings_file,
    "trials.csv": formats.create_csv_recognizer("noise,seed,variant", "|".join(OPTIONAL_COLUMNS)),
    "report.html": formats.is_reproduction_page,
}


class ReproductionDirectory:
    """Resumes the experiment in `path` if only its number of seeds differs. Other content needs `force`.

    Nothing is written before the first trial finishes, so bad input leaves `path` unchanged.
    """

    def __init__(self, path: Path, plan: Plan, source: str | None, force: bool) -> None:
        self._path, self._source, self._policy = path, source, OverwritePolicy([source], force)
        data_settings = {"data": source and redact_path(source), "data_fingerprint": source and _hash_source(source)}
        settings = {"format": formats.REPRODUCTION_FORMAT, **plan.to_settings(), **data_settings}
        # The round trip converts tuples to lists, so that the settings compare equal to saved ones.
        self._settings = json.loads(json.dumps(settings))
        check_parent_directories(path / "trials" / "trial.json")
        self._check_files()

    def has_trial(self, name: str) -> bool:
        return self._has_same_settings() and (self._path / "trials" / name).exists()

    def read_trial(self, name: str) -> list[dict[str, Any]]:
        trial_path = self._path / "trials" / name
        try:
            return json.loads(trial_path.read_bytes())
        except ValueError as error:
            raise InvalidDataError(f"{trial_path} is corrupt ({error}). Delete it to run that trial again.") from error

    def write_trial(self, name: str, records: list[dict[str, Any]]) -> None:
        with lock_directory(self._path):
            self._check_files()
            if not self._has_same_settings():
                trial_paths = self._path.glob("trials/*.json")
                stale_names = [
                    f"trials/{path.name}" for path in trial_paths if _TRIAL_FILE_PATTERN.fullmatch(path.name)
                ]
                files_to_delete = dict.fromkeys([*stale_names, *_RECOGNIZERS])
                replace_files(self._path, {**files_to_delete, "settings.json": _format_json(self._settings)})
            write_atomically(self._path / "trials" / name, _format_json(records))

    def write_results(self, trials_csv: str, report_html: str) -> None:
        with lock_directory(self._path):
            self._check_files()
            files = {
                "settings.json": _format_json(self._settings),
                "trials.csv": trials_csv,
                "report.html": report_html,
            }
            replace_files(self._path, files)

    def _check_files(self) -> None:
        for name, is_own_output in _RECOGNIZERS.items():
            self._policy.check_regular_file(self._path / name, is_own_output)
        if not (self._policy.force or self._has_same_settings()) and any(self._path.glob("[!.]*")):
            raise OutputConflictError(
                f"{self._path} is not empty, and does not contain this experiment with these settings. "
                f"Choose another {format_option('out')}, or replace its results with {format_option('force', True)}."
            )

    def _has_same_settings(self) -> bool:
        saved_settings = formats.read_json_object(self._path / "settings.json")
        # Release 0.1 identified the data by its absolute path.
        if "format" not in saved_settings and saved_settings.get("data") == self._source:
            saved_settings |= {name: self._settings[name] for name in ("format", "data_fingerprint")}
        return saved_settings | {name: self._settings[name] for name in ("seeds", "data")} == self._settings


def _hash_source(source: str) -> str:
    dataset = load_training_data(source)
    return "".join(hash_dataset(split) for split in (dataset, dataset.test) if split is not None)


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"
