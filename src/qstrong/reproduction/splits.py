"""The training and test sets of each trial."""

import functools

import numpy as np

from qstrong.config import CorruptionConfig
from qstrong.data import Dataset, generate_manifold, load_training_data, split_train_test
from qstrong.reproduction.plan import Plan
from qstrong.utils.subsampling import sample_row_indices
from qstrong.workflows.fitting import corrupt_dataset

_AMBIENT_DIMENSION = 20
_SPHERE_NOISE_STD = 0.05


class TrialSplitter:
    """Builds each trial's data. For a given noise rate and seed, every variant receives the same rows and labels."""

    def __init__(self, plan: Plan, source: str | None) -> None:
        self._plan, self._source = plan, source or plan.experiment

    @functools.cached_property
    def _dataset(self) -> Dataset:
        return load_training_data(self._source)

    def build_split(self, noise_rate: float, seed: int, dimension: int | None) -> tuple[Dataset, Dataset]:
        """Return the noisy training set and the clean test set. If `dimension` is set, they lie on a sphere."""
        rng = np.random.default_rng(seed)
        if dimension is not None:
            return self._generate_sphere_split(noise_rate, dimension, rng)
        train_set, test_set = split_train_test(self._dataset, rng)
        train_set = train_set.take(sample_row_indices(len(train_set), self._plan.max_train_row_count, rng))
        return corrupt_dataset(train_set, CorruptionConfig(noise_rate), seed), test_set

    def _generate_sphere_split(
        self, outlier_rate: float, dimension: int, rng: np.random.Generator
    ) -> tuple[Dataset, Dataset]:
        train_row_count = self._plan.max_train_row_count or 0
        row_count = train_row_count + self._plan.max_test_row_count
        # `generate_manifold` puts the outliers first, so all of them are in the training set.
        outlier_fraction = outlier_rate * train_row_count / row_count
        x, y = generate_manifold(
            "sphere", dimension, row_count, _AMBIENT_DIMENSION, _SPHERE_NOISE_STD, outlier_fraction, rng
        )
        dataset = Dataset(x, y, np.arange(row_count))
        return dataset.take(slice(train_row_count)), dataset.take(slice(train_row_count, None))
