"""The posterior over each row's true class, given its label and out-of-sample predictions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from qstrong.data import iter_row_slices, sample_by_class
from qstrong.exceptions import InvalidDataError
from qstrong.label_noise.noise_model import NoiseModel, fit_noise_model

type RowIndices = Tensor | np.ndarray | slice

# Limits on the sample to which the noise model is fitted, in rows and in rows × classes.
_MAX_FIT_ROW_COUNT, _MAX_FIT_ELEMENT_COUNT = 20_000, 500_000
_MIN_FIT_ROWS_PER_CLASS = 20


class LabelPosterior:
    """Connects predictions for some rows to a noise model. Until `fit` is called, every label is taken as correct.

    Args:
        labels: The given labels as class indices.
        class_count: The number of columns of the predictions.
        get_log_probs: Returns the predictions for some rows, as (predictors, rows, classes) on `device`.
        verified_mask: The rows whose labels are known to be correct.
        device: Where to compute.
    """

    def __init__(
        self,
        labels: np.ndarray,
        class_count: int,
        get_log_probs: Callable[[RowIndices], Tensor],
        verified_mask: np.ndarray | None,
        device: torch.device,
    ) -> None:
        self.labels, self.class_count = torch.tensor(labels, device=device), class_count
        self.get_log_probs = get_log_probs
        self.verified_mask = torch.tensor(check_verified_mask(verified_mask, len(labels)), device=device)
        self._has_verified_rows = bool(self.verified_mask.any())
        self.noise_model: NoiseModel | None = None

    def fit(self, row_indices: np.ndarray | None = None, *, test_separation: bool = True) -> None:
        """Fit the noise model to a deterministic sample of `row_indices`, which default to all the rows."""
        row_indices = np.arange(len(self.labels)) if row_indices is None else row_indices
        sample_size = max(
            min(_MAX_FIT_ROW_COUNT, _MAX_FIT_ELEMENT_COUNT // self.class_count),
            _MIN_FIT_ROWS_PER_CLASS * self.class_count,
        )
        # Verified rows are a stratum of their own, because they are few.
        strata = self.labels.where(~self.verified_mask, -1).cpu().numpy()[row_indices]
        sample, row_weights = sample_by_class(strata, sample_size, np.random.default_rng(0))
        row_indices = row_indices[sample]
        with torch.enable_grad():
            self.noise_model = fit_noise_model(
                self.get_log_probs(row_indices),
                self.labels[row_indices],
                self.verified_mask[row_indices],
                torch.tensor(row_weights, dtype=torch.float32, device=self.labels.device),
                test_separation=test_separation,
            )

    def get_one_hot_labels(self, row_indices: RowIndices) -> Tensor:
        return torch.nn.functional.one_hot(self.labels[row_indices], self.class_count).float()

    def compute_posterior_logits(self, row_indices: RowIndices) -> Tensor:
        """Return the (rows, classes) logits of P(true class | input, given label). An impossible class has −∞."""
        if self.noise_model is None:
            return self.get_one_hot_labels(row_indices).log()
        logits = self.noise_model.compute_posterior_logits(self.get_log_probs(row_indices), self.labels[row_indices])
        if self._has_verified_rows:
            logits = self.get_one_hot_labels(row_indices).log().where(self.verified_mask[row_indices, None], logits)
        return logits

    def compute_posterior(self, row_indices: RowIndices = slice(None)) -> Tensor:
        """Return P(true class | input, given label) as (rows, classes)."""
        return self.compute_posterior_logits(row_indices).softmax(1)

    def estimate_true_labels(self) -> np.ndarray:
        """Return each row's most probable true class."""
        row_slices = iter_row_slices((len(self.labels), self.class_count))
        return torch.cat([self.compute_posterior_logits(rows).argmax(1) for rows in row_slices]).cpu().numpy()


def check_verified_mask(verified_mask: Any, row_count: int, index: pd.Index | None = None) -> np.ndarray:
    """Return `verified_mask` as a boolean array. None gives one that is all false. `index` is that of the rows."""
    if verified_mask is None:
        return np.zeros(row_count, dtype=bool)
    mask = np.asarray(verified_mask)
    if mask.shape != (row_count,) or not pd.Series(mask).isin([False, True]).all():
        raise InvalidDataError(
            f"verified_mask must have True or False for each of the {row_count:,} rows, not {mask.dtype} values of "
            f"shape {mask.shape}. It is a mask, not a list of row indices."
        )
    check_same_index("verified_mask", verified_mask, index)
    return mask.astype(bool)


def check_same_index(name: str, values: Any, index: pd.Index | None) -> None:
    """Raise InvalidDataError if the pandas object `values` has the rows of `index` in another order."""
    if index is None or not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(index):
        return
    if not values.index.equals(pd.RangeIndex(len(values))) and values.index.isin(index).all():
        raise InvalidDataError(
            f"{name} has the index of the other inputs in a different order, and rows are matched by position. "
            f"Reorder it with .loc, or pass {name}.to_numpy()."
        )
