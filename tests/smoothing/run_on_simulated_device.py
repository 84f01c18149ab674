"""Compare results on the simulated device with the CPU's. `test_devices.py` runs this in a subprocess."""

import contextlib
import copy

import numpy as np
import torch

from qstrong import GapSchedule, Smoothed, evaluate
from qstrong.estimators.inference import compute_network_outputs
from qstrong.evaluation import attacks, device_noise, robustness
from qstrong.models.network import Architecture, QStrongNetwork
from qstrong.smoothing import certification, classifier, prepared_model
from tests.smoothing.simulated_device import CPU, DEVICE, ConstructorMode, DeviceNoiseStream, OperatorMode


def compute_results(network, inputs, device):
    network = copy.deepcopy(network).to(device)
    results = [compute_network_outputs(network, inputs).logits]
    for gap in ("spectral", "metric", lambda output: output.gap.cpu().double().numpy()):
        smoothed = Smoothed(network, GapSchedule((0.5, 0.25)), device=device, gap=gap, mask=[True, True, False])
        results.append(smoothed.certify(inputs, n=40, seed=0).radius)
    smoothed = Smoothed(network, 0.25, device=device)
    labels = results[0].argmax(1).numpy()
    results.append(smoothed.calibrate(inputs, labels, [0], levels=[0.25], sample_count=20, seed=0).calibration.accuracy)
    evaluation = evaluate(smoothed, inputs, labels, n=40, radii=[0.1])
    results += [evaluation.drift["gap"], evaluation.attacks["network"][0], evaluation.device_noise["accuracy"][0]]

    # A function is evaluated on `device`, although the inputs are on the CPU.
    weight = torch.eye(3).to(device)
    function = Smoothed(lambda batch: batch @ weight, 0.25, device=device)
    return [*results, evaluate(function, inputs, inputs.argmax(1), trials="attacks", n=40).attacks["network"][0]]


def main():
    certification.NoiseStream = classifier.NoiseStream = prepared_model.NoiseStream = DeviceNoiseStream
    robustness.use_seed = lambda seed, device: contextlib.nullcontext()
    attacks.STEPS = device_noise._DRAWS = 1
    torch.manual_seed(0)
    network = QStrongNetwork(Architecture("mlp", (3,), class_count=2, feature_count=4, hilbert_dimension=2)).eval()
    inputs = np.random.default_rng(0).normal(size=(4, 3))
    expected_results = compute_results(network, inputs, CPU)
    with OperatorMode(), ConstructorMode():
        actual_results = compute_results(network, inputs, DEVICE)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


if __name__ == "__main__":
    main()
