"""The overwrite policy of every command."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from qstrong.exceptions import OutputConflictError
from qstrong.utils.io import check_parent_directories
from qstrong.utils.messages import format_option
from qstrong.workflows.outputs.formats import Recognizer
lazy from qstrong.data.paths import expand_home


class OverwritePolicy:
    """A command may replace its own earlier output and, with `force`, any other file. It never replaces an input.

    Args:
        input_paths: the files and directories that the command reads. None and nonexistent paths are ignored.
    """

    def __init__(self, input_paths: Iterable[str | Path | None], force: bool) -> None:
        self.force = force
        self._input_paths = [expand_home(path) for path in input_paths if path]

    def check_file(self, path: Path, is_command_output: Recognizer, option: str = "out") -> None:
        """Raise OutputConflictError if the command may not write `path`, which is the value of `option`.

        Call this before the computation starts, and again before writing.
        """
        check_parent_directories(path)
        output_option, force_option = format_option(option), format_option("force", True)
        for parent in path.parents:
            # "missing/../data.csv" does not exist for the checks below, but a write resolves it to "data.csv".
            if parent.name == ".." and not parent.is_dir():
                raise OutputConflictError(
                    f"Cannot write {path}: the directory {parent.parent} does not exist. "
                    f"Pass {output_option} without '..'."
                )
        if path.is_dir():
            raise OutputConflictError(
                f"Cannot write the file {path}: it is a directory. Choose another {output_option}."
            )
        if not path.is_file():  # A new file, a pipe or a device.
            return
        is_recognized = is_command_output(path)
        # A command never reads its own output format from an input directory, so such a file is not an input.
        input_files = self._input_paths if is_recognized else _iter_files(self._input_paths)
        if any(input_file.is_file() and input_file.samefile(path) for input_file in input_files):
            raise OutputConflictError(
                f"Cannot replace {path}: it is one of the inputs, or part of one. Choose another {output_option}; "
                f"{force_option} does not apply."
            )
        if not (is_recognized or self.force or path.stat().st_size == 0):
            raise OutputConflictError(
                f"{path} exists and is not an output of this command. Choose another {output_option}, "
                f"or replace it with {force_option}."
            )

    def check_regular_file(self, path: Path, is_command_output: Recognizer) -> None:
        """As `check_file`, for a file of an output directory, which cannot be a pipe or a device."""
        self.check_file(path, is_command_output)
        if path.exists() and not path.is_file():
            raise OutputConflictError(
                f"Cannot replace {path}: it is not a regular file. Choose another {format_option('out')}."
            )


def _iter_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths` and all the files below them, through symlinks. Each directory is visited once."""
    visited_directories: set[str] = set()
    for path in paths:
        yield path
        for directory, directory_names, file_names in path.walk(follow_symlinks=True):
            if (real_path := os.path.realpath(directory)) in visited_directories:
                directory_names.clear()
            else:
                visited_directories.add(real_path)
                yield from (directory / name for name in file_names)
