"""The work queue of a distributed certification job, on a TCPStore on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from qstrong.smoothing.jobs.work_queue import WorkQueue
from qstrong.utils.distributed import DistributedContext


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True)


def connect_queue(store, rank):
    return WorkQueue(DistributedContext(rank, 3, dist.PrefixStore("job", dist.TCPStore("127.0.0.1", store.port))))


@pytest.mark.parametrize("row_count", [1_000, 1_000_000])
def test_reserved_chunks_are_disjoint_bounded_and_decreasing(row_count):
    queue, sizes = WorkQueue(DistributedContext(world_size=4)), []
    while sum(sizes) < row_count:
        size = queue.compute_max_chunk_size(row_count)
        assert queue.reserve_chunk(size) == sum(sizes)
        sizes.append(size)
    assert sum(sizes) == row_count
    assert max(sizes) <= 4_096
    assert sizes[-4:] == [1] * 4


def test_results_above_store_value_limit_are_transferred_and_deleted(store):
    results = ["".join(f"{index},σ\n" for index in range(1_200_000)), "😀" * 2**22, "", "short"]
    assert all(len(result.encode()) > 8 * 2**20 for result in results[:2])
    consumer = connect_queue(store, 0)
    drained_results = []
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(connect_queue(store, 1).put_result, result) for result in results]
        while not all(future.done() for future in futures):
            drained_results += consumer.drain_results()
    assert [future.exception() for future in futures] == [None] * 4
    drained_results += consumer.drain_results()
    assert sorted(map(hash, drained_results)) == sorted(map(hash, results))
    assert sum(len(store.get(key)) for key in store.list_keys()) < 100


def test_interrupted_put_does_not_block_later_results(store):
    class FailingStore:
        def __init__(self):
            self.store, self.set_count = dist.PrefixStore("job", store), 0
            self.add = self.store.add

        def set(self, key, value):
            self.set_count += 1
            if self.set_count == 2:
                raise ConnectionError
            self.store.set(key, value)

    with pytest.raises(ConnectionError):
        WorkQueue(DistributedContext(1, 3, FailingStore())).put_result("x" * 3 * 2**20)
    connect_queue(store, 2).put_result("complete")
    assert list(connect_queue(store, 0).drain_results()) == ["complete"]
