"""The label-noise model, and its maximum a posteriori fit. docs/labels.md states the method.

    transition_matrix[c, g] = P(given label = g | true class = c)

A predictor's own errors fall on the classes that it finds plausible, which its probabilities explain. Label noise also
falls on classes that it rules out, which only the transition matrix explains. The constants were chosen on the
development tables that docs/benchmarks.md lists.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from qstrong.label_noise.class_significance import find_predictable_classes
from qstrong.label_noise.noise_likelihood import LabelLikelihood, compute_calibrated_logits
from qstrong.label_noise.separation import measure_separation

_INITIAL_NOISE_RATE = 0.15
# Of the Cauchy prior on each entry's log odds around the common value. It shrinks toward symmetric noise, and its heavy
# tails admit class-pair noise.
_DEVIATION_SCALE = 0.3
# Minimum entropy regularization (Grandvalet and Bengio 2004), in nats per nat and row. The likelihood is the same for
# uncertain classes with clean labels as for certain classes with noisy labels. The first weight only breaks that tie;
# the second gives the fit that assumes separated classes.
_ENTROPY_WEIGHT, _SEPARATION_ENTROPY_WEIGHT = 0.003, 0.1
# A class has anchor points if it is predicted for at least this fraction of its estimated size.
_MIN_ANCHOR_FRACTION = 0.25
# A class that is predicted less precisely could be a mere part of another class, and is not taken as separated.
_MIN_SEPARATED_PRECISION = 0.6
# The separated fit also takes some of the predictors' confusions for noise, so it is used only if it finds much more.
_MIN_SEPARATED_RATE_RATIO = 1.2
# The model assumes that at least this fraction of the rows got a random other row's label. A strong predictor's rare
# disagreements fit a noise rate of 0 too, but curated test sets have about 3% errors (Northcutt et al. 2021).
_MIN_RELABELING_RATE = 0.01


class NoiseModel(NamedTuple):
    """P(true class | input, given label) ∝ P(true class | input) · transition_matrix[true class, given label].

    Attributes:
        calibration: Pools the predictors into P(true class | input); see `noise_likelihood.py`.
        transition_matrix: Each row sums to 1. The identity matrix means that there is no label noise.
        is_class_checked: False for a class whose labels the predictions cannot check. No label is attributed to a flip
            into or out of such a class.
    """

    calibration: Tensor
    transition_matrix: Tensor
    is_class_checked: Tensor

    def compute_posterior_logits(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        """Return the (rows, classes) logits of the posterior, for `log_probs` of shape (predictors, rows, classes)."""
        is_possible = self.is_class_checked.outer(self.is_class_checked).fill_diagonal_(True)
        log_transitions = self.transition_matrix.where(is_possible, 0).log().T.contiguous()
        return compute_calibrated_logits(log_probs, self.calibration, 1).add_(log_transitions.index_select(0, labels))


def fit_noise_model(
    log_probs: Tensor, labels: Tensor, verified_mask: Tensor, row_weights: Tensor, *, test_separation: bool = True
) -> NoiseModel:
    """Fit the model to out-of-sample `log_probs`. The first four arguments are those of `LabelLikelihood`.

    With `test_separation`, the noise rate is raised toward that of a second fit, if the classes prove to be separated.
    """
    class_count = log_probs.shape[2]
    likelihood = LabelLikelihood(log_probs, labels, verified_mask, row_weights)
    initial_values = [
        likelihood.initial_calibration,
        log_probs.new_tensor(math.log(_INITIAL_NOISE_RATE / (class_count - 1))),
        log_probs.new_zeros(class_count, class_count),
    ]
    is_class_predictable = find_predictable_classes(log_probs.mean(0).log_softmax(1), labels)
    if not is_class_predictable.any():
        return NoiseModel(initial_values[0], torch.eye(class_count, device=labels.device), is_class_predictable)

    calibration, *parameters = likelihood.minimize(_build_transition_matrix, initial_values, _ENTROPY_WEIGHT)
    transition_matrix, _ = _build_transition_matrix(*parameters)
    calibration, transition_matrix = _limit_unanchored_classes(likelihood, calibration, transition_matrix)
    if test_separation:
        calibration, transition_matrix = _raise_to_separated_fit(likelihood, calibration, transition_matrix)
    label_fractions = _sum_by_class(likelihood, labels) / len(labels)
    is_class_checked = is_class_predictable | _find_noise_dominated_classes(
        likelihood, calibration, transition_matrix, label_fractions, is_class_predictable
    )
    transition_matrix = _raise_flip_rates(transition_matrix, _MIN_RELABELING_RATE * label_fractions)
    # A label is checked against another class.
    return NoiseModel(calibration, transition_matrix, is_class_checked & (is_class_checked.sum() > 1))


def _initialize_from_confusion_matrix(likelihood: LabelLikelihood, predictions: Tensor) -> tuple[Tensor, Tensor]:
    """Return parameters of `_build_transition_matrix` that attribute every disagreement to noise.

    From there the fit removes noise. It could not add any to an entry near 0, whose gradient vanishes.
    """
    class_count = likelihood.class_count
    counts = likelihood.row_weights.new_zeros(class_count, class_count)
    counts.index_put_((predictions, likelihood.labels), likelihood.row_weights, accumulate=True)
    mean_odds = ((counts.sum() - counts.trace() + 1) / (counts.trace() + 1) / (class_count - 1)).clamp_max(0.5)
    # One pseudo-count per entry shrinks the odds of small classes toward the mean.
    odds = ((counts + 1) / (counts.diagonal()[:, None] + 1 / mean_odds)).clamp_max(0.8)
    return mean_odds.logit(), (odds.logit() - mean_odds.logit()).fill_diagonal_(0) / class_count


def _build_transition_matrix(offset: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix and its negative log prior.

    An off-diagonal entry is sigmoid(offset + deviation) times its row's diagonal entry, so a given label is never
    evidence against its own class. sigmoid(offset) has Jeffreys' prior.
    """
    # The factor gives the deviations about the curvature of the other parameters, as L-BFGS needs.
    deviations, identity = len(deviations) * deviations, torch.eye(len(deviations), device=deviations.device)
    odds = (offset + deviations).sigmoid().where(identity == 0, identity)
    penalty = (deviations / _DEVIATION_SCALE).square().log1p().sum() - (logsigmoid(offset) + logsigmoid(-offset)) / 2
    return odds / odds.sum(1, keepdim=True), penalty


