"""Atomic replacement of several files in a directory that may also hold unrelated files.

A rename changes only one path, so for the duration of the transaction each destination is a symlink through one
switch, `.qstrong-transaction/current`:

1. Stage the existing files in `old/` and the new ones in `new/`, and point `current` at `old/`.
2. Replace each destination with a symlink into `current`. Its content does not change.
3. Commit: point `current` at `new/`.
4. Replace each symlink with the regular file that it points at, and delete the staging directory.

After a kill at any step, every program reads all the old files or all the new ones. The next transaction does step 4.
"""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from qstrong.utils.io import write_atomically

_STAGING_NAME = ".qstrong-transaction"
_MANIFEST_NAME = "destinations.json"


def replace_files(directory: Path, contents: Mapping[str, str | bytes | None]) -> None:
    """Write `contents`, keyed by path relative to `directory`, atomically. None deletes a file.

    The caller holds the directory's lock. A user's symlink keeps its target, and a replaced file its permissions.
    On a file system without symlinks, each file is replaced atomically, but one after another.
    """
    directory = directory.resolve()
    staging = directory / _STAGING_NAME
    _finish_transaction(staging)
    destinations = [_resolve_destination(directory / name, content is None) for name, content in contents.items()]
    try:
        for version in ("old", "new"):
            (staging / version).mkdir(parents=True)
        write_atomically(
            staging / _MANIFEST_NAME, json.dumps([os.path.relpath(path, directory) for path in destinations])
        )
        for index, (destination, content) in enumerate(zip(destinations, contents.values(), strict=True)):
            _stage_file(staging, str(index), destination, content)
        try:
            (staging / "current").symlink_to("old", target_is_directory=True)
        except OSError:
            _replace_sequentially(staging, destinations)
            return
        for index, destination in enumerate(destinations):
            _replace_with_symlink(destination, staging / "current" / str(index))
        _replace_with_symlink(staging / "current", staging / "new")
    finally:
        _finish_transaction(staging)


def _resolve_destination(path: Path, is_deleted: bool) -> Path:
    if _is_transaction_symlink(path):  # Dangling: the staging directory of a killed transaction was deleted.
        path.unlink()
    return path.parent.resolve() / path.name if is_deleted else path.resolve()


def _stage_file(staging: Path, name: str, destination: Path, content: str | bytes | None) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.exists():
        _link_or_copy(destination, staging / "old" / name)
    if content is not None:
        staged_path = staging / "new" / name
        staged_path.touch()
        if destination.exists():
            shutil.copymode(destination, staged_path)
        write_atomically(staged_path, content)


def _replace_sequentially(staging: Path, destinations: list[Path]) -> None:
    for index, destination in enumerate(destinations):
        _replace_with_file(destination, staging / "new" / str(index))


def _finish_transaction(staging: Path) -> None:
    """Do step 4, which rolls back an uncommitted transaction and completes a committed one."""
    manifest_path = staging / _MANIFEST_NAME
    for name in json.loads(manifest_path.read_bytes()) if manifest_path.exists() else ():
        destination = staging.parent / name
        _get_temporary_path(destination).unlink(missing_ok=True)
        if _is_transaction_symlink(destination):
            _replace_with_file(destination, destination.resolve())
    if staging.exists():
        shutil.rmtree(staging)


def _is_transaction_symlink(path: Path) -> bool:
    return path.is_symlink() and path.readlink().parts[-3:-1] == (_STAGING_NAME, "current")


def _replace_with_symlink(path: Path, target: Path) -> None:
    temporary_path = _get_temporary_path(path)
    temporary_path.unlink(missing_ok=True)
    temporary_path.symlink_to(os.path.relpath(target, path.parent), target_is_directory=target.is_dir())
    temporary_path.replace(path)


def _replace_with_file(path: Path, source: Path) -> None:
    """Give `path` the content of `source`, or delete it if `source` does not exist."""
    if source.exists():
        _link_or_copy(source, _get_temporary_path(path))
        _get_temporary_path(path).replace(path)
    else:
        path.unlink(missing_ok=True)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source.resolve())
    except OSError:  # The paths are on different file systems, or on one without hard links.
        shutil.copy2(source, destination)


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.qstrong-swap")
