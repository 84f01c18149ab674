"""`distributed.init_distributed` with a thread per rank, an in-memory store, and mock GPUs and process groups."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from qstrong.utils import distributed


@pytest.fixture
def join_ranks(monkeypatch):
    store, local = dist.HashStore(), threading.local()

    monkeypatch.setattr(dist, "is_torchelastic_launched", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(store, local.rank, local.world_size)]))
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: setattr(local, "backend", backend))
    monkeypatch.setattr(dist, "new_group", lambda **options: Mock(dist.ProcessGroup))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    for name in ("redirect_stdout", "redirect_stderr"):  # These are not thread-safe.
        monkeypatch.setattr(distributed, name, nullcontext)
    monkeypatch.setattr(distributed, "os", SimpleNamespace(environ=Mock(__getitem__=lambda self, name: local.rank)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(local.uuids))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=local.uuids[index]))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(local, "selected", local.uuids[index]))

    def run_ranks(device, visible_uuids, world_size=None, timeout=60):
        """Start a rank for each string of one-letter GPU UUIDs. Return futures of (backend, selected UUID)."""

        def run_rank(rank, uuids):
            vars(local).update(rank=rank, uuids=uuids, world_size=world_size or len(visible_uuids), selected=None)
            with distributed.init_distributed(device):
                return local.backend, local.selected

        store.set_timeout(timedelta(seconds=timeout))
        with ThreadPoolExecutor(len(visible_uuids)) as pool:
            return [pool.submit(run_rank, *arguments) for arguments in enumerate(visible_uuids)]

    return run_ranks


@pytest.mark.parametrize(
    ("device", "visible_uuids", "expected_uuids"),
    [(None, ["ab", "ab"], "ab"), ("cuda", ["a", "b"], "ab"), (None, ["a"], "a"), ("cuda:1", ["ab", "cd"], "bd")],
)
def test_each_rank_selects_a_distinct_gpu(join_ranks, device, visible_uuids, expected_uuids):
    results = [future.result() for future in join_ranks(device, visible_uuids)]
    assert results == [("cpu:gloo,cuda:nccl", uuid) for uuid in expected_uuids]


@pytest.mark.parametrize(
    ("device", "visible_uuids", "gpu_count"), [(None, ["a"] * 2, 1), ("cuda", ["ab"] * 3, 2), ("cuda:1", ["ab"] * 2, 1)]
)
def test_shared_gpu_is_rejected_on_every_rank(join_ranks, device, visible_uuids, gpu_count):
    for future in join_ranks(device, visible_uuids):
        with pytest.raises(ValueError, match=rf"{len(visible_uuids)} ranks would share {gpu_count} GPU.*device='cpu'"):
            future.result()


def test_cpu_ranks_ignore_the_gpu(join_ranks):
    assert [future.result() for future in join_ranks("cpu", ["a"] * 3)] == [("gloo", None)] * 3


def test_incomplete_attempts_time_out_and_do_not_affect_the_next(join_ranks):
    for rank_count in (1, 2, 2):
        for future in join_ranks("cpu", ["a"] * rank_count, world_size=3, timeout=0.2):
            with pytest.raises(TimeoutError, match="Not all 3 ranks joined"):
                future.result()
    assert [future.result() for future in join_ranks("cpu", ["a"] * 3)] == [("gloo", None)] * 3
