"""Device selection, seeding, capabilities and memory."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qstrong.exceptions import InvalidParameterError

# PyTorch raises a plain RuntimeError for a failed allocation on the CPU or MPS, or inside cuBLAS or cuDNN.
_ALLOCATION_ERROR_PATTERN = re.compile(r"DefaultCPUAllocator|std::bad_alloc|backend out of memory|STATUS_ALLOC_FAILED")


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return `device` with its index, or the default device for None, after checking that it holds a tensor."""
    device = device or get_default_device()
    try:
        return torch.zeros(1, device=device).cpu().to(device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        raise InvalidParameterError(f"The device {str(device)!r} cannot be used: {cause}") from error


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators for the CPU and `device`, and restore their states afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        # `torch.manual_seed` would also seed every other accelerator, whose state is not restored.
        torch.default_generator.manual_seed(int(seed))
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def translate_allocation_errors() -> Iterator[None]:
    """Raise `MemoryError` for a failed allocation that PyTorch reports as a plain `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _ALLOCATION_ERROR_PATTERN.search(str(error)):
            raise
        raise MemoryError(f"Out of memory: {error}") from error


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


@functools.cache
def raise_malloc_trim_threshold() -> None:
    """Keep glibc from returning each batch's memory to the system, which costs thousands of page faults per batch.

    Its dynamic trim threshold is twice the largest freed block of up to 32 MB (see mallopt(3)). This allocates and
    frees such a block without touching it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
