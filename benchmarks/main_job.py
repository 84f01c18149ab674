"""Run `qstrong run` in a new process, and print its output, wall-clock time and peak memory.

python -m benchmarks.main_job [RUN ARGUMENTS]
python -m benchmarks.main_job --synthetic ROWS     # a CSV file with ROWS rows and 50 columns
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_synthetic_table(path, row_count):
    import pandas as pd
    from sklearn.datasets import make_classification

    x, y = make_classification(row_count, 50, n_informative=15, n_classes=5, flip_y=0.1, random_state=0)
    pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y).to_csv(path, index=False)


def main(arguments):
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments[:1] == ["--synthetic"]:
            # A separate process keeps the table generation out of the measured peak memory.
            writer = multiprocessing.Process(
                target=write_synthetic_table, args=(Path(temporary_directory, "table.csv"), int(arguments[1]))
            )
            writer.start()
            writer.join()
            arguments = [f"{temporary_directory}/table.csv", "--target", "y", *arguments[2:]]
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "qstrong", "run", "--out", f"{temporary_directory}/run", *arguments]
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        print(f"{time.perf_counter() - start_time:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB peak memory")
        sys.exit(os.waitstatus_to_exitcode(wait_status))


if __name__ == "__main__":
    main(sys.argv[1:])
