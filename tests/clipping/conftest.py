import pytest
import torch

from qstrong import QuantileClipper


@pytest.fixture(autouse=True)
def _use_default_device(device, monkeypatch):
    """Make `device` the default device of a test. Inside the clipper it remains the CPU, as in a training loop."""
    if device == "cpu":
        yield
        return
    monkeypatch.setattr(QuantileClipper, "backward", wrap_with_cpu_default_device(QuantileClipper.backward))
    with torch.device(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def wrap_with_cpu_default_device(function):
    def call_function(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return call_function
