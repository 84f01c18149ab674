"""A directory's files change atomically, whichever file system operation a kill or an error interrupts."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import qstrong as library
from qstrong.utils.transaction import replace_files

OLD_FILES = {"a.csv": b"old a", "model/b.json": b"old b", "deleted.csv": b"old", "notes.txt": b"unrelated"}
CHANGES = {"a.csv": b"new a", "model/b.json": b"new b", "deleted.csv": None, "added/c.csv": b"new c"}
NEW_FILES = {name: content for name, content in (OLD_FILES | CHANGES).items() if content is not None}


def read_visible_files(directory):
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    visible_paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    return {path.as_posix(): Path(directory, path).read_bytes() for path in visible_paths}


def list_temporary_paths(directory):
    return [path for path in Path(directory).rglob("*") if path.is_symlink() or path.name.startswith(".")]


def create_old_files(directory):
    for name, content in OLD_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@contextmanager
def intercept_operations(callback):
    """Call `callback` before each operation that changes a directory entry, except those of `callback` itself."""
    is_active = False

    def wrap_operation(operation):
        def call_operation(*args, **kwargs):
            nonlocal is_active
            if not is_active:
                is_active = True
                try:
                    callback()
                finally:
                    is_active = False
            return operation(*args, **kwargs)

        return call_operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "symlink", "link", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield


@contextmanager
def record_snapshots(directory, snapshot_root):
    """Copy `directory` before each operation. Each copy is the state that SIGKILL would leave at that point."""
    snapshots = []

    def copy_directory():
        snapshots.append(shutil.copytree(directory, snapshot_root / str(len(snapshots)), symlinks=True))

    with intercept_operations(copy_directory):
        yield snapshots


def test_kill_leaves_one_version_and_next_transaction_cleans_up(tmp_path):
    directory = create_old_files(tmp_path / "out")
    with record_snapshots(directory, tmp_path / "snapshots") as snapshots:
        replace_files(directory, CHANGES)
    states = [read_visible_files(snapshot) for snapshot in snapshots]
    assert [state for state, _ in itertools.groupby(states)] == [OLD_FILES, NEW_FILES]
    for snapshot, state in zip(snapshots, states, strict=True):
        replace_files(snapshot, {"a.csv": b"third"})
        assert read_visible_files(snapshot) == state | {"a.csv": b"third"}
        assert not list_temporary_paths(snapshot)


def test_transaction_succeeds_after_staging_directory_was_deleted(tmp_path):
    directory = create_old_files(tmp_path / "out")
    with record_snapshots(directory, tmp_path / "snapshots") as snapshots:
        replace_files(directory, CHANGES)
    for snapshot in snapshots:
        shutil.rmtree(snapshot / ".qstrong-transaction", ignore_errors=True)
        replace_files(snapshot, CHANGES)
        assert read_visible_files(snapshot) == NEW_FILES


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_error_at_any_operation_leaves_one_version(tmp_path, error):
    states = []
    for failing_index in itertools.count():
        directory, operation_indices = create_old_files(tmp_path / str(failing_index)), itertools.count()

        def fail_once(operation_indices=operation_indices, failing_index=failing_index):
            if next(operation_indices) == failing_index:
                raise error

        try:
            with intercept_operations(fail_once):
                replace_files(directory, CHANGES)
            assert read_visible_files(directory) == NEW_FILES
        except type(error):
            states.append(read_visible_files(directory))
        if next(operation_indices) <= failing_index:
            break
    assert [state for state, _ in itertools.groupby(states)] == [OLD_FILES, NEW_FILES]


def test_files_are_replaced_without_link_support(tmp_path, monkeypatch):
    def raise_permission_error(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", raise_permission_error)
    monkeypatch.setattr(os, "link", raise_permission_error)
    replace_files(create_old_files(tmp_path), CHANGES)
    assert read_visible_files(tmp_path) == NEW_FILES and not list_temporary_paths(tmp_path)


def test_user_symlink_and_permissions_are_preserved(tmp_path):
    directory, target = create_old_files(tmp_path / "out"), tmp_path / "target.csv"
    (directory / "a.csv").rename(target).chmod(0o600)
    (directory / "a.csv").symlink_to(target)
    replace_files(directory, CHANGES)
    assert (directory / "a.csv").readlink() == target
    assert (target.read_bytes(), target.stat().st_mode & 0o777, target.is_symlink()) == (b"new a", 0o600, False)


def test_run_in_the_working_directory_is_atomic(qstrong, table, tmp_path, tmp_path_factory):
    command = ("run", table, "--target", "kind", "--epochs", 1, "--sigma", 0.25, "-n", 50, "--rows", 5)
    assert qstrong(*command, "--out", ".").status == 0
    old_files = read_visible_files(tmp_path)
    with record_snapshots(tmp_path, tmp_path_factory.mktemp("snapshots")) as snapshots:
        assert qstrong(*command, "--out", ".", "--seed", 1).status == 0
    new_files = read_visible_files(tmp_path)
    assert old_files[table] == new_files[table] and old_files["certificates.csv"] != new_files["certificates.csv"]
    assert [state for state, _ in itertools.groupby(map(read_visible_files, snapshots))] == [old_files, new_files]
    assert not list_temporary_paths(tmp_path)

    interrupted = next(snapshot for snapshot in snapshots if (snapshot / "settings.json").is_symlink())
    assert library.load(interrupted / "model").random_state == 0
    assert qstrong(*command, "--out", interrupted).status == 0
    assert not list_temporary_paths(interrupted)


def test_evaluate_is_atomic(qstrong, table, tmp_path_factory):
    qstrong("train", table, "--target", "kind", "--epochs", 1, "--sigma", 0.25, "--out", "model")
    command = ("evaluate", "model", table, "--rows", 5, "-n", 20, "--out", "out", "--trial")
    assert qstrong(*command, "device").status == 0
    old_files = read_visible_files("out")
    with record_snapshots("out", tmp_path_factory.mktemp("snapshots")) as snapshots:
        assert qstrong(*command, "corruptions").status == 0
    new_files = read_visible_files("out")
    assert new_files.keys() == {"evaluation.html", "corruptions.csv"}
    assert [state for state, _ in itertools.groupby(map(read_visible_files, snapshots))] == [old_files, new_files]
