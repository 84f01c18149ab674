"""The error Hamiltonian, its ground state, the quantum metric, noise channels, certificates and the Qiskit export.

In shapes, B is the batch size, K the Hilbert space dimension, m the number of features and C the number of observables.
N is K rounded up to a power of 2. "Packed" refers to the real representation of Hermitian matrices in `hermitian`.
"""

from qstrong.quantum.device import DeviceNoise
from qstrong.quantum.ground_state import compute_ground_state
from qstrong.quantum.hamiltonian import build_error_hamiltonian, compute_hamiltonian_grad_sample
from qstrong.quantum.hermitian import compute_density_matrix, pack_hermitian, unpack_hermitian
from qstrong.quantum.metric import compute_metric_eigenvalues, compute_metric_gap, compute_quantum_metric
from qstrong.quantum.qiskit_export import QiskitProgram

__all__ = [
    "DeviceNoise",
    "QiskitProgram",
    "build_error_hamiltonian",
    "compute_density_matrix",
    "compute_ground_state",
    "compute_hamiltonian_grad_sample",
    "compute_metric_eigenvalues",
    "compute_metric_gap",
    "compute_quantum_metric",
    "pack_hermitian",
    "unpack_hermitian",
]
