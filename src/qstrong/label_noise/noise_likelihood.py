"""The likelihood of the given labels, P(given label | input) = Σ_c P(c | input) · transition_matrix[c, given label].

P(c | input) is a softmax over a weighted sum of the predictors' log probabilities. `calibration` holds the logarithm of
each predictor's weight, then a bias for each class.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# The standard deviations of two normal priors: a weak one on every parameter of this module, and one on the predictors'
# log weights around their mean, which keeps a small sample from selecting a single predictor.
_PRIOR_STD, _LOG_WEIGHT_STD = 3.0, 0.7
_MAX_ITERATION_COUNT = 60


def compute_calibrated_logits(log_probs: Tensor, calibration: Tensor, class_axis: int = 0) -> Tensor:
    """Return the logits of P(c | input). `log_probs` has a matrix per predictor, with the classes on `class_axis`."""
    log_weights, biases = calibration.tensor_split([len(log_probs)])
    # The cap keeps a long step of the line search from overflowing.
    return torch.tensordot(log_weights.clamp_max(5).exp(), log_probs, 1).add_(biases.unsqueeze(1 - class_axis))


class LabelLikelihood:
    """The negative log posterior of a noise model's parameters on a weighted sample of rows.

    A verified row has its true label. People verify the rows whose labels look incorrect, which removes errors from the
    other rows and would bias the noise rate toward 0. So the review is modeled too: a row with the label g is verified
    with probability sigmoid(intercept[g] − slope · predicted log probability of g).

    Args:
        log_probs: (predictors, rows, classes).
        labels: The given labels as class indices.
        verified_mask: Whether each label is verified.
        row_weights: The number of rows that each row stands for.
    """

    def __init__(self, log_probs: Tensor, labels: Tensor, verified_mask: Tensor, row_weights: Tensor) -> None:
        # Reductions over a few classes are much faster if the rows are the last axis.
        self.log_probs = log_probs.transpose(1, 2).contiguous()
        self.labels, self.row_weights = labels, row_weights / row_weights.mean()
        predictor_count, _, self.class_count = log_probs.shape
        # Equal weights, whose sum exceeds 1 because true classes are more certain than noisy labels.
        self.initial_calibration = log_probs.new_zeros(predictor_count + self.class_count)
        self.initial_calibration[:predictor_count] = math.log(1.5 / predictor_count)
        self._verified_mask = verified_mask if verified_mask.any() else None
        self._mean_log_probs = self.log_probs.mean(0).log_softmax(0)

    def minimize(
        self,
        build_transition_matrix: Callable[..., tuple[Tensor, Tensor]],
        initial_values: list[Tensor],
        entropy_weight: float,
    ) -> list[Tensor]:
        """Return the maximum a posteriori `calibration`, followed by the parameters of the transition matrix.

        Args:
            build_transition_matrix: Maps its parameters to the matrix and its negative log prior.
            initial_values: In the order of the result, which they are if L-BFGS diverges.
            entropy_weight: The penalty per row on the entropy of P(c | input).
        """
        values = [value.clone().requires_grad_() for value in initial_values]
        review_parameters = self.log_probs.new_zeros(self.class_count + 2, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [*values, review_parameters],
            max_iter=_MAX_ITERATION_COUNT,
            tolerance_change=1e-7,
            line_search_fn="strong_wolfe",
        )

        def evaluate_loss() -> Tensor:
            optimizer.zero_grad()
            transition_matrix, penalty = build_transition_matrix(*values[1:])
            penalty = penalty + (values[0].square().sum() + review_parameters.square().sum()) / (2 * _PRIOR_STD**2)
            log_weights = values[0][: len(self.log_probs)]
            penalty = penalty + (log_weights - log_weights.mean()).square().sum() / (2 * _LOG_WEIGHT_STD**2)
            row_losses = self._compute_row_losses(values[0], transition_matrix, review_parameters, entropy_weight)
            loss = (row_losses @ self.row_weights + penalty) / len(self.labels)
            loss.backward()
            return loss.detach()

        optimizer.step(evaluate_loss)
        is_finite = all(value.isfinite().all() for value in values)
        return [value.detach() for value in values] if is_finite else initial_values

    def compute_class_probs(self, calibration: Tensor) -> Tensor:
        """Return P(c | input) as (classes, rows)."""
        return compute_calibrated_logits(self.log_probs, calibration).softmax(0)

    def _compute_row_losses(
        self, calibration: Tensor, transition_matrix: Tensor, review_parameters: Tensor, entropy_weight: float
    ) -> Tensor:
        class_log_probs = compute_calibrated_logits(self.log_probs, calibration).log_softmax(0)
        # The lower limit avoids subnormal numbers, which are slow.
        class_probs, labels = class_log_probs.clamp_min(-40).exp(), self.labels[None]
        likelihoods = (transition_matrix.T @ class_probs).gather(0, labels)
        if self._verified_mask is not None:
            slope, intercept, class_intercepts = review_parameters.tensor_split([1, 2])
            review_logits = 10 * (intercept - slope * self._mean_log_probs) + class_intercepts[:, None]
            verified_likelihoods = (class_probs * (transition_matrix @ review_logits.sigmoid())).gather(0, labels)
            likelihoods = likelihoods * (-review_logits.gather(0, labels)).sigmoid()
            likelihoods = verified_likelihoods.where(self._verified_mask, likelihoods)
        return -likelihoods[0].clamp_min(1e-30).log() - entropy_weight * (class_probs * class_log_probs).sum(0)
