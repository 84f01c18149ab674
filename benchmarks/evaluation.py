"""Compare PGD-20 with Foolbox's, and the noise channels with PennyLane's.

python -m benchmarks.evaluation [MODEL DATA]...
"""

import sys
import warnings
from functools import partial

import foolbox
import numpy as np
import pennylane as qml
import torch

import qstrong
from benchmarks.curve import LogitsWrapper
from benchmarks.timing import describe_hardware, measure_seconds
from qstrong.evaluation.attacks import STEPS, attack_base_classifier
from qstrong.evaluation.context import EvaluationContext, compute_true_fraction
from qstrong.quantum import channels, compute_density_matrix, unpack_hermitian
from qstrong.workflows.result_tables import load_model_inputs

QUBIT_COUNT = 3
ERROR_PROBABILITY = 0.15


def compare_attacks(model_path, data_source):
    """Foolbox uses its best step size when accuracy is compared, and its best batch size when time is compared."""
    classifier = qstrong.load(model_path)
    dataset = load_model_inputs(classifier, data_source)
    context = EvaluationContext.from_model(classifier, dataset.x, dataset.y, 500, np.random.default_rng(0))
    foolbox_model = foolbox.PyTorchModel(LogitsWrapper(classifier.network_.requires_grad_(False)).eval(), bounds=(0, 1))

    def compute_foolbox_accuracy(radius, step_size, batch_size):
        attack = foolbox.attacks.L2PGD(rel_stepsize=step_size, steps=STEPS)
        batches = zip(context.inputs.split(batch_size), context.labels.split(batch_size), strict=True)
        is_adversarial = [attack(foolbox_model, inputs, labels, epsilons=radius)[2] for inputs, labels in batches]
        return 1 - compute_true_fraction(torch.cat(is_adversarial))

    for radius in classifier.smoothed_.schedule.levels[0] * np.array([1, 2, 3]):
        accuracy = compute_true_fraction(context.is_base_correct(attack_base_classifier(context, radius)))
        seconds = measure_seconds(partial(attack_base_classifier, context, radius))
        foolbox_accuracy = min(
            compute_foolbox_accuracy(radius, step_size, 250) for step_size in (0.025, 0.125, 0.3, 0.6)
        )
        foolbox_seconds = min(
            measure_seconds(partial(compute_foolbox_accuracy, radius, 0.125, batch_size)) for batch_size in (125, 500)
        )
        print(
            f"{data_source}, radius {radius}: accuracy {accuracy:.1%} (Foolbox {foolbox_accuracy:.1%}), "
            f"{seconds:.2f} s (Foolbox {foolbox_seconds:.2f} s)"
        )


def compare_noise_channels():
    state_vector = torch.nn.functional.normalize(torch.randn(1, 2**QUBIT_COUNT, dtype=torch.complex128))
    density_matrix = unpack_hermitian(compute_density_matrix(state_vector))
    observable = unpack_hermitian(torch.randn(1, 2**QUBIT_COUNT, 2**QUBIT_COUNT).double())
    wires = range(QUBIT_COUNT)

    @qml.qnode(qml.device("default.mixed", wires=QUBIT_COUNT))
    def simulate_channel(channel, apply_gates=lambda: None):
        qml.StatePrep(state_vector[0].numpy(), wires)
        apply_gates()
        for wire in wires:
            channel(ERROR_PROBABILITY, wire)
        return qml.density_matrix(wires)

    for pennylane_channel, apply_channel in (
        (qml.DepolarizingChannel, channels.apply_depolarizing_channel),
        (qml.PhaseFlip, channels.apply_dephasing_channel),
    ):
        difference = apply_channel(density_matrix, ERROR_PROBABILITY)[0].numpy() - simulate_channel(pennylane_channel)
        print(f"{pennylane_channel.__name__}: maximum difference {np.abs(difference).max():.0e}")
    # Readout error is a bit flip between the rotation to the observable's eigenbasis and the measurement.
    rotate_to_eigenbasis = qml.Hermitian(observable[0].numpy(), wires).diagonalizing_gates
    expected = simulate_channel(qml.BitFlip, rotate_to_eigenbasis).diagonal()
    actual = channels.measure_observables(density_matrix, observable, ERROR_PROBABILITY)[1][0, 0].numpy()
    print(f"Readout error: maximum difference {np.abs(actual - expected).max():.0e}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(describe_hardware())
    compare_noise_channels()
    for model_path, data_source in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        compare_attacks(model_path, data_source)
