"""Classification losses with one value per sample, as `QuantileClipper.backward` requires.

In the formulas, p_y is the softmax probability of the target class, and u = −log p_y is the cross-entropy.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.utils.validation import check_positive

__all__ = ["catoni", "consistency", "cross_entropy", "gce", "huber", "phuber", "printed_huber"]


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Compute the cross-entropy u = −log p_y of each sample.

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidDataError: If `logits` and `y` differ in batch size.

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.cross_entropy(logits, y)
        tensor([0.1269, 4.0181])
    """
    if logits.ndim > 1 and y.shape[:1] != logits.shape[:1]:
        raise InvalidDataError(
            f"logits and y must have the same batch size, not shapes {tuple(logits.shape)} and {tuple(y.shape)}."
        )
    return F.cross_entropy(logits, y, reduction="none")


def huber(logits: Tensor, y: Tensor, tau: float = 1.0) -> Tensor:
    """Compute the Huber function of the cross-entropy u: u²/(2τ) for u ≤ τ, and u − τ/2 otherwise.

    Its derivative with respect to u is min(1, u/τ).

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).
        tau: The cross-entropy τ > 0 at which the loss changes from quadratic to linear.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidParameterError: If `tau` is not a finite positive number.

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.huber(logits, y)
        tensor([0.0081, 3.5181])

    References:
        Huber (1964), "Robust Estimation of a Location Parameter".
    """
    check_positive("tau", tau)
    loss = cross_entropy(logits, y)
    return F.smooth_l1_loss(loss, torch.zeros_like(loss), reduction="none", beta=tau)


def printed_huber(logits: Tensor, y: Tensor, tau: float = 1.0) -> Tensor:
    """Compute equation 2 of the Q-STRONG paper as published: u for u ≤ τ, and τ + (u − τ)²/(2τ) otherwise.

    Unlike that of `huber`, its derivative with respect to the cross-entropy u is unbounded.

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).
        tau: The cross-entropy τ > 0 at which the loss changes from linear to quadratic.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidParameterError: If `tau` is not a finite positive number.

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.printed_huber(logits, y)
        tensor([0.1269, 5.5546])

    References:
        Anonymous, "Q-STRONG: Quantum-Statistical Robustness with Noise-Guarded Dynamics for Learning", equation 2.
    """
    check_positive("tau", tau)
    loss = cross_entropy(logits, y)
    return torch.where(loss <= tau, loss, tau + (loss - tau).square() / (2 * tau))


def catoni(logits: Tensor, y: Tensor, alpha: float = 1.0) -> Tensor:
    """Compute log cosh(αu) / α of the cross-entropy u. Its derivative with respect to u is tanh(αu).

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).
        alpha: The scale α > 0. The loss changes from quadratic to linear near u = 1/α.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidParameterError: If `alpha` is not a finite positive number.

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.catoni(logits, y)
        tensor([0.0080, 3.3253])

    References:
        Anonymous, "Q-STRONG: Quantum-Statistical Robustness with Noise-Guarded Dynamics for Learning", equation 3.
    """
    check_positive("alpha", alpha)
    scaled_loss = alpha * cross_entropy(logits, y)
    return (torch.logaddexp(scaled_loss, -scaled_loss) - math.log(2)) / alpha


def phuber(logits: Tensor, y: Tensor, tau: float = 10.0) -> Tensor:
    """Compute the partially Huberized cross-entropy: −log p_y for p_y ≥ 1/τ, and log τ + 1 − τ·p_y otherwise.

    Its gradient is that of the cross-entropy multiplied by min(1, τ·p_y), which down-weights improbable labels.

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).
        tau: The bound τ > 1 on the magnitude of the derivative with respect to p_y.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidParameterError: If `tau` is not above 1.

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.phuber(logits, y)
        tensor([0.1269, 3.1227])

    References:
        Menon et al. (2020), "Can Gradient Clipping Mitigate Label Noise?".
    """
    if not tau > 1:
        raise InvalidParameterError(f"tau must be above 1, not {tau!r}.")
    loss, threshold = cross_entropy(logits, y), math.log(tau)
    return torch.where(loss <= threshold, loss, threshold + 1 - tau * torch.exp(-loss))


def gce(logits: Tensor, y: Tensor, q: float = 0.7) -> Tensor:
    """Compute the generalized cross-entropy (1 − p_y^q) / q.

    Its gradient is that of the cross-entropy multiplied by p_y^q, which down-weights improbable labels.

    Args:
        logits: Unnormalized class scores, of shape (batch, classes).
        y: Class indices of shape (batch,), or class probabilities of shape (batch, classes).
        q: The exponent, in (0, 1]. The loss tends to the cross-entropy as q → 0, and is 1 − p_y for q = 1.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidParameterError: If `q` is outside (0, 1].

    Examples:
        >>> import torch
        >>> from qstrong import losses
        >>> logits, y = torch.tensor([[2.0, 0.0], [4.0, 0.0]]), torch.tensor([0, 1])
        >>> losses.gce(logits, y)
        tensor([0.1215, 1.3428])

    References:
        Zhang and Sabuncu (2018), "Generalized Cross Entropy Loss for Training Deep Neural Networks with Noisy Labels".
    """
    if not 0 < q <= 1:
        raise InvalidParameterError(f"q must be above 0 and at most 1, not {q!r}.")
    return -torch.expm1(-q * cross_entropy(logits, y)) / q


def consistency(logits: Tensor, weight: float = 5.0, entropy_weight: float = 0.5) -> Tensor:
    """Compute the consistency regularizer weight·meanᵢ KL(p̄‖pᵢ) + entropy_weight·H(p̄).

    pᵢ is the softmax of noise sample i of one input, and p̄ is the mean of the pᵢ. Add it to a classification loss.

    Args:
        logits: Unnormalized class scores, of shape (noise samples, batch, classes).
        weight: The coefficient of the KL divergence.
        entropy_weight: The coefficient of the entropy.

    Returns:
        The losses, of shape (batch,).

    Raises:
        InvalidDataError: If `logits` does not have three dimensions.

    Examples:
        The two noise samples agree for the first input and disagree for the second.

        >>> import torch
        >>> from qstrong import losses
        >>> logits = torch.tensor([[[2.0, 0.0], [2.0, 0.0]], [[2.0, 0.0], [0.0, 2.0]]])
        >>> losses.consistency(logits)
        tensor([0.1827, 2.5155])

    References:
        Jeong and Shin (2020), "Consistency Regularization for Certified Robustness of Smoothed Classifiers".
    """
    if logits.ndim != 3:
        raise InvalidDataError(f"logits must have shape (noise samples, batch, classes), not {tuple(logits.shape)}.")
    log_probs = logits.log_softmax(2)
    log_mean_probs = log_probs.logsumexp(0) - math.log(len(logits))
    mean_probs = log_mean_probs.exp()
    log_ratios = log_mean_probs - log_probs.mean(0)
    return (mean_probs * (weight * log_ratios - entropy_weight * log_mean_probs)).sum(1)
