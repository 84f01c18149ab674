"""The time to compute a certified-accuracy curve, compared with the faster of ART and a batched loop at n = 100,000.

python -m benchmarks.curve DATA [speed] [stopping] [accuracy] [--networks lenet conv4] [--model RUN/model]

`stopping` measures the certified accuracy lost to early stopping, and `accuracy` that lost to int8, from -n samples.
With --model, that Q-STRONG network is timed. Otherwise the networks are first trained with Gaussian augmentation. DATA
is MNIST, or CIFAR-10 for ResNet-18.
"""

import argparse
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import qstrong
from benchmarks.certify import build_baseline_jobs, get_workload
from benchmarks.interleaving import measure_interleaved, read_clock
from benchmarks.networks import build_network
from benchmarks.stopping import estimate_class_probabilities, replay_early_stopping
from benchmarks.timing import add_device_argument, describe_hardware
from qstrong.data import fit_encoding, load_training_data
from qstrong.smoothing.bounds import compute_max_radius
from qstrong.utils.subsampling import sample_row_indices

N, ALPHA, TRAINING_SIGMA = 100_000, 0.001, 0.5
EPOCHS = {"lenet": 4, "conv4": 1, "resnet18": 4}


class LogitsWrapper(nn.Module):
    """Returns the logits of `network` as a tensor, which the baselines require."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x).logits


def train_network(name, x, y, sigma):
    """Return the network `name`, trained with Gaussian augmentation at `sigma`."""
    model = build_network(name)[0].to(x.device)
    index_batches = [
        indices for _ in range(EPOCHS[name]) for indices in torch.randperm(len(x), device=x.device).split(128)
    ]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(index_batches))
    for indices in index_batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x[indices] + sigma * torch.randn_like(x[indices])), y[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


def load_or_train_network(name, x, y, weights_directory):
    """Return the trained network `name`. If `weights_directory` is set, its weights are kept there between runs."""
    path = weights_directory and weights_directory / f"{name}.pt"
    if path and path.exists():
        model = build_network(name)[0].to(x.device)
        model.load_state_dict(torch.load(path, map_location=x.device))
        return model.eval()
    model = train_network(name, x, y, TRAINING_SIGMA)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    return model


def get_radii(sigma, n=N):
    return np.arange(0, sigma * compute_max_radius(n, ALPHA), 0.25)


def benchmark_speed(classifiers, baseline_jobs, x, y):
    """Time the curve. A baseline's time per sample is constant, so it is extrapolated from part of one input's."""
    for precision, smoothed in classifiers.items():
        radii = get_radii(smoothed.schedule.levels[0])
        smoothed.certify(x[:8], n=100, progress=False)
        before = measure_interleaved(baseline_jobs, 1)
        start_time = read_clock()
        certificates = smoothed.certify(x, radii=radii, progress=False)
        seconds = (read_clock() - start_time) / len(x)
        after = measure_interleaved(baseline_jobs, 1)
        speedups = {name: N * (before[name] + after[name]) / 2 / seconds for name in baseline_jobs}
        print(
            f"  {precision}: {seconds:.3g} s per input, {min(speedups.values()):.1f}× the fastest baseline, "
            f"{speedups['loop']:.1f}× the loop, {N / certificates.samples.mean():.1f}× fewer samples; "
            f"accuracy at {radii}: {(100 * certificates.accuracy(y)).round(1)}",
            flush=True,
        )


def benchmark_stopping(smoothed, x, y, n):
    """Replay early stopping on the class probabilities of one fixed-sample run.

    Sampling variance between two real runs would hide a loss of half a point.
    """
    sigma, certificates = smoothed.schedule.levels[0], smoothed.certify(x, n=n, progress=False)
    probabilities = estimate_class_probabilities(certificates.radius, sigma, n)
    sample_count, accuracy_loss = replay_early_stopping(probabilities, certificates.correct(y), sigma)
    print(f"  replay: {N / sample_count:.1f}× fewer samples; points lost: {(100 * accuracy_loss).round(2)}", flush=True)


def benchmark_accuracy(classifiers, x, y, n):
    """Compare the certified accuracy of the precisions. One seed and one batch size give them the same noise."""
    radii = get_radii(classifiers["float32"].schedule.levels[0], n)
    for precision, smoothed in classifiers.items():
        certificates = smoothed.certify(TensorDataset(x, y), n=n, seed=0, progress=False)
        print(
            f"  {precision}, n = {n:,}: accuracy at {radii}: {(100 * certificates.accuracy(radii=radii)).round(1)}, "
            f"average radius {(certificates.radius * certificates.correct()).mean():.4f}",
            flush=True,
        )


def build_classifiers(model, sigma, training_inputs, precisions, **options):
    smoothed = qstrong.Smoothed(model, sigma, device=training_inputs.device, **options)
    return {name: smoothed.quantize(training_inputs) if name == "int8" else smoothed for name in precisions}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("parts", nargs="*", default=["speed", "stopping", "accuracy"])
    parser.add_argument("--networks", nargs="+", default=["lenet", "conv4"], choices=EPOCHS)
    add_device_argument(parser)
    parser.add_argument("--model")
    parser.add_argument("--inputs", type=int, default=100)
    parser.add_argument("--precisions", nargs="+", choices=["float32", "int8"])
    parser.add_argument("--sigmas", nargs="+", type=float, default=[0.25, 0.5])
    parser.add_argument("--weights", type=Path, help="A directory in which to keep the trained weights.")
    parser.add_argument("-n", type=int, default=N)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    data = load_training_data(arguments.data)
    test_indices = sample_row_indices(len(data.test), arguments.inputs, np.random.default_rng(0), sort=False)
    preprocessor, classes = fit_encoding(data.x), np.unique(data.y)
    (x, y), (test_x, test_y) = (
        [
            torch.tensor(values).to(arguments.device)
            for values in (preprocessor.transform_lazily(split.x)[:], classes.searchsorted(split.y))
        ]
        for split in (data, data.test.take(test_indices))
    )
    print(describe_hardware(arguments.device))
    if arguments.model:
        models = {"Q-STRONG network": qstrong.load(arguments.model, device=arguments.device).network_}
    else:
        models = {name: load_or_train_network(name, x, y, arguments.weights) for name in arguments.networks}
    precisions = arguments.precisions or ["float32", "int8"][: 1 if x.is_cuda else 2]
    for name, model in models.items():
        if "speed" in arguments.parts:
            workload = get_workload(name if name in EPOCHS else "conv4", x.device)
            baseline_jobs = build_baseline_jobs(LogitsWrapper(model) if arguments.model else model, test_x, *workload)
        for sigma in arguments.sigmas:
            print(f"{name}, σ = {sigma}, {len(test_x)} inputs")
            classifiers = build_classifiers(model, sigma, x, precisions)
            if "speed" in arguments.parts:
                benchmark_speed(classifiers, baseline_jobs, test_x, test_y)
            if "stopping" in arguments.parts:
                benchmark_stopping(classifiers[precisions[-1]], test_x, test_y, arguments.n)
            if "accuracy" in arguments.parts:
                classifiers = build_classifiers(model, sigma, x, ["float32", "int8"], batch_size=500)
                benchmark_accuracy(classifiers, test_x, test_y, arguments.n)


if __name__ == "__main__":
    main()
