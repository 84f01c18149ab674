"""Accuracy under PGD, and an empirical check that no attack violates a certificate."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from qstrong.config import SamplingConfig
from qstrong.evaluation.attacks import attack_base_classifier, attack_smoothed_classifier
from qstrong.evaluation.context import EvaluationContext, compute_true_fraction
from qstrong.smoothing import Certificates
from qstrong.smoothing.certified_accuracy import compute_certified_accuracy

# A violation is reported only if a second prediction, on new noise samples with these settings, confirms it.
_CONFIRMATION_SAMPLING = SamplingConfig(n=100_000, alpha=1e-6)


def evaluate_attacks(
    context: EvaluationContext, certificates: Certificates, radii: tuple[float, ...], advance: Callable[[int], None]
) -> pd.DataFrame:
    """Return the base, smoothed and certified accuracy at each of the ascending `radii`.

    An input that is misclassified at one radius counts as misclassified at every larger one, and is not attacked again.
    """
    labels, records = context.labels, []
    is_correct = certificates.correct(labels)
    certified_accuracies = compute_certified_accuracy(certificates.radius, is_correct, radii)
    is_base_robust = context.is_base_correct(context.inputs)
    is_smoothed_robust = torch.from_numpy(is_correct).to(labels.device, copy=True)
    for radius, certified_accuracy in zip(radii, certified_accuracies, strict=True):
        if radius and is_base_robust.any():
            robust_context = replace(context, labels=labels.where(is_base_robust, -1))
            is_base_robust &= context.is_base_correct(attack_base_classifier(robust_context, radius))
        # No attack can succeed within a certified radius. `find_certificate_violations` tests that separately.
        is_certified = torch.from_numpy(certificates.radius >= radius).to(labels.device)
        if (is_target := is_smoothed_robust & ~is_certified).any():
            targets = replace(context, inputs=context.inputs[is_target], labels=labels[is_target])
            attack_radii = torch.full_like(targets.labels, radius, dtype=torch.float32)
            perturbed = attack_smoothed_classifier(targets, targets.labels, attack_radii, context.has_image_inputs)
            is_smoothed_robust[is_target] = targets.is_smoothed_correct(perturbed, certificates.sampling.n)
        records.append(
            {
                "radius": radius,
                "network": compute_true_fraction(is_base_robust),
                "smoothed": compute_true_fraction(is_smoothed_robust),
                "certified": certified_accuracy if radius <= certificates.reach else np.nan,
            }
        )
        advance(1)
    return pd.DataFrame(records)


def find_certificate_violations(context: EvaluationContext, certificates: Certificates) -> tuple[int, ...]:
    """Attack each input within its certified radius, and return the row indices whose prediction changes.

    Pixels are not clipped to [0, 1], because a certificate also covers inputs outside that range.
    """
    certified_classes, smoothed = certificates.label, context.smoothed
    perturbed = attack_smoothed_classifier(
        context,
        context.labels.new_tensor(certified_classes),
        context.inputs.new_tensor(certificates.radius),
        clip_pixels=False,
    )
    has_changed = smoothed.predict(perturbed, certificates.sampling.n) != certified_classes
    candidate_indices = np.flatnonzero((certified_classes >= 0) & has_changed)
    if not len(candidate_indices):
        return ()
    predictions = smoothed.predict(
        perturbed[candidate_indices.tolist()], _CONFIRMATION_SAMPLING.n, _CONFIRMATION_SAMPLING.alpha
    )
    is_confirmed = (predictions >= 0) & (predictions != certified_classes[candidate_indices])
    violated_row_indices = context.row_indices[candidate_indices[is_confirmed]].tolist()
    if violated_row_indices:
        warnings.warn(
            f"An attack violated the certificates of the inputs at indices {violated_row_indices}. "
            "If this is reproducible, please report it as a bug.",
            stacklevel=3,
        )
    return tuple(violated_row_indices)
