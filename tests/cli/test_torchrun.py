"""The commands as `torchrun` starts them, in two processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import qstrong as library


def run_torchrun(*arguments, rank_count=2):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={rank_count}", "-m", "qstrong", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})


def run_on_cpu_ranks(*arguments):
    result = run_torchrun(*arguments, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    return result


def test_two_ranks_train_one_model_and_resume_sound_certification(qstrong):
    x = np.tile([-0.2, 0.2], 60)
    pd.DataFrame({"x": np.linspace(-1, 1, 200)}).eval("y = x > 0").to_csv("line.csv", index=False)
    pd.DataFrame({"x": x}).to_csv("new.csv", index=False)
    training = run_on_cpu_ranks("train", "line.csv", "--target", "y", "--out", "model", "--epochs", 20, "--sigma", 0.25)
    assert training.stdout.count("Wrote") == 1

    command = ("certify", "model", "new.csv", "--out", "certs.csv", "-n", 5_000, "--seed", 0)
    qstrong(*command, "--device", "cpu")
    single_process_text = Path("certs.csv").read_text()
    Path("certs.csv").write_text("".join(single_process_text.splitlines(keepends=True)[:33]))
    assert run_on_cpu_ranks(*command).stderr.count("32 of them from an earlier run") == 1
    assert Path("certs.csv").read_text() == single_process_text

    # At σ = 0.25 the base classifier has one decision boundary, so the smoothed classifier has the same one.
    grid, certificates = np.linspace(-3, 3, 60_001), pd.read_csv("certs.csv")
    classifier = library.load("model", device="cpu")
    logits = classifier.network_(torch.tensor(classifier.encode_inputs(pd.DataFrame({"x": grid}))), 0.25).logits
    (boundary,) = grid[np.flatnonzero(np.diff(logits.argmax(1)))]
    np.testing.assert_array_less(certificates["x alone may change by"], abs(x - boundary))
    np.testing.assert_array_less(0.85 * abs(x - boundary), certificates["x alone may change by"])
    assert certificates["radius"][::32].nunique() == 4  # Identical inputs get independent noise in each chunk.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_more_ranks_than_gpus_are_rejected(qstrong):
    gpu_count = torch.cuda.device_count()
    result = run_torchrun("train", "digits", "--out", "model", rank_count=gpu_count + 1)
    assert result.returncode != 0
    assert f"Error: {gpu_count + 1} ranks would share {gpu_count} GPU(s)" in result.stderr


def test_single_process_commands_are_rejected_under_torchrun(qstrong, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in qstrong("run").err
