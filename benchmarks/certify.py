"""Certification throughput compared with two baselines, ART and a batched loop, each at its fastest batch size.

python -m benchmarks.certify [full] [small] [head] [--networks lenet conv4] [--device cuda]

To limit an x86-64 CPU to AVX2, set ONEDNN_MAX_CPU_ISA=AVX2, ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import copy
import functools
import logging
import warnings
from collections import defaultdict

import numpy as np
import torch
from scipy.stats import beta, norm

from benchmarks.interleaving import measure_interleaved
from benchmarks.networks import NETWORKS, build_network
from benchmarks.timing import add_device_argument, describe_hardware, measure_seconds
from qstrong import GapSchedule, Smoothed
from qstrong.quantum import compute_ground_state, unpack_hermitian
from qstrong.utils.devices import has_bfloat16

SIGMA, ALPHA, SELECTION_SAMPLE_COUNT = 0.5, 0.001, 100
SMALL_NETWORKS = ("mlp", "lenet", "conv4")
ROUND_COUNT = 3
# A baseline has no cost per call, so a short call gives its rate. `Smoothed` checks the model in every call, which is
# negligible at n = 100,000. So for the slow networks on a CPU, it gets this multiple of the baselines' samples.
SLOW_NETWORK_SAMPLE_FACTOR = 4
# The noise samples per call, and the candidate batch sizes of the baselines. On a CPU, a call takes a few seconds.
CPU_WORKLOADS = {
    "mlp": (100_000, (500, 1_000, 2_000, 5_000, 10_000)),
    "lenet": (20_000, (50, 100, 200, 400, 1_000)),
    "conv4": (10_000, (50, 100, 200, 400)),
    "resnet18": (128, (8, 16, 32)),
    "resnet110": (256, (16, 32, 64)),
    "resnet50": (24, (2, 4)),
    "vit": (12, (2, 4)),
}
GPU_WORKLOADS = {
    "mlp": (100_000, (10_000, 25_000, 100_000)),
    "lenet": (100_000, (2_000, 10_000, 25_000, 100_000)),
    "conv4": (100_000, (2_000, 10_000, 25_000, 100_000)),
    "resnet18": (100_000, (500, 2_000, 5_000)),
    "resnet110": (100_000, (500, 2_000, 5_000)),
    "resnet50": (10_000, (100, 250, 500)),
    "vit": (10_000, (100, 250, 500)),
}


def count_samples(n):
    """Return the number of noise samples that a baseline draws for one input, including its selection sample."""
    return n + get_selection_sample_count(n)


def get_selection_sample_count(n):
    return min(SELECTION_SAMPLE_COUNT, n // 4)


def get_workload(name, device):
    return (CPU_WORKLOADS if device.type == "cpu" else GPU_WORKLOADS)[name]


@torch.inference_mode()
def sample_class_counts(model, x, sigma, n, batch_size):
    class_counts = 0
    for start in range(0, n, batch_size):
        logits = model(torch.randn(min(batch_size, n - start), *x.shape, device=x.device).mul_(sigma).add_(x))
        class_counts = class_counts + logits.argmax(1).bincount(minlength=logits.shape[1])
    return class_counts


def certify_with_loop(model, inputs, n, batch_size, sigma=SIGMA):
    """Return the labels and radii of CERTIFY from Cohen et al. (2019), one input at a time."""
    labels, radii = [], []
    for x in inputs:
        label = int(sample_class_counts(model, x, sigma, get_selection_sample_count(n), batch_size).argmax())
        top_class_count = int(sample_class_counts(model, x, sigma, n, batch_size)[label])
        radius = sigma * norm.ppf(beta.ppf(ALPHA, top_class_count, n - top_class_count + 1)) if top_class_count else 0
        labels.append(label if radius > 0 else -1)
        radii.append(max(radius, 0))
    return np.array(labels), np.array(radii)


def certify_with_art(model, inputs, n, batch_size):
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    shape, loss = tuple(inputs.shape[1:]), torch.nn.CrossEntropyLoss()
    options = {
        "sample_size": get_selection_sample_count(n),
        "scale": SIGMA,
        "alpha": ALPHA,
        "device_type": "gpu" if inputs.is_cuda else "cpu",
    }
    return PyTorchRandomizedSmoothing(model, loss, shape, 10, **options).certify(
        inputs.cpu().numpy(), n=n, batch_size=batch_size
    )


def tune_baseline(certify, model, x, batch_sizes):
    """Return `certify(inputs, n)` bound to the fastest of `batch_sizes`."""
    jobs = {size: (functools.partial(certify, model, x[:1], 2 * size, size), 1) for size in batch_sizes}
    seconds = measure_interleaved(jobs, 3)
    fastest = min(batch_sizes, key=lambda size: seconds[size] / count_samples(2 * size))
    return functools.partial(certify, model, batch_size=fastest)


def certify_with_autocast(dtype, model, inputs, *arguments, **options):
    with torch.autocast(inputs.device.type, dtype):
        return certify_with_loop(model, inputs, *arguments, **options)


def build_baseline_jobs(model, x, n, batch_sizes):
    """Return a job for each float32 baseline on the first input of `x`, and its sample count."""
    models = {"loop": model}
    if x.ndim == 4:
        models["channels-last loop"] = copy.deepcopy(model).to(memory_format=torch.channels_last)
    jobs = {name: (tune_baseline(certify_with_loop, item, x, batch_sizes), n) for name, item in models.items()}
    # ART draws its noise on the CPU, so on a GPU it is much slower than the loop.
    art_sizes, art_count = (batch_sizes[:1], 2 * batch_sizes[0]) if x.is_cuda else (batch_sizes, n)
    art = tune_baseline(certify_with_art, copy.deepcopy([*models.values()][-1]), x, art_sizes)
    return {
        name: (functools.partial(certify, x[:1], count), count_samples(count))
        for name, (certify, count) in {**jobs, "ART": (art, art_count)}.items()
    }


def build_smoothed_classifiers(model, x):
    """Return the smoothed classifiers to time, by precision."""
    smoothed = {"float32": Smoothed(model, SIGMA, device=x.device)}
    if has_bfloat16(x.device):
        smoothed["bfloat16"] = Smoothed(model, SIGMA, precision="bfloat16", device=x.device)
    if not x.is_cuda:
        return smoothed | {"int8": smoothed["float32"].quantize(torch.rand(16, *x.shape[1:]))}
    options = {"precision": "float16", "device": x.device}
    return smoothed | {
        "float16": Smoothed(model, SIGMA, **options),
        "compiled float16": Smoothed(model, SIGMA, backend="compiled", **options),
    }


def benchmark_throughput(names, device):
    print("\nFixed-sample certification of one input per call, in samples per second.")
    speedups = defaultdict(list)
    for name in names:
        (model, shape), (n, batch_sizes) = build_network(name), get_workload(name, device)
        model, x = model.eval().to(device), torch.rand(1, *shape, device=device)
        # A clear top class keeps the selection sample at the baselines' size.
        [*model.parameters()][-1].data[0] += 1_000 if name == "resnet50" else 10
        jobs = build_baseline_jobs(model, x, n, batch_sizes)
        baseline_names = list(jobs)
        if x.is_cuda:
            certify = functools.partial(certify_with_autocast, torch.float16)
            compiled_model = torch.compile(copy.deepcopy(model).to(memory_format=torch.channels_last))
            fastest = tune_baseline(certify, compiled_model, x, batch_sizes)
            jobs["compiled float16 loop"] = functools.partial(fastest, x, n), count_samples(n)
        classifiers = build_smoothed_classifiers(model, x)
        n *= SLOW_NETWORK_SAMPLE_FACTOR if name not in SMALL_NETWORKS and not x.is_cuda else 1
        for precision, smoothed in classifiers.items():
            call = functools.partial(smoothed.certify, x, n=n, progress=False)
            jobs[precision] = call, int(call().samples[0])
        rates = {job: 1 / seconds for job, seconds in measure_interleaved(jobs, ROUND_COUNT).items()}
        print(f"{name}, n = {n:,}: " + ", ".join(f"{job} {rate:,.1f}" for job, rate in rates.items()))
        for precision in classifiers:
            ratios = rates[precision] / max(map(rates.get, baseline_names)), rates[precision] / rates["loop"]
            speedups[precision].append(ratios)
            print(f"  {precision}: {ratios[0]:.2f}× the fastest baseline, {ratios[1]:.2f}× the loop", flush=True)
    for precision, ratios in speedups.items():
        fastest_ratio, loop_ratio = np.exp(np.log(ratios).mean(0))
        print(f"geometric mean, {precision}: {fastest_ratio:.2f}× the fastest baseline, {loop_ratio:.2f}× the loop")


def benchmark_small_jobs(names, device):
    print("\nSmall jobs, in ms: qstrong / the batched loop with the same n.")
    for name in (name for name in names if name in SMALL_NETWORKS):
        (model, shape), (_, batch_sizes) = build_network(name), get_workload(name, device)
        model, x = model.eval().to(device), torch.rand(1_000, *shape, device=device)
        # Give the untrained network a clear top class, as a trained one has for most inputs.
        model[-1].bias.data[0] += 1
        loop = tune_baseline(certify_with_loop, model, x, batch_sizes)
        smoothed, levels = Smoothed(model, SIGMA, device=device), (1.0, 0.5, 0.25)
        # No sample passes this gate, so all three levels draw n samples.
        cascade = Smoothed(model, GapSchedule(levels, kappa=1e-9, beta=0), device=device)
        for classifier in (smoothed, cascade):
            classifier.certify(x[:1], n=100)
        call = functools.partial
        jobs = {
            "predict one row, n = 100": (call(smoothed.predict, x[:1], 100), call(loop, x[:1], 100), 100),
            "predict one row, n = 1,000": (call(smoothed.predict, x[:1], 1_000), call(loop, x[:1], 1_000), 20),
            "predict one row, n = 100,000": (call(smoothed.predict, x[:1]), call(loop, x[:1], 100_000), 3),
            f"{len(x):,} rows, n = 100": (call(smoothed.certify, x, 100, progress=False), call(loop, x, 100), 3),
            "three levels, 4 rows, n = 5,000": (
                call(cascade.certify, x[:4], 5_000, progress=False),
                lambda loop=loop, x=x, levels=levels: [loop(x[:4], 5_000, sigma=sigma) for sigma in levels],
                3,
            ),
        }
        for job, (qstrong_call, baseline_call, round_count) in jobs.items():
            seconds = measure_interleaved({"qstrong": (qstrong_call, 1), "loop": (baseline_call, 1)}, round_count)
            print(
                f"{name}, {job}: {1e3 * seconds['qstrong']:,.2f} / {1e3 * seconds['loop']:,.2f} "
                f"({seconds['loop'] / seconds['qstrong']:.2f}×)"
            )


@torch.no_grad()
def benchmark_quantum_head(names, device):
    matrix_count = 2**13 if device.type == "cpu" else 2**19
    packed, observables = torch.randn(matrix_count, 8, 8, device=device), torch.randn(64, 10, device=device)
    matrices = unpack_hermitian(packed[:8_192])
    qstrong_seconds, baseline_seconds = (
        measure_seconds(lambda: compute_ground_state(packed), 20) / matrix_count,
        measure_seconds(lambda: torch.linalg.eigh(matrices), 10) / 8_192,
    )
    predictions = (compute_ground_state(packed)[0][:8_192].flatten(1) @ observables).argmax(1)
    expected = (
        compute_ground_state(packed[:8_192].double().requires_grad_())[0].flatten(1) @ observables.double()
    ).argmax(1)
    print(
        f"\nGround state and gap, K = 8: {qstrong_seconds * 1e6:.3f} µs against {baseline_seconds * 1e6:.3f} µs "
        f"for eigh ({baseline_seconds / qstrong_seconds:.1f}×); "
        f"{int((predictions != expected).sum())} of 8,192 predictions differ from float64 eigh"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["full", "small", "head"])
    parser.add_argument("--networks", nargs="+", default=[name for name in NETWORKS if name != "vit"], choices=NETWORKS)
    add_device_argument(parser)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(describe_hardware(arguments.device))
    for part in arguments.parts:
        {"full": benchmark_throughput, "small": benchmark_small_jobs, "head": benchmark_quantum_head}[part](
            arguments.networks, arguments.device
        )


if __name__ == "__main__":
    main()
