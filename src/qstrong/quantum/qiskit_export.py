"""Exporting Hamiltonians, ground states and observables to Qiskit, which is an optional dependency.

Qiskit is little-endian: qubit q is bit q of a basis state's index, as in `channels`.
"""

import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import hadamard
from torch import Tensor
lazy from qiskit import QuantumCircuit
lazy from qiskit.quantum_info import SparsePauliOp

from qstrong.exceptions import MissingDependencyError
from qstrong.quantum.linalg import compute_eigenpairs
from qstrong.quantum.padding import count_qubits

# A dataclass evaluates its annotations, which would import Qiskit with qstrong. A type alias is evaluated lazily.
type _Circuit = QuantumCircuit
type _PauliOperator = SparsePauliOp


@dataclass(frozen=True)
class QiskitProgram:
    """One row's quantum head as Qiskit objects. `QStrongClassifier.export_qiskit` returns one per row.

    Attributes:
        hamiltonian: A `SparsePauliOp`, in the units of `gap` and `certify_hamiltonian`.
        circuit: A `QuantumCircuit` that prepares the ground state from |0…0⟩, with `ry`, `rz` and `cx` gates. The state
            is computed classically. The circuit has no measurements.
        observables: A `SparsePauliOp` per class, in the order of `classes_`, with its bias. Its expectation value is
            the class's logit. The rows of one export share these objects.

    Examples:
        >>> from sklearn.datasets import make_blobs
        >>> from qstrong import QStrongClassifier
        >>> X, y = make_blobs(120, centers=[[6, 0], [0, 6]], random_state=0)
        >>> classifier = QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X, y)
        >>> [program] = classifier.export_qiskit([[6, 0]])
        >>> program.hamiltonian.num_qubits, len(program.observables), sorted(program.circuit.count_ops())
        (2, 2, ['cx', 'ry', 'rz'])
    """

    hamiltonian: _PauliOperator
    circuit: _Circuit
    observables: list[_PauliOperator]


def check_qiskit_installed() -> None:
    if importlib.util.find_spec("qiskit") is None:
        raise MissingDependencyError('export_qiskit needs the qiskit extra. Install it with: pip install ".[qiskit]"')


def build_qiskit_programs(hamiltonians: Tensor, observables: Tensor) -> list[QiskitProgram]:
    """Return a program for each of the padded, finite `hamiltonians` (B, N, N), with `observables` (C, N, N)."""
    pauli_observables = [_decompose_into_paulis(observable) for observable in observables.numpy()]
    ground_states = compute_eigenpairs(hamiltonians)[1][..., 0]
    return [
        QiskitProgram(_decompose_into_paulis(hamiltonian), build_state_circuit(state), list(pauli_observables))
        for hamiltonian, state in zip(hamiltonians.numpy(), ground_states.numpy(), strict=True)
    ]


def build_state_circuit(amplitudes: np.ndarray) -> QuantumCircuit:
    """Return a circuit that prepares the unit vector `amplitudes` (N,), up to a global phase.

    It uses uniformly controlled rotations (Möttönen et al. 2005). Qiskit 2.6's `StatePreparation` has fewer gates, but
    can silently prepare a different state if the amplitudes span many orders of magnitude.
    """
    circuit = QuantumCircuit(count_qubits(len(amplitudes)))
    layers = []
    for _ in range(circuit.num_qubits):
        # Each pair differs in the lowest remaining qubit, and its index is the value of the higher qubits.
        pairs = amplitudes.reshape(-1, 2).T
        moduli, phases = np.abs(pairs), np.angle(pairs)
        layers.append((2 * np.arctan2(moduli[1], moduli[0]), phases[1] - phases[0]))
        amplitudes = np.hypot(*moduli) * np.exp(1j * phases.mean(0))
    for target, (y_angles, z_angles) in reversed(list(enumerate(layers))):
        _append_controlled_rotations(circuit, circuit.ry, y_angles, target)
        _append_controlled_rotations(circuit, circuit.rz, z_angles, target)
    return circuit


def _append_controlled_rotations(
    circuit: QuantumCircuit, append_rotation: Callable[[float, int], object], angles: np.ndarray, target: int
) -> None:
    """Rotate the qubit `target` by `angles[j]` if the higher qubits have the value j.

    Each CNOT reverses the later rotations if its control is 1. The controls follow a Gray code, so the signs form a
    Hadamard matrix, which is its own inverse up to a factor.
    """
    gray_codes = [index ^ (index >> 1) for index in range(len(angles))]
    gate_angles = hadamard(len(angles)) @ angles / len(angles)
    for code, next_code in itertools.pairwise([*gray_codes, 0]):
        append_rotation(gate_angles[code], target)
        if code != next_code:
            circuit.cx(target + (code ^ next_code).bit_length(), target)


def _decompose_into_paulis(matrix: np.ndarray) -> SparsePauliOp:
    # The default tolerances drop coefficients below 1e-5, which would change the logits and the certified Hamiltonian.
    return SparsePauliOp.from_operator(matrix, atol=0, rtol=0)
