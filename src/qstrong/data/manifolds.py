"""Synthetic manifolds of known intrinsic dimension."""

from typing import Literal

import numpy as np
from scipy.stats import ortho_group

type ManifoldName = Literal["sphere", "roll", "cube"]


def generate_manifold(
    manifold: ManifoldName,
    intrinsic_dimension: int,
    row_count: int,
    ambient_dimension: int,
    noise_std: float,
    outlier_fraction: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample points with binary labels from a randomly rotated manifold of radius about 1.

    Args:
        manifold: "sphere", "roll" (a Swiss roll) or "cube".
        intrinsic_dimension: The dimension of the manifold.
        row_count: The number of points.
        ambient_dimension: The number of columns. A sphere or a roll needs at least `intrinsic_dimension` + 1.
        noise_std: The standard deviation of the Gaussian noise that is added to every column.
        outlier_fraction: The fraction of the rows, from the first, that are replaced with points uniform in [−2, 2].
            Their labels are independent of their coordinates.
        rng: The random number generator.

    Returns:
        The points, of shape (`row_count`, `ambient_dimension`), and their labels, 0 or 1.

    Examples:
        >>> import numpy as np
        >>> x, y = generate_manifold("sphere", 2, 100, 10, 0.0, 0.0, np.random.default_rng(0))
        >>> x.shape, int(np.linalg.matrix_rank(x))
        ((100, 10), 3)
    """
    points = rng.uniform(-1, 1, (row_count, intrinsic_dimension))
    y = np.abs(points[:, 0]) < 0.5
    if manifold == "sphere":
        points = rng.normal(size=(row_count, intrinsic_dimension + 1))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        y = points[:, 0] * points[:, 1] > 0
    elif manifold == "roll":  # The standard Swiss roll of 1.5 turns. The other directions are flat.
        angle = 1.5 * np.pi * (2 + points[:, 0])
        points = np.column_stack([angle * np.cos(angle) / 10, angle * np.sin(angle) / 10, points[:, 1:]])
    basis = ortho_group.rvs(ambient_dimension, random_state=rng)[: points.shape[1]]
    x = points @ basis + rng.normal(0, noise_std, (row_count, ambient_dimension))
    outlier_count = round(outlier_fraction * row_count)
    x[:outlier_count] = rng.uniform(-2, 2, (outlier_count, ambient_dimension))
    return x, y.astype(np.int64)
