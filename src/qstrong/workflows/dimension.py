"""`qstrong dimension`: the intrinsic dimension of a table's numeric columns, or of images."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from qstrong.data import Dataset, fit_encoding
from qstrong.dimension import IntrinsicDimension
from qstrong.exceptions import InvalidDataError
from qstrong.utils.subsampling import sample_row_indices

# The maximum number of input values in memory at a time.
_MAX_VALUE_COUNT = 100_000_000


@dataclass(frozen=True, eq=False)
class DimensionEstimate:
    """The intrinsic dimension of a dataset.

    Attributes:
        estimator: the fitted estimator, with the global estimate.
        local_dimensions: `row` and its local `dimension`, which is missing for an outlier.
        units: the units of the values that `estimator` was fitted to.
    """

    estimator: IntrinsicDimension
    local_dimensions: pd.DataFrame
    units: str


def estimate_dataset_dimension(
    dataset: Dataset, seed: int, skip_scaling: bool = False, resolution: float | None = None
) -> DimensionEstimate:
    """Estimate the global and local dimensions. With `skip_scaling`, a table's columns keep their original units."""
    is_table = len(dataset.x.shape) == 2
    preprocessor = fit_encoding(dataset.x, scale=1 if skip_scaling and is_table else None)
    numeric_mask = preprocessor.perturbation_mask
    if numeric_mask is not None and not numeric_mask.any():
        raise InvalidDataError("The intrinsic dimension is estimated from numeric columns, and this table has none.")
    columns = slice(None) if numeric_mask is None else numeric_mask
    encoded_inputs = preprocessor.transform_lazily(dataset.x)
    chunk_size = max(1, _MAX_VALUE_COUNT // int(np.prod(preprocessor.shape)))
    fit_indices = sample_row_indices(len(encoded_inputs), chunk_size, np.random.default_rng(seed))
    estimator = IntrinsicDimension(resolution, random_state=seed).fit(encoded_inputs[fit_indices][:, columns])
    chunk_dimensions = [
        estimator.local_dimension(encoded_inputs[start : start + chunk_size][:, columns])
        for start in range(0, len(encoded_inputs), chunk_size)
    ]
    dimensions = pd.array(np.concatenate(chunk_dimensions), dtype="Int64")
    return DimensionEstimate(
        estimator, pd.DataFrame({"row": dataset.rows, "dimension": dimensions}), preprocessor.units
    )


def format_dimension_estimate(estimate: DimensionEstimate) -> str:
    """Return the global dimension, the resolution and the number of outliers as text."""
    estimator, dimensions = estimate.estimator, estimate.local_dimensions["dimension"]
    return (
        f"The intrinsic dimension is about {estimator.dimension_:.1f}, of {estimator.n_features_in_:,} values measured "
        f"in {estimate.units}. Directions below {estimator.resolution_:.2g} of the largest standard deviation are "
        f"treated as noise. {dimensions.isna().sum():,} of {len(dimensions):,} rows are outliers."
    )
