"""Finding the `DistributedDataParallel` (DDP) process group of a model, and gathering norms across it."""

import weakref

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from qstrong.exceptions import UnsupportedModelError

_DDP_WRAPPERS: weakref.WeakKeyDictionary[nn.Module, weakref.ref[DistributedDataParallel]] = weakref.WeakKeyDictionary()


def track_ddp_wrapper(model: nn.Module) -> list[RemovableHandle]:
    """Record the DDP wrapper of `model` for `get_process_group`, and return the handles of any hooks added.

    `model` may be or contain the wrapper. It may also be the wrapped module, whose wrapper is visible only during the
    forward pass.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return []
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _DDP_WRAPPERS[model] = weakref.ref(module)
            return []
    return [model.register_forward_pre_hook(_record_active_wrapper)]


def _record_active_wrapper(model: nn.Module, args: object) -> None:
    if (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
        _DDP_WRAPPERS[model] = weakref.ref(wrapper)


def get_process_group(model: nn.Module) -> dist.ProcessGroup | None:
    """Return the process group of the DDP wrapper of `model`, or None if it has no wrapper."""
    wrapper = _DDP_WRAPPERS[model]() if model in _DDP_WRAPPERS else None
    if wrapper is not None and wrapper.static_graph:
        raise UnsupportedModelError(
            "DistributedDataParallel(static_graph=True) requires a standard backward pass; pass static_graph=False."
        )
    return None if wrapper is None else wrapper.process_group


def all_gather_norms(norms: Tensor, process_group: dist.ProcessGroup) -> Tensor:
    """Return the concatenated `norms` of all ranks, whose batch sizes may differ.

    The host needs the batch sizes. Gathering them waits for an accelerator only if the group has no CPU backend.
    """
    size_device = "cpu" if "cpu:" in dist.get_backend_config(process_group) else norms.device
    batch_size = torch.full((1,), len(norms), device=size_device)
    batch_sizes = torch.cat(_all_gather(batch_size, process_group)).tolist()
    padded_norms = _all_gather(F.pad(norms, (0, max(1, *batch_sizes) - len(norms))), process_group)
    return torch.cat([rank_norms[:size] for rank_norms, size in zip(padded_norms, batch_sizes, strict=True)])


def _all_gather(tensor: Tensor, process_group: dist.ProcessGroup) -> list[Tensor]:
    tensors = [torch.empty_like(tensor) for _ in range(dist.get_world_size(process_group))]
    dist.all_gather(tensors, tensor, process_group)
    return tensors
