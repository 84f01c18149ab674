"""The destinations of a command's table and review page."""

import sys
from pathlib import Path

lazy import pandas as pd

from qstrong.exceptions import OutputConflictError
from qstrong.utils.io import write_atomically
from qstrong.workflows.outputs.formats import Recognizer, is_review_page
from qstrong.workflows.outputs.policy import OverwritePolicy
lazy from qstrong.data import format_csv


class TableOutput:
    """A CSV file at `path`, or standard output. `policy` is applied on construction, and again before writing."""

    def __init__(self, path: Path | None, policy: OverwritePolicy, is_command_output: Recognizer) -> None:
        self._path, self._policy, self._is_command_output = path, policy, is_command_output
        if path is not None:
            policy.check_file(path, is_command_output)

    def write_table(self, table: pd.DataFrame) -> None:
        text = format_csv(table)
        if self._path is None:
            sys.stdout.write(text)
        else:
            self._policy.check_file(self._path, self._is_command_output)
            write_atomically(self._path, text)


class ReviewPageOutput:
    """The review page at `path`, which must differ from `table_path`. `policy` is applied as by `TableOutput`."""

    def __init__(self, path: Path, policy: OverwritePolicy, table_path: Path | None) -> None:
        self._path, self._policy = path, policy
        policy.check_file(path, is_review_page, "report")
        if table_path is not None and path.resolve() == table_path.resolve():
            raise OutputConflictError(f"--report and --out both name {path}. Choose two different files.")

    def write_page(self, page: str) -> None:
        self._policy.check_file(self._path, is_review_page, "report")
        write_atomically(self._path, page)
