"""Intrinsic dimension estimation as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
lazy from scipy.sparse.csgraph import connected_components
lazy from sklearn.neighbors import NearestNeighbors

from qstrong.dimension.denoiser import HamiltonianDenoiser, compute_steps_per_cluster
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.utils.devices import use_seed
from qstrong.utils.progress import track_progress
from qstrong.utils.subsampling import sample_row_indices
from qstrong.utils.validation import check_positive

_MIN_ROW_COUNT = 20
_MAX_TRAINING_ROW_COUNT = 20_000
# The size of the subsample that the nearest-neighbor graph is built on.
_MAX_REFERENCE_ROW_COUNT = 2_500
_NEIGHBOR_COUNT = 10
_MAX_CLUSTER_COUNT = 20
_INFERENCE_BATCH_SIZE = 4_096


class IntrinsicDimension(BaseEstimator):
    """Estimate the local and global intrinsic dimension of data that contains noise and outliers.

    A nearest-neighbor graph excludes outliers and splits the other points into clusters. For each of the 20 largest
    clusters, an error Hamiltonian is trained as a denoiser. The local dimension at a point is the number of eigenvalues
    of the quantum metric, which is the denoiser's Jacobian, that exceed ½.

    Args:
        resolution: A number between 0 and 1. A direction counts if its local standard deviation exceeds this fraction
            of the cluster's largest principal standard deviation. The default is 0.2, or 1.5 times the data's noise
            floor if that is larger.
        progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.
        random_state: The seed or generator for subsampling and training.

    Attributes:
        dimension_: The global estimate: the mean of `local_dimension_` without the outliers.
        local_dimension_: The estimate at each row of the training data, and NaN for an outlier.
        resolution_: The resolution that was used for the largest cluster.
        n_features_in_: The number of features of the training data, after flattening.

    Examples:
        A plane in three dimensions:

        >>> import numpy as np
        >>> import qstrong
        >>> X = np.random.default_rng(0).uniform(size=(300, 2)) @ [[1, 0, 1], [0, 1, -1]]
        >>> estimator = qstrong.IntrinsicDimension(random_state=0).fit(X)
        >>> round(estimator.dimension_)
        2
        >>> estimator.local_dimension([[0.5, 0.5, 0], [9, 9, 9]])
        array([ 2., nan])

    References:
        Candelori et al. (2024), "Robust estimation of the intrinsic dimension of data sets with quantum cognition
        machine learning".
    """

    def __init__(
        self,
        resolution: float | None = None,
        *,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.resolution = resolution
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the denoisers, and estimate the dimension at each row of `X`.

        Args:
            X: An array or DataFrame with one row or image per point. All features are assumed to have the same unit,
                so standardize them if they do not.
            y: Ignored.

        Returns:
            The fitted estimator.

        Raises:
            InvalidParameterError: `resolution` is not between 0 and 1, or `random_state` is not a valid seed.
            InvalidDataError: `X` is not numeric, contains NaN or infinity, or has fewer than 20 distinct rows.
        """
        if self.resolution is not None:
            check_positive("resolution", self.resolution)
            if self.resolution >= 1:
                raise InvalidParameterError(
                    "resolution is a fraction of the largest standard deviation and must be below 1, "
                    f"not {self.resolution!r}."
                )
        points = self._validate_inputs(X, reset=True)
        try:
            rng = check_random_state(self.random_state)
        except ValueError as error:
            raise InvalidParameterError(f"random_state is invalid: {error}") from error
        train_points = points[sample_row_indices(len(points), _MAX_TRAINING_ROW_COUNT, rng, sort=False)].astype(float)
        self._center = np.median(train_points, axis=0)
        train_points = np.unique(train_points - self._center, axis=0)
        if len(train_points) < _MIN_ROW_COUNT:
            raise InvalidDataError(
                f"X has {len(train_points)} sample(s) after removing duplicates, but at least {_MIN_ROW_COUNT} are "
                "required."
            )
        reference_indices = sample_row_indices(len(train_points), _MAX_REFERENCE_ROW_COUNT, rng, sort=False)
        self._fit_clusters(train_points[reference_indices])

        cluster_indices = self._assign_clusters(train_points)
        clusters = [train_points[cluster_indices == index] for index in range(cluster_indices.max() + 1)]
        step_count = compute_steps_per_cluster(len(clusters))
        with (
            use_seed(rng.randint(2**31), torch.device("cpu")),
            track_progress("Fitting", step_count * len(clusters), self.progress) as advance,
        ):
            self._denoisers = [
                HamiltonianDenoiser(cluster, self.resolution, step_count, advance) for cluster in clusters
            ]
        self.resolution_ = self._denoisers[0].noise_scale
        self.local_dimension_ = self._estimate_local_dimension(points)
        self.dimension_ = float(np.nanmean(self.local_dimension_))
        return self

    def local_dimension(self, X: Any) -> np.ndarray:
        """Estimate the local dimension at new points.

        Args:
            X: Points with the same features as the training data.

        Returns:
            A float array with one estimate per point, and NaN for a point that is far from the training data.

        Raises:
            InvalidDataError: `X` is not numeric, contains NaN or infinity, or has different features.
            sklearn.exceptions.NotFittedError: `fit` has not been called.
        """
        check_is_fitted(self)
        return self._estimate_local_dimension(self._validate_inputs(X, reset=False))

    def _validate_inputs(self, X: Any, reset: bool) -> np.ndarray:
        try:
            flattened = np.reshape(X, (len(X), -1)) if len(getattr(X, "shape", ())) > 2 else X
            return validate_data(self, flattened, reset=reset)
        except ValueError as error:
            raise InvalidDataError(str(error)) from error

    def _fit_clusters(self, reference_points: np.ndarray) -> None:
        """Find outliers by their k-th neighbor distance, and clusters as connected components of the k-NN graph."""
        self._nearest_neighbors = NearestNeighbors(n_neighbors=_NEIGHBOR_COUNT).fit(reference_points)
        kth_distances = self._nearest_neighbors.kneighbors()[0][:, -1]
        first_decile, median = np.quantile(kth_distances, [0.1, 0.5])
        # The threshold depends only on the lower half of the distances, which outliers cannot inflate.
        self._outlier_threshold = median * max((median / first_decile) ** 4, 1.5) if first_decile else np.inf
        inlier_indices = np.flatnonzero(kth_distances <= self._outlier_threshold)
        inlier_graph = self._nearest_neighbors.kneighbors_graph()[inlier_indices][:, inlier_indices]
        _, component_indices = connected_components(inlier_graph, directed=False)
        component_sizes = np.bincount(component_indices)
        size_ranks = np.argsort(np.argsort(-component_sizes, kind="stable"))
        is_cluster = (size_ranks < _MAX_CLUSTER_COUNT) & ((component_sizes > _NEIGHBOR_COUNT) | (size_ranks == 0))
        self._reference_cluster_indices = np.full(len(reference_points), -1)
        self._reference_cluster_indices[inlier_indices] = np.where(is_cluster, size_ranks, -1)[component_indices]

    def _assign_clusters(self, centered_points: np.ndarray) -> np.ndarray:
        """Return each point's cluster index, in descending order of cluster size, or −1 for an outlier."""
        distances, neighbor_indices = self._nearest_neighbors.kneighbors(centered_points)
        is_inlier = distances[:, -1] <= self._outlier_threshold
        return np.where(is_inlier, self._reference_cluster_indices[neighbor_indices[:, 0]], -1)

    def _estimate_local_dimension(self, points: np.ndarray) -> np.ndarray:
        dimensions = np.full(len(points), np.nan)
        for start in range(0, len(points), _INFERENCE_BATCH_SIZE):
            batch = points[start : start + _INFERENCE_BATCH_SIZE] - self._center
            cluster_indices = self._assign_clusters(batch)
            for cluster_index in np.unique(cluster_indices[cluster_indices >= 0]):
                indices = np.flatnonzero(cluster_indices == cluster_index)
                dimensions[start + indices] = self._denoisers[cluster_index].estimate_local_dimension(batch[indices])
        return dimensions
