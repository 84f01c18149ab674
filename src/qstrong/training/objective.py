"""The per-example training objective: the label loss, consistency regularization, and two losses on the gap."""

import torch
from torch import Tensor

from qstrong import losses
from qstrong.config import TrainingConfig
from qstrong.training import schedules
from qstrong.utils.distributed import get_distributed_context

# Chosen on held-out training rows of CIFAR-10, MNIST and tables: the gap is informative and costs no accuracy.
_GAP_WEIGHT = 0.5
_SATURATION_WEIGHT = 3.0
# Short runs, whose warm-up is a few steps, need the saturation loss. In later steps it only lowers accuracy.
_SATURATION_STEP_COUNT = 50


def compute_example_losses(
    logits: Tensor,
    gap: Tensor,
    energy_scale: Tensor,
    targets: Tensor,
    logit_adjustment: Tensor,
    config: TrainingConfig,
    progress_fraction: float,
    step: int,
) -> Tensor:
    """Return (B,) losses for (samples, B, classes) `logits`, (samples, B) `gap` and (B, classes) soft `targets`."""
    targets = targets.expand_as(logits)
    adjusted_logits = (logits + logit_adjustment).flatten(0, 1)
    loss = _compute_label_loss(adjusted_logits, targets.flatten(0, 1), config, progress_fraction).view_as(gap)
    target_gap = compute_target_gap(logits.detach())
    loss = loss + _GAP_WEIGHT * _compute_gap_loss(gap, target_gap)
    if step <= _SATURATION_STEP_COUNT:
        loss = loss + _SATURATION_WEIGHT * _compute_saturation_loss(gap / energy_scale, target_gap)
    loss = loss.mean(0)
    if len(logits) > 1:
        consistency_weight = config.consistency * schedules.compute_ramp_up(progress_fraction)
        loss = loss + losses.consistency(logits, consistency_weight, entropy_weight=0)
    return loss


def compute_target_gap(logits: Tensor) -> Tensor:
    """Return −log(1 − the largest probability) along the last axis."""
    other_logits = logits.scatter(-1, logits.argmax(-1, keepdim=True), -torch.inf)
    return logits.logsumexp(-1) - other_logits.logsumexp(-1)


def _compute_gap_loss(gap: Tensor, target_gap: Tensor) -> Tensor:
    """Return a hinge loss that moves the gap above the batch mean for above-average confidence, and below otherwise.

    Only deviations from the batch mean count; the head's `energy_scale` sets the mean. A loss on the gap's own value
    would inflate the constant part of the Hamiltonian, which makes the ground state insensitive to the input.

    The loss is weighted by the batch's mean predicted error rate, so it shrinks with the label loss. Otherwise the many
    rows of a dominant class would outweigh the few rows of a rare one, which would never be learned.
    """
    target, actual = _compress_gap(target_gap), _compress_gap(gap)
    local_means = torch.stack([target, actual.detach(), (-target_gap).exp()]).flatten(1).nanmean(1)
    mean_target, mean_actual, error_rate = get_distributed_context().all_gather_tensor(local_means[None]).mean(0)
    target, actual = target - mean_target, actual - mean_actual
    return error_rate * (target * (target - actual)).relu()


def _compute_saturation_loss(unscaled_gap: Tensor, target_gap: Tensor) -> Tensor:
    """Penalize a large Hamiltonian at low confidence. The first steps can reach that state, where gradients vanish."""
    return (_compress_gap(unscaled_gap) - _compress_gap(target_gap)).relu().square()


def _compress_gap(gap: Tensor) -> Tensor:
    """Return a shifted logarithm, which emphasizes the small gaps at which a schedule's gate rejects samples."""
    return (gap + 0.5).log()


def _compute_label_loss(logits: Tensor, targets: Tensor, config: TrainingConfig, progress_fraction: float) -> Tensor:
    is_warmed_up = progress_fraction >= schedules.LABEL_WARM_UP_FRACTION
    match config.loss:
        case "huber":
            return losses.huber(logits, targets, schedules.compute_huber_tau(progress_fraction))
        case "printed_huber" if is_warmed_up:
            return losses.printed_huber(logits, targets)
        case "catoni":
            return losses.catoni(logits, targets)
        case "phuber" if is_warmed_up:
            return losses.phuber(logits, targets)
        case "gce" if is_warmed_up:
            return losses.gce(logits, targets)
        case _:
            return losses.cross_entropy(logits, targets)
