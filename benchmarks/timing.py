"""Utilities of the benchmarks: timing, device selection and a description of the hardware."""

import platform
import time
import warnings

import torch

from qstrong.utils.devices import get_default_device


def get_synchronized_time():
    """Wait for pending CUDA kernels, and return `time.perf_counter()`."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def add_device_argument(parser):
    parser.add_argument("--device", type=torch.device, default=get_default_device())


def measure_seconds(function, repeat_count=1):
    """Return the minimum wall-clock time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = get_synchronized_time()
        function()
        durations.append(get_synchronized_time() - start_time)
    return min(durations)


def describe_hardware(device="cpu"):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"
    cpu_name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    return f"{cpu_name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def run_benchmarks(functions_by_name, options):
    """Print the hardware, and call each function that `options.benchmarks` names."""
    warnings.simplefilter("ignore")
    print(describe_hardware())
    for name in options.benchmarks:
        functions_by_name[name](options)
