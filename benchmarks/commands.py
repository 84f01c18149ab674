"""Time each command in a new process, and the corresponding library calls, on synthetic tables of 50 columns.

python -m benchmarks.commands [--rows 1000 30000 300000]
python -m benchmarks.commands --ranks MODEL DATA [CERTIFY OPTIONS]     # speedup of two single-threaded ranks over one
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pandas as pd

import qstrong
from benchmarks.main_job import write_synthetic_table
from benchmarks.timing import describe_hardware, measure_seconds

COMMANDS = [
    "--help",
    "train table.csv --target y --out model",
    "predict model table.csv",
    "certify model subset.csv --radii 0,0.25,0.5 --out certificates.csv",
    "report certificates.csv --out report.html",
    "labels table.csv --target y",
    "dimension table.csv --target y",
    "evaluate model table.csv",
]


def measure_python_process(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return measure_seconds(
        lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    )


def measure_commands(row_count):
    write_synthetic_table("table.csv", row_count)
    table = pd.read_csv("table.csv")
    table.head(row_count // 100).to_csv("subset.csv", index=False)
    durations = {"import qstrong": measure_python_process("-c", "import qstrong")}
    for arguments in map(str.split, COMMANDS):
        durations[f"qstrong {arguments[0]}"] = measure_python_process("-m", "qstrong", *arguments)
    classifier, inputs = qstrong.load("model"), table.drop(columns="y")
    calls = {
        "load": partial(qstrong.load, "model"),
        "save": partial(classifier.save, "copy"),
        "predict": partial(classifier.predict, inputs),
        "predict, one row": partial(classifier.predict, inputs[:1]),
        "certify, one row": partial(classifier.certify, inputs[:1]),
    }
    return durations | {name: measure_seconds(call, 2) for name, call in calls.items()}


def measure_distributed_speedup(arguments):
    """The times include process startup, so `arguments` should describe a job that takes minutes."""
    durations = []
    for world_size in (1, 2):
        with tempfile.TemporaryDirectory() as temporary_directory:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
            job = ["-m", "qstrong", "certify", *arguments, "--out", Path(temporary_directory, "out.csv")]
            durations.append(measure_python_process(*launcher, world_size, *job, OMP_NUM_THREADS="1"))
    print(f"one rank {durations[0]:.1f} s, two ranks {durations[1]:.1f} s: {durations[0] / durations[1]:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 30_000, 300_000])
    parser.add_argument("--ranks", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    print(describe_hardware())
    if options.ranks:
        measure_distributed_speedup(options.ranks)
        return
    durations = {}
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
            durations[f"{row_count:,} rows"] = measure_commands(row_count)
    print(pd.DataFrame(durations).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
