"""How far a network may train on a posterior that is computed from its own predictions."""

import torch
from torch import Tensor

# The fraction of each predicted class, most confident first, that counts as confident.
_CONFIDENT_FRACTION = 0.5


def compute_posterior_weight(pred_probs: Tensor, labels: Tensor) -> Tensor:
    """Return a weight from 0 for a weak network to 1 for a strong one, given its (rows, classes) `pred_probs`.

    A weak network that trains on its own posterior reinforces its errors until it ignores the labels (confirmation
    bias). A strong one has a high Cohen's κ with the labels, or a κ on all rows close to that on the confident rows.
    The constants were chosen on held-out training images of MNIST and CIFAR-10.
    """
    confident_kappa = _compute_cohen_kappa(pred_probs, labels, _CONFIDENT_FRACTION).clamp_min(0)
    overall_kappa = _compute_cohen_kappa(pred_probs, labels, 1)
    weight = torch.maximum((confident_kappa - 0.3) / 0.3, (overall_kappa / (confident_kappa + 0.03) - 0.75) / 0.15)
    return weight.clamp(0, 1).float().to(labels.device)


def _compute_cohen_kappa(pred_probs: Tensor, labels: Tensor, fraction: float) -> Tensor:
    """Return κ on the most confident `fraction` of each predicted class: 0 for chance and 1 for perfect agreement."""
    class_count = pred_probs.shape[1]
    confidence, predictions = (values.cpu() for values in pred_probs.max(1))
    # Sort by predicted class, and within a class by increasing confidence.
    order = (predictions + confidence.double() / 2).argsort()
    class_sizes = predictions.bincount(minlength=class_count)
    predictions, labels = predictions[order], labels.cpu()[order]
    confidence_rank = class_sizes.cumsum(0)[predictions] - torch.arange(len(order))
    is_confident = confidence_rank <= (class_sizes * fraction).ceil()[predictions]
    predictions, labels = predictions[is_confident], labels[is_confident]
    expected_hit_count = (
        predictions.bincount(minlength=class_count) @ labels.bincount(minlength=class_count) / len(labels)
    )
    return ((predictions == labels).sum() - expected_hit_count) / (len(labels) - expected_hit_count).clamp_min(1)