def _limit_unanchored_classes(
    likelihood: LabelLikelihood, calibration: Tensor, transition_matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the calibration and transition matrix, with a seldom predicted class no noisier than the others.

    A class's own noise rate shows only on rows that clearly belong to it (anchor points). Without enough of those, the
    fit can explain a weakly predictable class as a large one that lost half of its labels.
    """
    class_fractions = _compute_class_fractions(likelihood, calibration)
    predictions = (transition_matrix.T @ likelihood.compute_class_probs(calibration)).argmax(0)
    is_anchored = _sum_by_class(likelihood, predictions) / len(predictions) >= _MIN_ANCHOR_FRACTION * class_fractions
    class_rates = 1 - transition_matrix.diagonal()
    anchored_rate = class_rates[is_anchored] @ class_fractions[is_anchored] / class_fractions[is_anchored].sum()
    factors = (anchored_rate / class_rates).where(~is_anchored & (class_rates > anchored_rate), 1)
    if factors.min() > 0.9:
        return calibration, transition_matrix
    identity = torch.eye(likelihood.class_count, device=factors.device)
    return _refit_calibration(
        likelihood, likelihood.initial_calibration, identity.lerp(transition_matrix, factors[:, None])
    )


def _refit_calibration(
    likelihood: LabelLikelihood, calibration: Tensor, transition_matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the best calibration for a fixed `transition_matrix`, and that matrix."""
    (fitted_calibration,) = likelihood.minimize(
        lambda: (transition_matrix, calibration.new_zeros(())), [calibration], 0
    )
    return fitted_calibration, transition_matrix


def _raise_to_separated_fit(
    likelihood: LabelLikelihood, calibration: Tensor, transition_matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the calibration and transition matrix, with more noise between the classes that prove to be separated.

    The first fit can attribute noise to overlap, above all if its rate depends on the features. Where the predictions
    show no such overlap, each flip rate is raised toward that of a second fit.
    """
    label_probs = transition_matrix.T @ likelihood.compute_class_probs(calibration)
    top_log_probs, (predictions, _) = label_probs.log().topk(2, dim=0)
    is_agreement = predictions == likelihood.labels
    weight = measure_separation(top_log_probs[0] - top_log_probs[1], is_agreement, likelihood.row_weights)
    # The added row keeps a few lucky predictions from giving a precision of 1.
    precisions = _sum_by_class(likelihood, predictions, is_agreement) / (_sum_by_class(likelihood, predictions) + 1)
    is_separated = precisions > _MIN_SEPARATED_PRECISION
    # The second fit can at most attribute every disagreement to noise.
    noise_rate = 1 - _compute_class_fractions(likelihood, calibration) @ transition_matrix.diagonal()
    if (
        is_separated.sum() < 2
        or weight * (likelihood.row_weights * ~is_agreement).mean() <= _MIN_SEPARATED_RATE_RATIO * noise_rate
    ):
        return calibration, transition_matrix

    initial_values = [likelihood.initial_calibration, *_initialize_from_confusion_matrix(likelihood, predictions)]
    separated_calibration, *parameters = likelihood.minimize(
        _build_transition_matrix, initial_values, _SEPARATION_ENTROPY_WEIGHT
    )
    min_flip_rates = _build_transition_matrix(*parameters)[0].fill_diagonal_(0)
    # No class is raised above the overall rate, because raising only the small classes distorts the ranking.
    class_rates = min_flip_rates.sum(1)
    overall_rate = _compute_class_fractions(likelihood, separated_calibration) @ class_rates
    if weight * overall_rate <= _MIN_SEPARATED_RATE_RATIO * noise_rate:
        return calibration, transition_matrix
    min_flip_rates *= (weight * is_separated * (overall_rate / class_rates).clamp_max(1))[:, None]
    return _refit_calibration(likelihood, calibration, _raise_flip_rates(transition_matrix, min_flip_rates))


def _raise_flip_rates(transition_matrix: Tensor, min_flip_rates: Tensor) -> Tensor:
    """Return the matrix with off-diagonal entries of at least `min_flip_rates`, and none above its row's diagonal."""
    flip_rates = transition_matrix.maximum(min_flip_rates).fill_diagonal_(0)
    transition_matrix = flip_rates + (1 - flip_rates.sum(1)).maximum(flip_rates.amax(1)).diag()
    return transition_matrix / transition_matrix.sum(1, keepdim=True)


def _find_noise_dominated_classes(
    likelihood: LabelLikelihood,
    calibration: Tensor,
    transition_matrix: Tensor,
    label_fractions: Tensor,
    is_class_predictable: Tensor,
) -> Tensor:
    """Return a mask of the classes whose size is within a factor of 2 of the flips that a predictable class receives.

    Noise can make up nearly all the labels of a rare class. They are then unpredictable, but known to be incorrect.
    """
    flip_rates = transition_matrix.clone().fill_diagonal_(0)
    received_fractions = _compute_class_fractions(likelihood, calibration) @ flip_rates
    ratios = received_fractions[is_class_predictable].median() / label_fractions
    return (ratios > 1 / 2) & (ratios < 2)


def _compute_class_fractions(likelihood: LabelLikelihood, calibration: Tensor) -> Tensor:
    """Return the estimated fraction of the rows in each true class."""
    return likelihood.compute_class_probs(calibration) @ likelihood.row_weights / len(likelihood.labels)


def _sum_by_class(likelihood: LabelLikelihood, class_indices: Tensor, values: Tensor | float = 1.0) -> Tensor:
    """Return the weighted sum of `values` over the rows of each class."""
    return likelihood.row_weights.new_zeros(likelihood.class_count).index_add_(
        0, class_indices, likelihood.row_weights * values
    )
