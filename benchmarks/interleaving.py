"""Timing several jobs in turn, so that a change in the machine's speed affects all of them."""

import statistics
import time

import torch

from benchmarks.timing import get_synchronized_time


def read_clock():
    """Return CPU time if PyTorch has one thread and no GPU, which excludes other processes, and otherwise wall time."""
    is_serial = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    return time.process_time() if is_serial else get_synchronized_time()


def measure_interleaved(jobs, round_count):
    """Return the median seconds per unit of each job in `jobs`, which maps a name to (function, unit_count)."""
    durations = {name: [] for name in jobs}
    for _ in range(round_count):
        for name, (function, unit_count) in jobs.items():
            start_time = read_clock()
            function()
            durations[name].append((read_clock() - start_time) / unit_count)
    return {name: statistics.median(values) for name, values in durations.items()}
