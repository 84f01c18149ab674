"""The time and peak memory of one default fit in a new process, on Linux.

python -m benchmarks.table_fit_time ROWS [--columns 20] [--table TABLE]

The rows are the first of TABLE's training split, or else synthetic with 20% of the labels flipped. The time includes
the imports that the fit triggers, and the memory is that of the whole process.
"""

import argparse
import resource

import numpy as np
from sklearn.datasets import make_classification

from benchmarks.table_splits import load_split
from benchmarks.timing import describe_hardware, measure_seconds
from qstrong import QStrongClassifier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--table")
    options = parser.parse_args()
    if options.table:
        x, y = (values[: options.rows] for values in load_split(options.table)[0])
    else:
        # `flip_y` redraws labels, half of which keep their class.
        x, y = make_classification(options.rows, options.columns, n_informative=10, flip_y=0.4, random_state=0)
    seconds = measure_seconds(lambda: QStrongClassifier(random_state=0).fit(x, y))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(describe_hardware(), f"{np.shape(x)}: {seconds:.1f} s, {gigabytes:.2f} GB", sep="\n")


if __name__ == "__main__":
    main()
