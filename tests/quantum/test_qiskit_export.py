"""`export_qiskit` against Qiskit's estimator, and the noise channels against Qiskit Aer."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import DensityMatrix, Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error, pauli_error

from benchmarks.base_classifiers import build_untrained_classifier
from qstrong.estimators.inference import compute_network_outputs
from qstrong.exceptions import InvalidDataError, MissingDependencyError
from qstrong.quantum import channels
from qstrong.quantum.qiskit_export import build_state_circuit

TABLE = np.random.default_rng(0).normal(size=(20, 3))
IMAGES = np.random.default_rng(0).random((20, 8, 8))


@pytest.mark.parametrize(
    ("x", "class_count", "qubit_count"),
    [(TABLE, 2, 2), (TABLE, 10, 3), (TABLE, 77, 4), (TABLE, 1_000, 4), (IMAGES, 10, 3)],
    ids=["2 classes", "10 classes", "77 classes", "1,000 classes", "float32"],
)
def test_qiskit_estimator_reproduces_logits_and_gaps(x, class_count, qubit_count):
    classifier, x = build_untrained_classifier(x, class_count), x[: 1 if class_count > 100 else 2]
    classifier.network_.head.energy_scale.fill_(2.5)
    classifier.network_.head.measurement.bias.data.normal_()
    expected = compute_network_outputs(classifier.network_, classifier.encode_inputs(x))
    for program, logits, gap in zip(classifier.export_qiskit(x), expected.logits, expected.gap, strict=True):
        assert program.circuit.num_qubits == qubit_count
        # The estimator simulates the circuit once per observable, so it gets at most 10. All are checked as matrices.
        step, state = math.ceil(class_count / 10), Statevector(program.circuit)
        [result] = StatevectorEstimator().run([(program.circuit, program.observables[::step])]).result()
        np.testing.assert_allclose(result.data.evs, logits[::step], rtol=0, atol=1e-5)
        matrices = np.stack([observable.to_matrix() for observable in program.observables])
        np.testing.assert_allclose(matrices @ state.data @ state.data.conj(), logits, rtol=0, atol=1e-5)
        energies = np.linalg.eigvalsh(program.hamiltonian.to_matrix())
        assert energies[1] - energies[0] == pytest.approx(gap.item(), rel=1e-5)
        assert state.expectation_value(program.hamiltonian) == pytest.approx(energies[0])


def test_small_pauli_coefficients_are_preserved():
    classifier = build_untrained_classifier(TABLE, 2)
    [expected] = classifier.export_qiskit(TABLE[:1])
    classifier.network_.head.energy_scale.fill_(2**-40)
    [program] = classifier.export_qiskit(TABLE[:1])
    np.testing.assert_allclose(2**40 * program.hamiltonian.to_matrix(), expected.hamiltonian.to_matrix())


@pytest.mark.parametrize("dimension", [2, 4, 16])
def test_circuit_prepares_sparse_states_and_amplitudes_of_any_magnitude(dimension):
    rng = np.random.default_rng(0)
    dense_states = rng.normal(size=(25, dimension, 2)) @ [1, 1j] * 10 ** (-10 * rng.random((25, dimension)))
    for state in [*dense_states, *-np.eye(dimension), np.ones(dimension)]:
        state = state / np.linalg.norm(state)
        np.testing.assert_allclose(DensityMatrix(build_state_circuit(state)), np.outer(state, state.conj()), atol=1e-12)


def test_non_finite_hamiltonian_is_rejected():
    classifier = build_untrained_classifier(TABLE, 2)
    classifier.network_.backbone.register_forward_hook(
        lambda module, inputs, features: features.index_fill(0, torch.tensor(3), torch.nan)
    )
    with pytest.raises(InvalidDataError, match="row 3 of X is not finite"):
        classifier.export_qiskit(TABLE)


def test_export_without_qiskit_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "qiskit", None)
    with pytest.raises(MissingDependencyError, match=r'pip install ".\[qiskit\]"'):
        build_untrained_classifier(TABLE, 2).export_qiskit(TABLE)


def test_estimator_imports_and_certifies_without_qiskit(pytestconfig):
    script = """
import sys
sys.modules["qiskit"] = None
import numpy as np
from benchmarks.base_classifiers import build_untrained_classifier
assert build_untrained_classifier(np.eye(20), 2).certify_hamiltonian(np.eye(20)).all()
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)


@pytest.fixture(params=[2, 77], ids=["2 qubits", "4 qubits, padded"])
def program(request):
    return build_untrained_classifier(TABLE, request.param).export_qiskit(TABLE[:1])[0]


def simulate_noise_layer(circuit, error):
    """Return Aer's density matrix after `circuit`, with `error` on each qubit at the end."""
    noise_model, circuit = NoiseModel(), circuit.copy()
    noise_model.add_all_qubit_quantum_error(error, "id")
    circuit.id(circuit.qubits)
    circuit.save_density_matrix()
    return AerSimulator(method="density_matrix", noise_model=noise_model).run(circuit).result().data()["density_matrix"]


@pytest.mark.parametrize(
    ("apply_channel", "aer_error"),
    [
        (channels.apply_depolarizing_channel, depolarizing_error(4 * 0.1 / 3, 1)),
        (channels.apply_dephasing_channel, pauli_error([("Z", 0.1), ("I", 0.9)])),
    ],
    ids=["depolarizing", "dephasing"],
)
def test_channel_matches_aer(program, apply_channel, aer_error):
    states = apply_channel(torch.from_numpy(DensityMatrix(program.circuit).data)[None], 0.1)
    np.testing.assert_allclose(states[0], simulate_noise_layer(program.circuit, aer_error).data, atol=1e-12)


def test_readout_error_matches_aer(program):
    shot_count, observable = 40_000, torch.from_numpy(program.observables[0].to_matrix())
    states = torch.from_numpy(DensityMatrix(program.circuit).data)[None]
    _, probabilities = channels.measure_observables(states, observable[None], readout_error=0.1)

    noise_model, circuit = NoiseModel(), program.circuit.copy()
    noise_model.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    circuit.unitary(torch.linalg.eigh(observable).eigenvectors.numpy().conj().T, circuit.qubits)
    circuit.measure_all()
    counts = (
        AerSimulator(noise_model=noise_model).run(circuit, shots=shot_count, seed_simulator=0).result().get_counts()
    )
    frequencies = [counts.int_outcomes().get(index, 0) / shot_count for index in range(len(observable))]
    standard_errors = (probabilities * (1 - probabilities) / shot_count).sqrt()
    assert ((torch.tensor(frequencies) - probabilities) / standard_errors).abs().max() < 4
