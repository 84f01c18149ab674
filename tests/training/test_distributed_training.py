"""Two processes on the loopback interface must train as one process does."""

import os
import socket

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from qstrong.config import TrainingConfig
from qstrong.label_noise import NetworkPipeline
from qstrong.models import QStrongNetwork
from qstrong.training import Checkpoint
from qstrong.training.augmentation import NoiseSamples, build_noise_augmenter
from qstrong.training.loop import train_network
from qstrong.utils import distributed

CPU = torch.device("cpu")
X, Y = torch.linspace(-1, 1, 48 * 3).view(48, 3).mul(40).sin(), np.arange(48) % 3
CONFIGS = [
    TrainingConfig(epochs=2, batch_size=16, loss=loss, quantile=(quantile, quantile))
    for loss, quantile in [("gce", 1), ("huber", 0.8)]
]


def draw_deterministic_samples(row_indices, sample_count):
    return NoiseSamples(torch.stack([X[row_indices] + 0.1 * index for index in range(sample_count)]))


def run_training(config, augmenter=draw_deterministic_samples):
    """Return each step's gradient, and each row's predicted probabilities."""
    torch.manual_seed(0)
    network, gradients = QStrongNetwork.from_backbone("mlp", (3,), 3), []
    label_noise = NetworkPipeline(X.numpy(), Y, CPU)

    def record_gradient(optimizer, *_):
        if isinstance(optimizer, torch.optim.AdamW):
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))

    with register_optimizer_step_pre_hook(record_gradient):
        train_network(network, augmenter, label_noise, np.arange(48), config, Checkpoint(None, 0), progress=False)
    return torch.stack(gradients), label_noise.pred_probs


def run_rank(rank, port, expected_results):
    torch.set_num_threads(1)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_RESTART_COUNT": 0}
    os.environ.update({name: str(value) for name, value in variables.items()})
    with distributed.init_distributed("cpu") as context:
        for config, (expected_gradients, expected_pred_probs) in zip(CONFIGS, expected_results, strict=True):
            gradients, pred_probs = run_training(config)
            relative_errors = (gradients - expected_gradients).norm(dim=1) / expected_gradients.norm(dim=1)
            assert relative_errors.max() < 1e-4, relative_errors
            torch.testing.assert_close(pred_probs, expected_pred_probs, atol=1e-4, rtol=0)

        augmenter, batches = build_noise_augmenter(np.zeros((48, 3), np.float32), (1.0,), None, "none", CPU), []

        def record_samples(row_indices, sample_count):
            batches.append(augmenter(row_indices, sample_count))
            return batches[-1]

        run_training(CONFIGS[0], record_samples)
        noise = context.all_gather_tensor(torch.cat([batch.inputs.flatten(0, 1) for batch in batches]))
        assert len(noise.unique(dim=0)) == len(noise) == 2 * 2 * 48


def test_gradients_match_single_process_and_noise_differs_between_ranks():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(run_rank, args=(port, [run_training(config) for config in CONFIGS]), nprocs=2)
