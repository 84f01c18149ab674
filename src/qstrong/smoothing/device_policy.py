"""Every decision in this package that depends on the device type.

Sizes are derived from tensor shapes and device properties, never from timing, so a seed reproduces its results.
"""

import math
import platform

import numpy as np
import torch
from torch import Tensor

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.model_state import Model, get_model_device
from qstrong.utils.devices import get_default_device

# The budget for the largest activation of a batch: about the size of a CPU's cache, or enough to saturate a GPU.
_CPU_BATCH_BYTES = 7 * 2**20
_GPU_BATCH_BYTES = 2**30
_GPU_MEMORY_FRACTION = 1 / 32
_CPU_HEAD_BLOCK_SIZE = 2**13
# The quantum head launches about 600 kernels per call, regardless of the number of samples.
_MAX_GPU_HEAD_BLOCK_SIZE = 2**19
_GPU_GROUP_SIZE_FACTOR = 16


def get_sampling_device(model: Model, x: Tensor) -> torch.device | str:
    """Return the device on which to sample if the caller names none.

    A module on the CPU is copied to a GPU if there is one. A function may capture tensors that cannot be moved, so it
    runs on the device of `x`.
    """
    model_device = get_model_device(model)
    if model_device is None:
        return x.device
    return get_default_device() if model_device.type == "cpu" else model_device


def create_generator(entropy: np.random.SeedSequence, device: torch.device) -> np.random.BitGenerator | torch.Generator:
    """Return the random generator for noise on `device`."""
    if device.type == "cpu":
        # PyTorch's CPU generator has a 32-bit seed, and its normal values are truncated at 5.77σ. For a large image,
        # one noise sample in 1,000 should exceed that, which matters to a probability bound of 0.9999.
        return np.random.SFC64(entropy)
    return torch.Generator(device).manual_seed(int(entropy.generate_state(1, np.uint64)[0]))


def convert_to_float64(values: Tensor) -> Tensor:
    """Return `values` in float64: on their device if it is CUDA, and otherwise on the CPU."""
    # MPS has no float64. On CUDA, a copy to the CPU would synchronize for every batch.
    return (values if values.is_cuda else values.cpu()).double()


def get_rounding_tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Return the relative difference between two outputs that kernel rounding can explain."""
    # A GPU computes float32 convolutions in TF32 by default.
    return 3e-2 if dtype.itemsize < 4 or device.type != "cpu" else 1e-3


def choose_batch_size(activation_bytes: int, weight_bytes: int, device: torch.device) -> int:
    """Return the default batch size, given the size of one sample's largest activation and of all weights."""
    if device.type == "cuda":
        budget = min(_GPU_BATCH_BYTES, _GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory)
        return 2 ** min(max(int(math.log2(budget / activation_bytes)), 2), 19)
    # Every batch reads all weights, so large weights justify a batch that exceeds the cache.
    return min(max(max(_CPU_BATCH_BYTES, weight_bytes // 5) // activation_bytes, 4), 2**16)


def choose_padded_batch_size(remaining_count: int, max_batch_size: int, device: torch.device) -> int:
    """Return the size of the next batch, including padding.

    A GPU plans its kernels once per batch size, so there the last batch is padded to a power of 2. A single sample is
    padded on every device, because a model that calls `squeeze()` would drop the batch axis.
    """
    padded_count = remaining_count if device.type == "cpu" else 1 << (remaining_count - 1).bit_length()
    return min(max(padded_count, 2), max_batch_size)


def choose_head_block_size(batch_size: int, device: torch.device) -> int:
    """Return the minimum number of samples per call to the head of a `BackboneHeadModel`."""
    return _CPU_HEAD_BLOCK_SIZE if device.type == "cpu" else min(_MAX_GPU_HEAD_BLOCK_SIZE, 64 * batch_size)


def get_group_size_factor(device: torch.device) -> int:
    """Return the multiplier on the number of inputs certified together. Each interim analysis synchronizes a GPU."""
    return 1 if device.type == "cpu" else _GPU_GROUP_SIZE_FACTOR


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether a sequence of kernels can be captured on `device`, and replayed with one launch."""
    return device.type == "cuda"


def supports_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether oneDNN's fused kernels run on `device` in `dtype`, which is float32, bfloat16 or float16."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def check_int8_support() -> None:
    """Raise unless this machine has oneDNN's int8 kernels for x86-64, the only ones whose arithmetic was verified."""
    if not (torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")):
        raise UnsupportedModelError("The precision 'int8' needs an x86-64 CPU, and a PyTorch build with oneDNN.")


def supports_cudnn(weight: Tensor) -> bool:
    """Return whether cuDNN's fused kernels run on the device of `weight`."""
    return torch.cudnn_is_acceptable(weight)


def has_slow_max_pool(device: torch.device) -> bool:
    """Return whether `max_pool2d` spends most of its time on argmax indices, which inference does not need."""
    return device.type == "cpu"
