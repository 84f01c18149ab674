"""The class priors that training targets: oversampling, weights, and a shift toward small classes under noise.

All of them act through the logit adjustment, which the label loss adds to the network's logits (Menon et al. 2021).
Adding a to a class's logit divides the odds that the network learns for it by exp(a).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from qstrong.label_noise import LabelNoisePipeline
from qstrong.training.oversampling import compute_repeat_counts
from qstrong.training.weights import TrainingWeights

# Noise spreads a small class over a large one, so that it loses every vote. The tabular backbone therefore divides each
# class's odds by a power of its prior. This is the exponent at a large σ; 1 would give all classes the same prior.
_MAX_SIGMA_EXPONENT = 0.6


class ClassBalance:
    """Holds the repeat counts and weights of the classes, by the most probable true class of each row.

    Args:
        sigma_midpoint: The σ at which the shift toward small classes is half of its maximum. None disables the shift.

    Attributes:
        epoch_indices: `train_indices`, with the rows of oversampled classes repeated.
        repeat_counts: How many times an epoch visits each row of a class.
        row_weights: The factor on each row's loss.
    """

    def __init__(
        self,
        label_noise: LabelNoisePipeline,
        train_indices: np.ndarray,
        weights: TrainingWeights,
        batch_size: int,
        sigma_midpoint: float | None,
    ) -> None:
        labels, class_count = label_noise.estimate_true_labels(), label_noise.class_count
        repeat_counts = compute_repeat_counts(labels[train_indices], class_count, batch_size)
        self.epoch_indices = np.repeat(train_indices, repeat_counts[labels[train_indices]])
        class_weights, row_weights = weights.factorize_weights(labels, class_count)
        # A class weight of 0 must not count as a small prior, which the shift would restore.
        log_priors = np.log((np.bincount(labels, minlength=class_count) + 1) * class_weights.clip(1 / len(labels)))
        adjustment = np.log(repeat_counts / class_weights)
        if sigma_midpoint is not None:
            # Under label noise the posterior gives a small class's borderline rows to the large classes too.
            adjustment += np.mean(labels != label_noise.labels.cpu().numpy()) * log_priors
        self._sigma_midpoint = sigma_midpoint
        self.repeat_counts, self.row_weights, self._adjustment, self._log_priors = (
            torch.tensor(values, dtype=torch.float32, device=label_noise.labels.device)
            for values in (repeat_counts, row_weights, adjustment, log_priors)
        )

    def compute_logit_adjustment(self, sigmas: Tensor | None) -> Tensor:
        """Return the (B, classes) or (classes,) adjustment for rows with the noise levels `sigmas` (B, 1)."""
        if self._sigma_midpoint is None or sigmas is None:
            return self._adjustment
        return self._adjustment + _MAX_SIGMA_EXPONENT * sigmas / (sigmas + self._sigma_midpoint) * self._log_priors

    def merge_teacher_probs(self, targets: Tensor, teacher_probs: Tensor | None) -> Tensor:
        """Return `targets`, replaced by the rows of `teacher_probs` that are not 0."""
        if teacher_probs is None:
            return targets
        # The teacher's odds are those of the real class sizes, but the adjustment assumes oversampled ones.
        return normalize(teacher_probs * self.repeat_counts, p=1).where(teacher_probs.any(1, keepdim=True), targets)
