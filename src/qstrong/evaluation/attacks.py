"""ℓ₂ projected gradient descent (PGD; Madry et al. 2018) on a base classifier and on its smoothed classifier."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from scipy.special import logit
from torch import Tensor

from qstrong.evaluation.context import EvaluationContext
from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing import GapSchedule
from qstrong.smoothing.outputs import read_gap, read_logits
from qstrong.utils.messages import format_option

logger = logging.getLogger(__name__)

STEPS = 20
_NOISE_SAMPLES_PER_STEP = 16
_GATE_INVERSE_TEMPERATURE = 4
# The sigmoid of this logit is 1 in float32.
_OPEN_GATE_LOGIT = 30.0
# The temperature of the soft minimum and maximum over radius bounds, in units of σ times log-odds. Bounds within
# about this distance of the active one also receive gradient.
_RADIUS_TEMPERATURE = 0.25
# Projecting onto a slightly smaller ball keeps every rounded input inside the requested radius.
_PROJECTION_FACTOR = 0.9999
_CUDNN_RNN_ERROR = "cudnn RNN backward can only be called in training mode"

# Maps (inputs, labels) to the loss to minimize for each input, and whether that input is already adversarial.
type Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def attack_base_classifier(context: EvaluationContext, radius: float) -> Tensor:
    """Return, for each input, the first misclassified PGD iterate within `radius`, or else the last iterate."""
    with context.use_base_classifier() as base_classifier:

        def compute_loss(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            logits = read_logits(base_classifier(inputs), len(inputs))
            # The gradient of the log-odds is parallel to that of the cross-entropy, but does not underflow to 0 for a
            # confident prediction.
            return _compute_log_odds(logits, labels), logits.argmax(1) != labels

        radii = context.inputs.new_full((len(context.inputs),), radius)
        return _run_with_cudnn_fallback(
            lambda: _run_pgd(compute_loss, context, context.labels, radii, context.batch_size, context.has_image_inputs)
        )


def attack_smoothed_classifier(context: EvaluationContext, labels: Tensor, radii: Tensor, clip_pixels: bool) -> Tensor:
    """Return inputs that are perturbed to change the smoothed prediction from `labels`.

    PGD minimizes a differentiable relaxation of the certified radius, with softmax class probabilities and a sigmoid
    gate. It therefore changes the class probabilities, closes a gate or opens one, whichever is closest to changing the
    prediction.

    Args:
        context: The smoothed classifier and the inputs.
        labels: The class index to attack for each input. An input with a negative index is returned unchanged.
        radii: The maximum ℓ₂ norm of each input's perturbation.
        clip_pixels: Whether to constrain the perturbed inputs to [0, 1].
    """
    schedule, mask = context.smoothed.schedule, context.perturbation_mask
    with context.use_base_classifier() as base_classifier:

        def compute_loss(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            log_class_counts = []
            for level_index, sigma in enumerate(schedule.levels):
                noise = inputs.new_empty(_NOISE_SAMPLES_PER_STEP, *inputs.shape).normal_()
                noisy_inputs = (inputs + sigma * mask * noise).flatten(0, 1)
                log_probabilities = _compute_gated_log_probabilities(
                    base_classifier(noisy_inputs, sigma), len(noisy_inputs), context, level_index
                )
                log_class_counts.append(log_probabilities.unflatten(0, (_NOISE_SAMPLES_PER_STEP, -1)).logsumexp(0))
            return _compute_soft_radius(log_class_counts, labels, schedule), torch.zeros_like(labels, dtype=torch.bool)

        batch_size = max(1, context.batch_size // _NOISE_SAMPLES_PER_STEP)
        return _run_with_cudnn_fallback(lambda: _run_pgd(compute_loss, context, labels, radii, batch_size, clip_pixels))


def _run_with_cudnn_fallback(run_attack: Callable[[], Tensor]) -> Tensor:
    """Call `run_attack`, and repeat it without cuDNN if the model has a cuDNN RNN, which has no backward in eval mode.

    Training mode is no alternative, because it enables dropout. The error is the only test that also detects an RNN
    inside a function or a scripted module, and other models keep the speed of cuDNN.
    """
    try:
        return run_attack()
    except RuntimeError as error:
        if _CUDNN_RNN_ERROR not in str(error):
            raise
        logger.info("Repeating the attack with cuDNN disabled: %s", error)
    with _disable_cudnn():
        return run_attack()


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _run_pgd(
    objective: Objective, context: EvaluationContext, labels: Tensor, radii: Tensor, batch_size: int, clip_pixels: bool
) -> Tensor:
    """Minimize `objective` with normalized gradients and a cosine step size. An adversarial input stops early."""
    clean_inputs, mask = context.inputs, context.perturbation_mask
    radii = _PROJECTION_FACTOR * radii.view(-1, *[1] * (clean_inputs.ndim - 1))
    iterates, active_indices = clean_inputs.clone(), (labels >= 0).nonzero()[:, 0]
    for step in range(STEPS):
        remaining_indices = []
        for indices in active_indices.split(batch_size) if len(active_indices) else ():
            gradient, is_adversarial = _compute_input_gradient(objective, iterates[indices], labels[indices])
            indices, gradient = indices[~is_adversarial], gradient[~is_adversarial] * mask
            current, clean, radius = iterates[indices], clean_inputs[indices], radii[indices]
            if clip_pixels:  # Zero the components that clipping would cancel, so that they use none of the step size.
                gradient = gradient.where(torch.where(gradient > 0, current > 0, current < 1), 0)
            step_size = radius * (1 + math.cos(math.pi * step / STEPS)) / 2
            perturbation = current - clean - step_size * gradient / _compute_norms(gradient)
            projected = clean + perturbation * (radius / _compute_norms(perturbation)).clamp_max(1)
            iterates[indices] = projected.clamp(0, 1) if clip_pixels else projected
            remaining_indices.append(indices)
        active_indices = torch.cat([active_indices[:0], *remaining_indices])
    return iterates.where(_compute_norms(iterates - clean_inputs) <= radii / _PROJECTION_FACTOR, clean_inputs)


def _compute_input_gradient(objective: Objective, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `objective`, with non-finite values set to 0, and whether each input is adversarial."""
    with torch.enable_grad():
        loss, is_adversarial = objective(inputs.requires_grad_(), labels)
        gradient = torch.autograd.grad(loss.sum(), inputs, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise UnsupportedModelError(
            "The model has no gradient with respect to its input, so PGD cannot attack it. "
            f"Omit 'attacks' from {format_option('trials')}."
        )
    return gradient.nan_to_num(0, 0, 0), is_adversarial


def _compute_norms(batch: Tensor) -> Tensor:
    """Return the ℓ₂ norm of each sample, clamped above 0 and shaped to broadcast against `batch`."""
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True).clamp_min(1e-30)


