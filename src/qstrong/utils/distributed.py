"""The process group that `torchrun` starts for one command. Outside `init_distributed`, the world size is 1."""

import io
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from typing import NamedTuple, cast

import torch
import torch.distributed as dist

from qstrong.exceptions import InvalidParameterError, QStrongError
from qstrong.utils.messages import format_option

_POLL_INTERVAL_SECONDS = 0.05


class DistributedContext(NamedTuple):
    """This process's rank, the world size, and the key-value store of the job. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    store: dist.Store | None = None
    long_timeout_group: dist.ProcessGroup | None = None

    def barrier(self) -> None:
        """Block until all ranks arrive, for up to 7 days. Raise if a rank has exited."""
        if self.world_size > 1:
            dist.barrier(self.long_timeout_group)

    def broadcast_object[T](self, value: T) -> T:
        """Broadcast `value` from rank 0 and return it on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self.long_timeout_group, torch.device("cpu"))
        return values[0]

    def run_on_rank_zero[T](self, operation: Callable[[], T]) -> T:
        """Call `operation` on rank 0, and return its result or raise its QStrongError on every rank."""
        outcome: T | QStrongError | None = None
        if self.rank == 0:
            try:
                outcome = operation()
            except QStrongError as error:
                self.broadcast_object(error)
                raise
        outcome = self.broadcast_object(outcome)
        if isinstance(outcome, QStrongError):
            raise outcome
        return cast("T", outcome)

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.long_timeout_group)
        return values

    def all_gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Concatenate every rank's `tensor` along axis 0, in rank order. The shapes must be equal."""
        if self.world_size == 1:
            return tensor
        tensors = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(tensors, tensor)
        return torch.cat(tensors)

    def check_same_fingerprint(self, fingerprint: str) -> None:
        if self.broadcast_object(fingerprint) != fingerprint:
            raise InvalidParameterError(
                f"Rank {self.rank} has other files or options than rank 0. Give each machine the same."
            )


_SINGLE_PROCESS = DistributedContext()
_CONTEXT = ContextVar("distributed_context", default=_SINGLE_PROCESS)


def get_distributed_context() -> DistributedContext:
    return _CONTEXT.get()


@contextmanager
def init_distributed(device: str | None = None) -> Iterator[DistributedContext]:
    """Join the other ranks, if there are any. Only rank 0 prints.

    `device` is the requested device. If it selects CUDA, as None does where available, each rank needs its own GPU.
    """
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield _SINGLE_PROCESS
        return
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"qstrong-{_wait_for_generation(store, world_size)}", store)
    gpu_index = _select_gpu_index(device)
    _check_distinct_gpus(store, rank, world_size, gpu_index)
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)
    backend = "cpu:gloo,cuda:nccl" if gpu_index is not None and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        long_timeout_group = _create_long_timeout_group()
        stack.callback(_CONTEXT.reset, _CONTEXT.set(DistributedContext(rank, world_size, store, long_timeout_group)))
        if rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield get_distributed_context()


@contextmanager
def join_distributed(device: str | None = None) -> Iterator[DistributedContext]:
    """Yield a context for one collective library call, with a store in which no earlier call has left keys.

    It uses the default process group if the caller has initialized one, and otherwise `init_distributed(device)`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        with init_distributed(device) as context:
            yield context
        return
    group = _create_long_timeout_group()
    try:
        context = DistributedContext(dist.get_rank(), dist.get_world_size(), None, group)
        key_prefix = f"qstrong-{context.broadcast_object(uuid.uuid4().hex)}"
        yield context._replace(store=dist.PrefixStore(key_prefix, group.get_group_store()))
    finally:
        dist.destroy_process_group(group)


def _create_long_timeout_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    assert isinstance(group, dist.ProcessGroup)
    return group


def _wait_for_generation(store: dist.Store, world_size: int) -> int:
    """Block until all ranks have joined, and return a number that they share and no earlier restart has used.

    The store outlives a restart, and TORCHELASTIC_RESTART_COUNT differs between agents. So each new process increments
    the generation, and each waiting process registers again whenever it changes. A process that died earlier is
    therefore never counted together with its replacement.
    """
    store.add("qstrong-generation", 1)
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]  # Missing from PyTorch's type stub.
    deadline, registered_generation = time.monotonic() + timeout.total_seconds(), None
    while time.monotonic() < deadline:
        generation = store.add("qstrong-generation", 0)
        if store.add(f"qstrong-rank-count-{generation}", int(generation != registered_generation)) == world_size:
            return generation
        registered_generation = generation
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise TimeoutError(f"Not all {world_size} ranks joined within the timeout of {timeout}. Check their logs.")


def _select_gpu_index(device: str | None) -> int | None:
    """Return this rank's CUDA device index, or None if `device` names no available GPU."""
    if not torch.cuda.is_available():
        return None
    gpu_count = torch.cuda.device_count()
    if (device or "cuda") == "cuda":
        # With CUDA_VISIBLE_DEVICES set per rank, every rank has one GPU, at index 0.
        return int(os.environ["LOCAL_RANK"]) % gpu_count
    return next((index for index in range(gpu_count) if device == f"cuda:{index}"), None)


def _check_distinct_gpus(store: dist.Store, rank: int, world_size: int, gpu_index: int | None) -> None:
    """Raise on every rank if two ranks selected one GPU, which NCCL rejects. UUIDs are comparable across machines."""
    store.set(f"gpu-{rank}", "" if gpu_index is None else str(torch.cuda.get_device_properties(gpu_index).uuid))
    uuids = list(filter(None, store.multi_get([f"gpu-{index}" for index in range(world_size)])))
    if (gpu_count := len(set(uuids))) < len(uuids):
        raise InvalidParameterError(
            f"{len(uuids)} ranks would share {gpu_count} GPU(s), but each rank needs its own. Start at most one "
            f"process per GPU and give the device no index, or use {format_option('device', 'cpu')}."
        )
