"""The entry point of robustness evaluation: parameter validation, and running the selected evaluations."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from torch import nn

from qstrong.config import EvaluationConfig, EvaluationName, SamplingConfig
from qstrong.estimators import QStrongClassifier
from qstrong.estimators.hamiltonian import certify_network
from qstrong.evaluation.adversarial_accuracy import evaluate_attacks, find_certificate_violations
from qstrong.evaluation.context import EvaluationContext
from qstrong.evaluation.corruption_accuracy import evaluate_corruptions, load_cifar10c
from qstrong.evaluation.device_certification import certify_on_devices
from qstrong.evaluation.device_noise import evaluate_device_noise, measure_gap_and_drift
from qstrong.evaluation.results import Evaluation
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.models import QStrongNetwork
from qstrong.smoothing import Smoothed
from qstrong.smoothing.bounds import compute_max_level_radii
from qstrong.smoothing.target_radii import check_radii
from qstrong.utils.devices import use_seed
from qstrong.utils.messages import format_option
from qstrong.utils.progress import track_progress
from qstrong.utils.validation import check_choice


def evaluate(
    model: QStrongClassifier | Smoothed,
    X: Any,
    y: Any,
    *,
    trials: Iterable[EvaluationName] = get_args(EvaluationName),
    radii: Iterable[float] | None = None,
    rows: int = EvaluationConfig.rows,
    n: int = EvaluationConfig.n,
    cifar10c: str | Path | None = None,
    severity: int = EvaluationConfig.severity,
    seed: int = EvaluationConfig.seed,
    progress: bool | None = None,
) -> Evaluation:
    """Measure a classifier's accuracy under adversarial attacks, input corruptions and simulated device noise.

    The results are empirical: a stronger attack may lower every accuracy except the certified one. Each certificate is
    also attacked within its own radius. A violation raises a warning and is listed in `Evaluation.broken`.

    Args:
        model: A fitted `QStrongClassifier`, or any model wrapped in `Smoothed`.
        X: Test inputs, in the form that `model.certify` accepts.
        y: The label of each input. For a `Smoothed` model, labels are class indices.
        trials: The evaluations to run. "attacks" is ℓ₂ projected gradient descent with 20 steps (PGD-20).
            "corruptions" is heavy-tailed noise, gross outliers and, for images, five common corruptions. "device" is
            parameter noise and, for the quantum head, noise channels, readout error and finite shots, with the
            certified accuracy under them.
        radii: The ℓ₂ radii of the attacks and of certification on devices, in the units of the certificates. The
            default is σ/2, σ and 2σ for the largest noise level σ. Radius 0 is always included.
        rows: The maximum number of inputs to evaluate. A random subset is drawn if `X` has more.
        n: The maximum number of noise samples per noise level and input.
        cifar10c: The directory of the CIFAR-10-C `.npy` files, to add them to the corruptions.
        severity: The CIFAR-10-C severity, from 1 to 5.
        seed: The seed of the row subset, the attacks and the corruptions. It does not seed the certification noise.
        progress: Whether to show progress bars. By default they are shown in terminals and notebooks.

    Returns:
        An `Evaluation` with a table for each selected evaluation. Print it to see them all.

    Raises:
        InvalidParameterError: A parameter is invalid, or `cifar10c` is set without the "corruptions" evaluation or for
            a model that is not a CIFAR-10 classifier.
        InvalidDataError: `X` or `y` is malformed, or no label in `y` is one of the model's classes.
        UnsupportedModelError: "attacks" is selected for a model without input gradients, or "device" for a model that
            is not a `torch.nn.Module`.

    Examples:
        The inputs of this classifier are at distance 2√2 from its decision boundary.

        >>> import torch
        >>> import qstrong
        >>> smoothed = qstrong.Smoothed(torch.nn.Identity(), sigma=0.25)
        >>> evaluation = qstrong.evaluate(smoothed, 4 * torch.eye(2), [0, 1], trials=["attacks"], radii=[0.5, 4])
        >>> evaluation.attacks
           radius  network  smoothed  certified
        0     0.0      1.0       1.0        1.0
        1     0.5      1.0       1.0        1.0
        2     4.0      0.0       0.0        NaN
        >>> evaluation.broken
        ()

    References:
        Madry et al. (2018), "Towards Deep Learning Models Resistant to Adversarial Attacks".

        Hendrycks and Dietterich (2019), "Benchmarking Neural Network Robustness to Common Corruptions and
        Perturbations".
    """
    EvaluationConfig(rows=rows, n=n, severity=severity, seed=seed)
    selected_names = [trials] if isinstance(trials, str) else list(trials)
    for name in selected_names:
        check_choice(f"Each value of {format_option('trials')}", name, get_args(EvaluationName))
    rng = np.random.default_rng(seed)
    context = EvaluationContext.from_model(model, X, y, rows, rng)
    sigma = context.smoothed.schedule.levels[0]
    attack_radii = check_radii([0, *((sigma / 2, sigma, 2 * sigma) if radii is None else check_radii(radii))])
    if cifar10c is not None and "corruptions" not in selected_names:
        raise InvalidParameterError(
            f"{format_option('cifar10c', str(cifar10c))} requires 'corruptions' in {format_option('trials')}."
        )
    if "device" in selected_names and not isinstance(context.smoothed.model, nn.Module):
        raise UnsupportedModelError(
            "Device noise perturbs the parameters of a torch.nn.Module, but the model is a function. "
            f"Omit 'device' from {format_option('trials')}."
        )
    cifar10c_datasets = {} if cifar10c is None else load_cifar10c(context, Path(cifar10c), severity)

    results: dict[str, Any] = {}
    with use_seed(seed, context.inputs.device):
        if "attacks" in selected_names:
            certificates = context.smoothed.certify(context.inputs, n, progress=progress)
            results["certificates"] = (
                certificates if isinstance(model, Smoothed) else model.annotate_certificates(certificates)
            )
            with track_progress("Attacking", len(attack_radii) + 1, progress) as advance:
                results["attacks"] = evaluate_attacks(context, certificates, attack_radii, advance)
                results["broken"] = find_certificate_violations(context, certificates)
                advance(1)
        if "corruptions" in selected_names:
            with track_progress("Corrupting", None, progress):
                results["corruptions"] = evaluate_corruptions(context, cifar10c_datasets, rows, n, rng)
        if "device" in selected_names:
            results["device_noise"] = evaluate_device_noise(context, rng)
            gap, drift = measure_gap_and_drift(context)
            results["drift"] = pd.DataFrame({"gap": gap, "drift": drift}, context.row_indices)
            if isinstance(network := context.smoothed.model, QStrongNetwork):
                results["hamiltonian_radii"] = certify_network(network, context.inputs.cpu().numpy(), "hamiltonian")
                max_radius = compute_max_level_radii(context.smoothed.schedule, n, SamplingConfig.alpha).max()
                if certifiable_radii := tuple(radius for radius in attack_radii if radius < max_radius):
                    results["device_certified"] = certify_on_devices(context, certifiable_radii, n, progress)
    return Evaluation(context.row_indices, context.units, **results)
