"""The Hamiltonian certificate and the Qiskit export of a trained network.

Both evaluate the head in float64 on the features that `predict` computes, so they describe the same Hamiltonian.
"""

import copy
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from qstrong.estimators.inference import compute_network_outputs
from qstrong.exceptions import InvalidDataError
from qstrong.models import QStrongNetwork, QuantumOutput
from qstrong.models.head import QuantumHead
from qstrong.quantum import compute_density_matrix, compute_ground_state, unpack_hermitian
from qstrong.quantum.certificate import compute_hamiltonian_radii, compute_operator_radii
from qstrong.quantum.ground_state import compute_spectrum
from qstrong.quantum.padding import pad_hamiltonians
from qstrong.quantum.qiskit_export import QiskitProgram, build_qiskit_programs, check_qiskit_installed
from qstrong.quantum.widths import PairwiseWidths

Perturbation = Literal["hamiltonian", "operators"]

# The rounding allowance, in machine epsilons of the dtype of `predict`. It must exceed the backward error of
# `solve_ground_state` relative to ‖H‖_F, which tests/quantum/test_certificate.py checks for K ≤ 16.
_ROUNDING_EPSILON_COUNT = 64
# With 1,000 classes, a chunk's margins take 16 MB.
_ROWS_PER_CHUNK = 2048
# The batched solver has a fixed cost of several milliseconds, in which LAPACK solves about this many 8 × 8 matrices.
_MIN_ROW_COUNT_OF_BATCHED_SOLVER = 256


class _Float64Head(NamedTuple):
    """A float64 copy of a head on the CPU, and the cached widths of its padded observables."""

    head: QuantumHead
    widths: PairwiseWidths


# The cache is outside the classifier, so that it is never pickled, cloned or saved. It is updated in place, so the
# functions that create its tensors disable inference mode.
_FLOAT64_HEADS: WeakKeyDictionary[QuantumHead, _Float64Head] = WeakKeyDictionary()


class _FeaturePassthroughHead(nn.Module):
    """Appends the features to the logits of `head`, so that one forward pass of a network returns both."""

    def __init__(self, head: QuantumHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> QuantumOutput:
        logits, gap = self.head(features)[:2]
        return QuantumOutput(torch.cat([logits, features], 1), gap)


@torch.inference_mode(False)
@torch.no_grad()
def certify_network(network: QStrongNetwork, encoded_inputs: Any, perturbation: Perturbation) -> np.ndarray:
    """Return each row's radius for errors in the Hamiltonian or the operators, for the class of `predict`."""
    features, (logits, gaps, _) = _compute_features_and_outputs(network, encoded_inputs)
    float64_head = _get_float64_head(network.head)
    chunks = zip(*(tensor.split(_ROWS_PER_CHUNK) for tensor in (features, logits, gaps)), strict=True)
    return torch.cat([_certify_chunk(float64_head, perturbation, *chunk) for chunk in chunks]).numpy()


@torch.inference_mode(False)
@torch.no_grad()
def export_network(network: QStrongNetwork, encoded_inputs: Any) -> list[QiskitProgram]:
    """Return each row's Hamiltonian, ground-state circuit and class observables, padded to whole qubits."""
    check_qiskit_installed()
    features, _ = _compute_features_and_outputs(network, encoded_inputs)
    head, widths = _get_float64_head(network.head)
    hamiltonians = unpack_hermitian(head.compute_hamiltonians(features.double()))
    non_finite_rows = (~hamiltonians.isfinite().all(dim=(1, 2))).nonzero()
    if len(non_finite_rows):
        raise InvalidDataError(
            f"The Hamiltonian of row {int(non_finite_rows[0])} of X is not finite, so it cannot be exported. "
            "Check the row for extreme values."
        )
    return build_qiskit_programs(pad_hamiltonians(hamiltonians), widths.observables)


def _certify_chunk(
    float64_head: _Float64Head, perturbation: Perturbation, features: Tensor, logits: Tensor, gaps: Tensor
) -> Tensor:
    """Return the radii of the classes that `predict` derives from `logits`. The tensors have the dtype of `predict`."""
    (head, widths), features = float64_head, features.double()
    class_indices = torch.from_numpy(logits.double().softmax(1).numpy().argmax(1))
    tolerance = _ROUNDING_EPSILON_COUNT * torch.finfo(logits.dtype).eps
    # In float32, `predict` can overflow where float64 does not.
    is_finite = (logits.sum(1) + gaps).isfinite()
    hamiltonians = head.compute_hamiltonians(features).where(is_finite[:, None, None], 0)
    if logits.dtype != torch.float64:
        logits, gaps = _compute_logits_and_gaps(head, hamiltonians)
    radii = compute_hamiltonian_radii(hamiltonians, gaps.where(is_finite, 0), logits, class_indices, widths, tolerance)
    if perturbation == "operators":
        return compute_operator_radii(radii, hamiltonians, features, head.energy_scale)
    return radii


def _compute_logits_and_gaps(head: QuantumHead, hamiltonians: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate `head` on the packed `hamiltonians`, with the eigensolver that is faster for their number."""
    if len(hamiltonians) < _MIN_ROW_COUNT_OF_BATCHED_SOLVER:
        excitation_energies, eigenvectors = compute_spectrum(hamiltonians)
        states, gaps = compute_density_matrix(eigenvectors[..., 0]), excitation_energies[:, 0]
    else:
        states, gaps = compute_ground_state(hamiltonians)
    return head.compute_logits(states), gaps


def _compute_features_and_outputs(network: QStrongNetwork, encoded_inputs: Any) -> tuple[Tensor, QuantumOutput]:
    """Return the features (B, m) and the outputs of the forward pass of `predict`, in its dtype and on the CPU."""
    # The memo makes a copy that shares the backbone and wraps the head, and leaves `network` unmodified.
    memo = {id(network.backbone): network.backbone, id(network.head): _FeaturePassthroughHead(network.head)}
    outputs = compute_network_outputs(copy.deepcopy(network, memo), encoded_inputs)
    logits, features = outputs.logits.tensor_split([network.architecture.class_count], dim=1)
    return features, QuantumOutput(logits, outputs.gap)


def _get_float64_head(head: QuantumHead) -> _Float64Head:
    """Return the cached copy of `head`. It is rebuilt if any parameter or buffer has changed."""
    cached = _FLOAT64_HEADS.get(head)
    if cached is None or not all(
        torch.equal(tensor.cpu().double(), cached_tensor)
        for tensor, cached_tensor in zip(head.state_dict().values(), cached.head.state_dict().values(), strict=True)
    ):
        head_copy = copy.deepcopy(head).cpu().double()
        cached = _FLOAT64_HEADS[head] = _Float64Head(head_copy, PairwiseWidths(head_copy.build_qubit_observables()))
    return cached
