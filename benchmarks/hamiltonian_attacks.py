"""Gradient attacks on the quantum head's Hamiltonian and operators, for the benchmark and the tests.

Each attack is projected gradient descent on a logit margin, with one run for each of the `target_count` runner-up
classes. Matrices are complex128.
"""

import numpy as np
import torch

from qstrong.quantum import compute_ground_state, pack_hermitian, unpack_hermitian


def read_exported_matrices(programs):
    """Return the Hamiltonians (B, N, N) and the observables (C, N, N) of the results of `export_qiskit`."""
    operator_lists = [program.hamiltonian for program in programs], programs[0].observables
    return [torch.tensor(np.stack([operator.to_matrix() for operator in operators])) for operators in operator_lists]


def compute_ground_state_logits(hamiltonians, observables):
    states, _ = compute_ground_state(pack_hermitian(hamiltonians))
    return states.flatten(1) @ pack_hermitian(observables).flatten(1).T


def compute_stacked_norms(errors):
    """Return ‖Σₖ Eₖ²‖^½, (B,), for Hermitian `errors` E (B, m, K, K). For m = 1 it is the spectral norm."""
    stacked = errors.flatten(1, 2)
    return torch.linalg.eigvalsh(stacked.mH @ stacked)[:, -1].sqrt()


def attack_hamiltonians(hamiltonians, observables, radii, step_count=20, target_count=4):
    """Return whether an error of spectral norm `radii` (B,) changes the prediction of each of `hamiltonians`."""

    def compute_logits(errors):
        return compute_ground_state_logits(hamiltonians + errors[:, 0], observables)

    def clip_eigenvalues(errors):
        eigenvalues, eigenvectors = torch.linalg.eigh(errors)
        return (eigenvectors * eigenvalues.clamp(-1, 1)[..., None, :]) @ eigenvectors.mH

    return _run_pgd(compute_logits, clip_eigenvalues, hamiltonians[:, None].shape, radii, step_count, target_count)


def attack_operators(head, features, radii, step_count=20, target_count=4):
    """Return whether operator errors of stacked norm `radii` (B,) change the float64 `head`'s class for `features`."""
    operators = unpack_hermitian(head.hamiltonian.operators.detach())
    displacements = operators - features[:, :, None, None] * torch.eye(head.dimension)

    def compute_logits(errors):
        stacked = (displacements + errors).flatten(1, 2)
        states, _ = compute_ground_state(pack_hermitian(head.energy_scale * stacked.mH @ stacked / 2))
        return head.compute_logits(states)

    return _run_pgd(compute_logits, _normalize_errors, displacements.shape, radii, step_count, target_count)


def _normalize_errors(errors):
    return errors / compute_stacked_norms(errors).clamp_min(1e-300)[:, None, None, None]


def _run_pgd(compute_logits, project, shape, radii, step_count, target_count):
    """Return whether any iterate changes the class. `project` maps errors of `shape` into the unit ball."""
    scales = torch.as_tensor(radii)[:, None, None, None]
    ranked_classes = compute_logits(torch.zeros(shape, dtype=torch.complex128)).argsort(1, descending=True)
    classes, is_changed = ranked_classes[:, :1], torch.zeros(shape[0], dtype=torch.bool)
    for target_classes in ranked_classes[:, 1 : 1 + target_count].split(1, dim=1):
        errors = 0.1 * _normalize_errors(unpack_hermitian(torch.randn(shape, dtype=torch.float64)))
        for step_size in np.geomspace(1.5, 0.2, step_count):
            packed_errors = pack_hermitian(errors).requires_grad_()
            logits = compute_logits(scales * unpack_hermitian(packed_errors))
            is_changed |= logits.argmax(1) != classes[:, 0]
            margins = logits.gather(1, classes) - logits.gather(1, target_classes)
            [gradient] = torch.autograd.grad(margins.sum(), packed_errors)
            errors = project(errors - step_size * _normalize_errors(unpack_hermitian(gradient)))
    return is_changed.numpy()
