"""Atomic file writes, directory locks, and machine-independent names and hashes for paths."""

import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock

from qstrong.exceptions import OutputConflictError

RUNS_DIRECTORY = Path("runs")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write through a temporary file and a rename. A symlink keeps its target, and an existing file its permissions."""
    content = content.encode() if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # A pipe or a device.
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        temporary_path.touch()
        if path.exists():
            shutil.copymode(path, temporary_path)
        append_durably(temporary_path, content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_durably(path: Path, content: str | bytes) -> None:
    with path.open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def create_run_directory(name: str) -> Path:
    """Create and return the first unused of runs/name, runs/name-2 and so on. Concurrent calls get distinct ones."""
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    candidates = (RUNS_DIRECTORY / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory


def check_parent_directories(path: Path) -> None:
    for parent in path.parents:
        if parent.is_file():
            raise OutputConflictError(f"Cannot create {path}: parent path {parent} is a file, not a directory.")


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Create `directory`, and block until no other process or thread holds its write lock. Not reentrant."""
    directory.mkdir(parents=True, exist_ok=True)
    return hold_lock(directory / ".qstrong.lock")


@contextmanager
def hold_lock(lock_path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, and delete that file on exit. A killed process releases its lock."""
    with FileLock(lock_path, blocking=blocking):
        try:
            yield
        finally:
            # Unlink before the release: a waiter that locks the unlinked inode detects that and retries.
            with suppress(PermissionError):  # Windows cannot unlink an open file.
                lock_path.unlink(missing_ok=True)


def redact_path(path: str | Path, component_count: int = 1) -> str:
    """Return `path` unchanged if it is relative and has no "..", and otherwise its last `component_count` names."""
    expanded_path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not expanded_path.anchor and ".." not in expanded_path.parts:
        return str(path)
    return "/".join(Path(os.path.normpath(expanded_path.absolute())).parts[1:][-component_count:])


def hash_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 digest of the contents of `paths`, in order. It does not depend on their names."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
