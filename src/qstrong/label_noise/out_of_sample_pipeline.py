"""The label-noise estimate for tables, embeddings and very small images. It needs no network."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qstrong.data import iter_row_slices
from qstrong.label_noise.noise_likelihood import compute_calibrated_logits
from qstrong.label_noise.out_of_sample import predict_out_of_sample
from qstrong.label_noise.pipeline import LabelNoisePipeline
from qstrong.label_noise.posterior import RowIndices

# Real noise favors plausible classes, so the posterior trusts too many labels. The weight of the out-of-sample
# predictions in the targets grows with the noise rate. Chosen on held-out training rows of CIFAR-10N.
_PREDICTION_WEIGHT_PER_NOISE_RATE, _MAX_PREDICTION_WEIGHT = 8, 0.8


class OutOfSamplePipeline(LabelNoisePipeline):
    """Fits the noise model on construction. The other arguments than `verified_mask` go to `predict_out_of_sample`.

    Attributes:
        predictions: The result of `predict_out_of_sample`.
    """

    def __init__(
        self,
        labels: np.ndarray,
        table: np.ndarray | None,
        embeddings: Sequence[np.ndarray],
        device: torch.device,
        *,
        verified_mask: np.ndarray | None = None,
        seed: int = 0,
        progress: bool | None = False,
        unlabeled_rows: np.ndarray | None = None,
        train_mask: np.ndarray | None = None,
    ) -> None:
        self.predictions = predict_out_of_sample(
            labels, table, embeddings, device, seed, progress, unlabeled_rows, train_mask
        )
        log_probs = self.predictions.log_probs
        super().__init__(labels, log_probs.shape[2], lambda indices: log_probs[:, indices], verified_mask, device)
        self.fit(None if train_mask is None else np.flatnonzero(train_mask))

    def compute_soft_targets(self, row_indices: RowIndices) -> Tensor:
        """Return the posterior, mixed with the out-of-sample predictions for the rows whose labels are in doubt."""
        return self._soft_targets[row_indices]

    def compute_class_probs(self, log_probs: Tensor) -> Tensor:
        """Return P(true class | input) from the predictors' (predictors, rows, classes) `log_probs`."""
        assert self.noise_model is not None
        return compute_calibrated_logits(log_probs, self.noise_model.calibration, 1).softmax(1)

    @cached_property
    def is_row_uncertain(self) -> Tensor:
        """Whether the predictions bear on each row's class: its label is not verified, and can be checked."""
        assert self.noise_model is not None
        return self.noise_model.is_class_checked[self.labels] & ~self.verified_mask

    @cached_property
    def _soft_targets(self) -> Tensor:
        row_slices = list(iter_row_slices((len(self.labels), self.class_count)))
        targets = torch.cat([self.compute_posterior(rows) for rows in row_slices])
        noise_rate = 1 - float(targets.gather(1, self.labels[:, None]).mean())
        weight = min(_MAX_PREDICTION_WEIGHT, _PREDICTION_WEIGHT_PER_NOISE_RATE * noise_rate)
        for rows in row_slices:
            class_probs = self.compute_class_probs(self.get_log_probs(rows))
            targets[rows].lerp_(class_probs, weight * self.is_row_uncertain[rows, None])
        return targets
