"""`./install`, with mock executables that record the arguments of `uv` and install nothing."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def run_install(tmp_path):
    def run_script(system="Linux", has_driver=False, is_index_reachable=True, **environment):
        """Return the completed process, and the `--torch-backend` of each `uv` call (None for the default)."""
        bin_directory, log_path = tmp_path / "bin", tmp_path / "uv.log"
        bin_directory.mkdir()
        log_path.touch()
        exit_status = int(not is_index_reachable)
        scripts = {
            "uname": f"echo {system}",
            "nvidia-smi": f"exit {int(not has_driver)}",
            "python3": "exit 0",
            "python": "exit 0",
            "uv": f'echo "$@" >> "{log_path}"; case "$*" in *--torch-backend*) exit {exit_status};; esac',
        }
        for name, script in scripts.items():
            (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (bin_directory / name).chmod(0o755)
        environment["PATH"] = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
        command = [Path(__file__).parents[1] / "install", tmp_path]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        calls = log_path.read_text().splitlines()
        assert all("--editable .[dev]" in call for call in calls)
        return result, [call.partition("--torch-backend ")[2] or None for call in calls]

    return run_script


@pytest.mark.parametrize(
    ("options", "expected_backends"),
    [
        ({}, ["cpu"]),
        ({"has_driver": True}, ["auto"]),
        ({"has_driver": True, "is_index_reachable": False}, ["auto", None]),
        ({"has_driver": True, "UV_TORCH_BACKEND": "cu126"}, [None]),
    ],
)
def test_torch_backend_selection(run_install, options, expected_backends):
    result, backends = run_install(**options)
    assert (result.returncode, backends) == (0, expected_backends)


def test_native_windows_is_rejected(run_install):
    result, backends = run_install(system="MINGW64_NT-10.0")
    assert (result.returncode, backends) == (2, [])
    assert "WSL" in result.stderr
