"""Recovery from SIGKILL and from failed writes. Jobs are forked from a server that has preloaded the imports."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import qstrong as library
from qstrong.cli import main
from qstrong.smoothing.jobs import work_queue
from qstrong.smoothing.jobs.certificate_file import lock_output_file
from qstrong.training import checkpoint

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["qstrong.workflows.run", "torch._dynamo", "pytest"])
TRAIN = ("train", "table.csv", "--target", "kind", "--out", "model", "--device", "cpu", "--sigma", 0.25)
CERTIFY = ("certify", "model", "table.csv", "--out", "certs.csv", "--device", "cpu", "--n", 2_000)


def run_command(directory, arguments, max_file_size):
    os.chdir(directory)
    # As in the test process. Rounding depends on the thread count, and training amplifies it.
    torch.set_num_threads(1)
    checkpoint._SECONDS_BETWEEN_WRITES = work_queue._WRITE_INTERVAL_SECONDS = 0
    if max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    sys.argv, sys.stderr = ["qstrong", *map(str, arguments)], open(os.devnull, "w")  # noqa: PTH123, SIM115
    main()


def start_job(*arguments, max_file_size=None):
    job = CONTEXT.Process(target=run_command, args=(Path.cwd(), arguments, max_file_size), daemon=True)
    job.start()
    return job


def kill_after_random_delay(job, has_started, rng):
    while job.is_alive() and not has_started():
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.05))
    job.kill()
    job.join()
    assert job.exitcode == -signal.SIGKILL


def predict_probabilities(directory="model"):
    return library.load(directory, device="cpu").predict_proba(pd.read_csv("table.csv").iloc[:, 1:-1]).tolist()


def read_complete_records():
    return Path("certs.csv").read_text().rpartition("\n")[0] if Path("certs.csv").exists() else ""


def get_checkpoint_mtimes():
    return [path.stat().st_mtime_ns for path in Path("model").glob("checkpoint-*")]


def test_killed_training_preserves_existing_model_and_resumes(qstrong, table):
    qstrong(*TRAIN, "--epochs", 1)
    expected, rng = predict_probabilities(), np.random.default_rng(0)
    for _ in range(3):
        mtimes_before = get_checkpoint_mtimes()
        job = start_job(*TRAIN, "--epochs", 60)
        kill_after_random_delay(job, lambda: get_checkpoint_mtimes() != mtimes_before, rng)  # noqa: B023
        assert predict_probabilities() == expected
    assert (
        qstrong(*TRAIN, "--epochs", 60).status == qstrong(*TRAIN, "--epochs", 60, "--out", "uninterrupted").status == 0
    )
    assert predict_probabilities() == predict_probabilities("uninterrupted")
    assert not get_checkpoint_mtimes()


def test_killed_certification_preserves_complete_records(qstrong, table):
    qstrong(*TRAIN, "--epochs", 1)
    rng = np.random.default_rng(0)
    for _ in range(3):
        records_before = read_complete_records()
        job = start_job(*CERTIFY)
        kill_after_random_delay(job, lambda: read_complete_records() != records_before, rng)  # noqa: B023
        assert read_complete_records().startswith(records_before)
    records_before = read_complete_records()
    assert "from an earlier run" in qstrong(*CERTIFY).err
    assert read_complete_records().startswith(records_before) and pd.read_csv("certs.csv")["row"].tolist() == list(
        range(150)
    )


def test_concurrent_job_on_same_file_is_rejected(qstrong, table):
    qstrong(*TRAIN, "--epochs", 1)
    with lock_output_file(Path("certs.csv")):
        assert "Another job is writing" in qstrong(*CERTIFY).err
    assert qstrong(*CERTIFY).status == 0
    assert not list(Path().glob(".*.lock"))


def save_models_repeatedly(directory):
    os.chdir(directory)
    models = [library.load(name, device="cpu") for name in ("first", "second")]
    Path("started").touch()
    while True:
        for model in models:
            model.save("model")


def test_killed_save_leaves_old_or_new_model(qstrong, table):
    for epoch_count, name in enumerate(("first", "second"), 1):
        qstrong(*TRAIN, "--epochs", epoch_count, "--out", name)
    library.load("first").save("model")
    valid_probabilities, rng = (
        [predict_probabilities("first"), predict_probabilities("second")],
        np.random.default_rng(0),
    )
    for _ in range(8):
        Path("started").unlink(missing_ok=True)
        job = CONTEXT.Process(target=save_models_repeatedly, args=(Path.cwd(),), daemon=True)
        job.start()
        kill_after_random_delay(job, Path("started").exists, rng)
        assert predict_probabilities() in valid_probabilities


@pytest.mark.parametrize("arguments", [(*TRAIN, "--epochs", 2), CERTIFY])
def test_partial_write_failure_preserves_existing_output(qstrong, table, arguments):
    qstrong(*TRAIN, "--epochs", 1)
    expected, job = predict_probabilities(), start_job(*arguments, max_file_size=5_000)
    job.join()
    records_before = read_complete_records()
    assert (job.exitcode, predict_probabilities(), bool(records_before)) == (2, expected, arguments is CERTIFY)
    assert qstrong(*arguments).status == 0
    assert read_complete_records().startswith(records_before)
