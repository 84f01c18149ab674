"""The sliding window of gradient norms whose quantile is the clipping threshold."""

import math

import torch
from torch import Tensor

from qstrong.clipping.tensor_ops import compute_finite_quantile

# At the default quantile of 0.9, 25 norms of a full window exceed the threshold.
_DEFAULT_WINDOW_SIZE = 256


class NormWindow:
    """The most recent norms. With `size=None`, they are always recorded but used only for a small batch."""

    def __init__(self, size: int | None) -> None:
        self._size = size
        self.norms = torch.empty(0, device="cpu")  # From oldest to newest.

    def update_threshold(self, batch_norms: Tensor, quantile: float) -> Tensor:
        """Record `batch_norms`, and return the scalar `quantile` of the finite norms, or NaN if there is none.

        The quantile always covers the whole batch, so a `quantile` of 1 never clips.
        """
        batch_size, min_batch_size = len(batch_norms), _compute_min_batch_size(quantile)
        size = self._size or max(_DEFAULT_WINDOW_SIZE, min_batch_size)
        self.norms = torch.cat([self.norms.to(batch_norms), batch_norms])[-size:]
        is_batch_enough = batch_size >= (self._size or min_batch_size)
        return compute_finite_quantile(batch_norms if is_batch_enough else self.norms, quantile)


def _compute_min_batch_size(quantile: float) -> int:
    """Return the batch size from which two samples exceed the `quantile`, so that one outlier does not set it."""
    return 1 if quantile == 1 else math.ceil(round(2 / (1 - quantile), 6))  # 2 / (1 − 0.9) is 20.000000000000004.
