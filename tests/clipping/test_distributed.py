"""Clipping under DistributedDataParallel with two ranks, compared with one process on the global batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qstrong.clipping import QuantileClipper
from qstrong.exceptions import UnsupportedModelError
from tests.clipping.reference import (
    assert_relative_error,
    compute_per_sample_gradients,
    compute_row_losses,
    compute_weighted_loss_gradient,
    get_flat_grad,
    sample_normal,
)

RANK_SLICES = [slice(0, 5), slice(5, 8)]


def compute_expected_step(model, x):
    """Return the threshold of the global batch, and the mean over ranks of each rank's mean clipped gradient."""
    gradients = compute_per_sample_gradients(model, compute_row_losses(model(x)))
    norms = gradients.norm(dim=1)
    threshold = norms.quantile(0.5)
    clipped = gradients * (threshold / norms).clamp(max=1)[:, None]
    return threshold.item(), sum(clipped[rank_slice].mean(0) for rank_slice in RANK_SLICES) / 2


def check_window_with_batch_norm_and_empty_rank(rank, batches):
    """Rank 1 has no samples in the second step."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()
    local_model, wrapper = copy.deepcopy(model), DistributedDataParallel(model)
    clipper, local_clipper, all_norms = QuantileClipper(wrapper, 0.6, window_size=16), QuantileClipper(local_model), []
    for shards in [batches[0].split([5, 3]), batches[1].split([8, 0])]:
        model.zero_grad()
        stats = clipper.backward(wrapper(shards[rank]).sin().sum(1))
        shards = [shard for shard in shards if len(shard)]
        shard_norms = [local_clipper.backward(local_model(shard).sin().sum(1)).norms for shard in shards]
        all_norms += shard_norms
        threshold = torch.cat(all_norms).quantile(0.6).item()
        expected = sum(
            compute_weighted_loss_gradient(local_model, local_model(shard).sin().sum(1), norms, threshold)
            for shard, norms in zip(shards, shard_norms, strict=True)
        )
        assert stats.threshold == pytest.approx(threshold)
        assert_relative_error(get_flat_grad(model), expected / 2, 1e-9)


def run_rank(rank, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    torch.manual_seed(0)
    original, batches = nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 2)).double(), sample_normal(2, 8, 3)
    (_, first_grad), (threshold, second_grad) = (compute_expected_step(original, x) for x in batches)
    for pass_wrapper, options in [
        (True, {}),
        (False, {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
    ]:
        model = copy.deepcopy(original)
        if options:
            model[0].unused = nn.Parameter(sample_normal(0))
        wrapper = DistributedDataParallel(model, **options)
        clipper = QuantileClipper(wrapper if pass_wrapper else model, quantile=0.5)
        for _ in range(3):
            model.zero_grad()
            with wrapper.no_sync():
                clipper.backward(compute_row_losses(wrapper(batches[0, RANK_SLICES[rank]])))
            stats = clipper.backward(compute_row_losses(wrapper(batches[1, RANK_SLICES[rank]])))
            assert stats.threshold == pytest.approx(threshold)
            assert_relative_error(get_flat_grad(model), first_grad + second_grad, 1e-9)

    check_window_with_batch_norm_and_empty_rank(rank, batches)
    wrapper = DistributedDataParallel(original, static_graph=True)
    with pytest.raises(UnsupportedModelError, match="static_graph=False"):
        QuantileClipper(wrapper).backward(compute_row_losses(wrapper(batches[0])))
    dist.destroy_process_group()


def test_ranks_use_one_global_threshold(tmp_path):
    torch.multiprocessing.spawn(run_rank, args=((tmp_path / "store").as_uri(),), nprocs=2)
