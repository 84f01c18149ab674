"""One model's certified accuracy at n = 100,000, compared with its best fixed σ and with a gate on the logit margin.

python -m benchmarks.frontier DATA --radii 0 0.5 1 1.5 2 [--label-noise 0.4] [--backbone lenet] [--device cuda]

The training state is saved in --checkpoints, so a second call only certifies. With --validate, no test image is read.
"""

import argparse
import copy
import warnings

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.networks import lenet
from benchmarks.timing import add_device_argument, describe_hardware, get_synchronized_time
from qstrong import QStrongClassifier
from qstrong.config import PRESETS, CorruptionConfig
from qstrong.data import load_training_data
from qstrong.exceptions import UncertifiableRadiusWarning
from qstrong.training import objective
from qstrong.utils.subsampling import sample_row_indices
from qstrong.workflows.fitting import corrupt_dataset

ESTIMATOR_PARAMETERS = ("sigma", "effort", "augmentation", "epochs", "batch_size", "consistency", "precision")
CLASSIFIERS = ("calibrated", "fixed", "margin")


def print_certified_accuracy(name, classifier, test_set, options):
    """Print certified accuracy on `test_set`, and the average certified radius of its first rows at the full n."""
    start_time = get_synchronized_time()
    certificates = classifier.certify(test_set.x, options.n, radii=options.radii, progress=False)
    accuracies = certificates.accuracy(test_set.y, options.radii)
    standard_errors = np.sqrt(accuracies * (1 - accuracies) / len(test_set))
    cells = [f"{100 * mean:.1f} ± {100 * error:.1f}" for mean, error in zip(accuracies, standard_errors, strict=True)]
    if options.in_full:
        subset = test_set.take(slice(options.in_full))
        certificates = classifier.certify(subset.x, options.n, progress=False)
        radii = certificates.radius * certificates.correct(subset.y)
        cells.append(f"{radii.mean():.2f} ± {radii.std() / len(radii) ** 0.5:.2f}")
    seconds = get_synchronized_time() - start_time
    print(f"| {name}: {classifier.smoothed_.schedule} | {' | '.join(cells)} | {seconds:.0f} s |", flush=True)


@torch.no_grad()
def print_gap_auroc(classifier, test_set, sigma):
    """Print the AUROC of the gap and of the logit margin for whether a noise sample is classified correctly."""
    network, sample_count = classifier.network_, 5
    x = torch.tensor(classifier.encode_inputs(test_set.x)[:]).to(next(network.parameters()))
    outputs = [
        network(batch + sigma * torch.randn_like(batch))[:2] for _ in range(sample_count) for batch in x.split(500)
    ]
    logits, gap = (torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True))
    is_correct = classifier.classes_[logits.argmax(1)] == np.tile(test_set.y, sample_count)
    top_logits, runner_up_logits = logits.topk(2).values.T
    gap_auroc, margin_auroc = (roc_auc_score(is_correct, scores) for scores in (gap, top_logits - runner_up_logits))
    print(
        f"σ = {sigma:g}: accuracy on noise samples {is_correct.mean():.1%}; "
        f"AUROC of the gap {gap_auroc:.3f}, of the margin {margin_auroc:.3f}"
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--radii", type=float, nargs="+", default=[0, 0.5, 1, 1.5, 2])
    parser.add_argument("--sigma", type=float, nargs="+")
    parser.add_argument("--effort", default="best")
    parser.add_argument("--backbone", default="auto")
    for name, value_type in {"augmentation": str, "epochs": int, "batch-size": int, "consistency": float}.items():
        parser.add_argument(f"--{name}", type=value_type)
    parser.add_argument("--precision")
    parser.add_argument("--label-noise", type=float, default=0)
    parser.add_argument("--plain", action="store_true", help="train with cross-entropy, and without the gap losses")
    parser.add_argument("--checkpoints", default="runs/frontier")
    parser.add_argument("--rows", type=int, default=2_000)
    parser.add_argument("--in-full", type=int, default=300, help="rows to certify without early stopping")
    parser.add_argument("-n", type=int, default=100_000)
    parser.add_argument("--show", nargs="+", default=CLASSIFIERS, choices=CLASSIFIERS)
    parser.add_argument("--fixed", type=float, nargs="+", help="the fixed σ to show; by default calibration's best")
    parser.add_argument("--validate", action="store_true", help="certify a validation split of the training images")
    add_device_argument(parser)
    return parser.parse_args()


def load_train_and_test_sets(options):
    dataset = load_training_data(options.data)
    source = dataset if options.validate else dataset.test
    test_indices = sample_row_indices(len(source), options.rows, np.random.default_rng(0), sort=False)
    train_set = dataset.take(np.setdiff1d(np.arange(len(dataset)), test_indices)) if options.validate else dataset
    return corrupt_dataset(train_set, CorruptionConfig(options.label_noise), 0), source.take(test_indices)


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore", UncertifiableRadiusWarning)
    train_set, test_set = load_train_and_test_sets(options)
    parameters = {name: getattr(options, name) for name in ESTIMATOR_PARAMETERS if getattr(options, name) is not None}
    if options.plain:
        parameters |= {"loss": "cross_entropy", "quantile": (1, 1)}
        objective._GAP_WEIGHT = objective._SATURATION_WEIGHT = 0
    torch.manual_seed(0)
    parameters["backbone"] = lenet((1, 28, 28), 32) if options.backbone == "lenet" else options.backbone

    def fit_classifier(gate):
        model = QStrongClassifier(**parameters, radii=options.radii, gate=gate, device=options.device, random_state=0)
        return model.fit(train_set.x, train_set.y, options.checkpoints)

    print(describe_hardware(options.device))
    start_time = get_synchronized_time()
    classifier = fit_classifier("spectral")
    seconds, smoothed = get_synchronized_time() - start_time, classifier.smoothed_
    print(f"{len(classifier.history_)} epochs and calibration took {seconds:.0f} s. {smoothed.calibration}")
    issue_fraction = classifier.label_issues_["is_issue"].mean()
    print(f"Estimated label noise rate {classifier.label_noise_:.1%}; {issue_fraction:.1%} of the rows are flagged.")
    for sigma in options.sigma or PRESETS[options.effort].image_sigmas:
        print_gap_auroc(classifier, test_set, sigma)

    print("| classifier |", *(f"r = {radius:g} |" for radius in options.radii), "average radius | time |")
    if "calibrated" in options.show:
        print_certified_accuracy("calibrated", classifier, test_set, options)
    if "fixed" in options.show:
        best_fixed_sigmas = [smoothed.calibration.best_fixed_sigma] if len(smoothed.schedule.levels) > 1 else []
        for sigma in options.fixed or best_fixed_sigmas:
            fixed_classifier = copy.copy(classifier)
            fixed_classifier.smoothed_ = smoothed.with_sigma(sigma)
            print_certified_accuracy("fixed", fixed_classifier, test_set, options)
    if "margin" in options.show:
        margin_classifier = fit_classifier("margin")
        if len(margin_classifier.smoothed_.schedule.levels) > 1:
            print_certified_accuracy("margin gate", margin_classifier, test_set, options)
        else:
            print(f"With the margin gate, calibration selects one level: {margin_classifier.smoothed_.schedule}.")


if __name__ == "__main__":
    main()
