"""A denoiser whose output is an expectation value in the ground state of a fitted error Hamiltonian.

The Jacobian of the denoiser y(a) = ⟨ψ(a)|A|ψ(a)⟩ is the quantum metric. For training noise of standard deviation σ,
its eigenvalue in a direction in which the data has local standard deviation s is about s² / (s² + σ²). That is near 1
for directions tangent to the data manifold and near 0 for normal directions, regardless of curvature.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
lazy from sklearn.decomposition import PCA

from qstrong.quantum import build_error_hamiltonian, compute_ground_state, compute_metric_eigenvalues

_STEPS = 2_000
_BATCH_SIZE = 128
_MAX_LEARNING_RATE = 0.1
_MAX_COMPONENT_COUNT = 48
# The default noise scale is this multiple of the data's noise floor, and at least `_MIN_NOISE_SCALE`.
_NOISE_FLOOR_MULTIPLIER = 1.5
_MIN_NOISE_SCALE = 0.2
_MAX_NOISE_FLOOR = 0.35


def compute_steps_per_cluster(cluster_count: int) -> int:
    """Divide the optimizer steps of three clusters among `cluster_count`, down to a quarter of `_STEPS` for each."""
    return max(_STEPS // 4, _STEPS * 3 // max(cluster_count, 3))


class HamiltonianDenoiser:
    """The denoiser of one cluster. The constructor fits it, using PyTorch's global random state.

    Args:
        points: The training points, with shape (points, features).
        noise_scale: The standard deviation of the training noise, as a fraction of the standard deviation of the first
            principal component. If None, it is chosen from the noise floor of `points`.
        step_count: The number of optimizer steps.
        advance: Called with 1 after each step, to report progress.
    """

    def __init__(
        self, points: np.ndarray, noise_scale: float | None, step_count: int, advance: Callable[[int], None]
    ) -> None:
        pca = PCA(min(_MAX_COMPONENT_COUNT, len(points) - 1, points.shape[1]), random_state=0).fit(points)
        principal_std = np.sqrt(pca.explained_variance_)
        self.noise_scale = noise_scale or max(
            _MIN_NOISE_SCALE, _NOISE_FLOOR_MULTIPLIER * _estimate_noise_floor(principal_std / principal_std[0])
        )
        # A component whose global standard deviation is far below the noise scale cannot exceed it locally.
        is_retained = principal_std > 0.6 * self.noise_scale * principal_std[0]
        self._projection, self._mean = pca.components_[is_retained].T / principal_std[0], pca.mean_
        component_count = self._projection.shape[1]
        hilbert_dimension = min(max(component_count + 1, 12), 16)
        matrix_shape = (hilbert_dimension, hilbert_dimension)
        self._operators = torch.randn(component_count, *matrix_shape) / math.sqrt(hilbert_dimension)
        # Equivalent to one additional operator whose feature is always 0.
        self._offset = torch.zeros(matrix_shape)
        with torch.enable_grad():
            self._fit_operators(self._project_points(points), step_count, advance)

    def estimate_local_dimension(self, points: np.ndarray) -> np.ndarray:
        """Return, at each point, the number of directions whose local standard deviation exceeds the noise scale."""
        with torch.no_grad():
            hamiltonians = self._build_hamiltonians(self._project_points(points))
            eigenvalues = compute_metric_eigenvalues(hamiltonians, self._operators)
        return (eigenvalues > 0.5).sum(1).numpy()

    def _project_points(self, points: np.ndarray) -> Tensor:
        return torch.tensor((points - self._mean) @ self._projection, dtype=torch.float32)

    def _build_hamiltonians(self, points: Tensor) -> Tensor:
        return build_error_hamiltonian(points, self._operators) + self._offset

    def _fit_operators(self, points: Tensor, step_count: int, advance: Callable[[int], None]) -> None:
        parameters = [self._operators.requires_grad_(), self._offset.requires_grad_()]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _MAX_LEARNING_RATE, step_count, pct_start=0.1, cycle_momentum=False
        )
        for _ in range(step_count):
            batch = points[torch.randint(len(points), (_BATCH_SIZE,))]
            noisy_batch = batch + self.noise_scale * torch.randn_like(batch)
            density_matrices, _ = compute_ground_state(self._build_hamiltonians(noisy_batch))
            denoised_batch = density_matrices.flatten(1) @ self._operators.flatten(1).T
            optimizer.zero_grad()
            (denoised_batch - batch).square().sum(1).mean().backward()
            optimizer.step()
            scheduler.step()
            advance(1)


def _estimate_noise_floor(relative_std: np.ndarray) -> float:
    """Return the scale of isotropic noise, or 0, from principal standard deviations relative to the first.

    Isotropic noise appears as three or more nearly equal trailing values that are well below the first.
    """
    has_noise_floor = len(relative_std) > 3 and relative_std[-3] < min(1.2 * relative_std[-1], _MAX_NOISE_FLOOR)
    return float(relative_std[-3]) if has_noise_floor else 0.0