def _compute_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds of `labels` against all other columns, given unnormalized log-probabilities."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).logsumexp(1)


def _compute_gated_log_probabilities(
    output: Any, sample_count: int, context: EvaluationContext, level_index: int
) -> Tensor:
    """Return each noise sample's log-probability of passing the gate with each class. The last column is rejection."""
    schedule, log_probabilities = context.smoothed.schedule, read_logits(output, sample_count).float().log_softmax(1)
    sigma, gate_logit = schedule.levels[level_index], log_probabilities.new_full((sample_count, 1), _OPEN_GATE_LOGIT)
    if schedule.is_gated(level_index) and schedule.beta:
        gap = read_gap(output, sample_count, context.smoothed.gap).float().clamp_min(1e-30)[:, None]
        gate_logit = _GATE_INVERSE_TEMPERATURE * (math.log(schedule.kappa / sigma) - schedule.beta * gap.log())
    elif schedule.is_gated(level_index) and schedule.kappa < sigma:
        gate_logit = -gate_logit
    return torch.cat([log_probabilities + F.logsigmoid(gate_logit), F.logsigmoid(-gate_logit)], 1)


def _compute_soft_radius(log_class_counts: list[Tensor], labels: Tensor, schedule: GapSchedule) -> Tensor:
    """Return a relaxation of max over l of min(top-class bound at l, runner-up bounds at 1 … l − 1).

    Log-odds replace Φ⁻¹, of the thresholds too, and log-sum-exp replaces min and max. The last level uses the margin
    bound, which is the mean of its top-class and runner-up bounds.
    """
    runner_up_bounds: list[Tensor] = []
    level_radii, temperature = [], _RADIUS_TEMPERATURE * schedule.levels[0]
    for level_index, (sigma, log_counts) in enumerate(zip(schedule.levels, log_class_counts, strict=True)):
        runner_up = log_counts[:, :-1].scatter(1, labels[:, None], -math.inf).argmax(1)
        threshold_log_odds = float(logit(schedule.thresholds[level_index])) if schedule.is_gated(level_index) else 0.0
        top_class_bound = sigma * (_compute_log_odds(log_counts, labels) - threshold_log_odds) / temperature
        runner_up_bound = sigma * (threshold_log_odds - _compute_log_odds(log_counts, runner_up)) / temperature
        level_bound = top_class_bound if schedule.is_gated(level_index) else (top_class_bound + runner_up_bound) / 2
        level_radii.append(-torch.stack([level_bound, *runner_up_bounds]).neg().logsumexp(0))
        runner_up_bounds.append(runner_up_bound)
    return torch.stack(level_radii).logsumexp(0)
