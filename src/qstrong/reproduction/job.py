"""The entry point of a reproduction: running the trials that are not yet saved, and writing the results."""

import itertools
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from qstrong.config import Experiment
from qstrong.data import format_csv
from qstrong.dimension import IntrinsicDimension
from qstrong.estimators import QStrongClassifier
from qstrong.evaluation import format_sections
from qstrong.exceptions import InvalidParameterError
from qstrong.reporting import render_reproduction_page
from qstrong.reproduction import columns, presentation
from qstrong.reproduction.directory import ReproductionDirectory
from qstrong.reproduction.metrics import compute_metrics
from qstrong.reproduction.plan import DEFAULT, Plan, build_plan
from qstrong.reproduction.splits import TrialSplitter
from qstrong.utils.devices import use_seed
from qstrong.utils.io import RUNS_DIRECTORY
from qstrong.utils.messages import format_option
from qstrong.utils.progress import track_progress


@dataclass(frozen=True, eq=False)
class Reproduction:
    """The result of `reproduce`, whose example shows its use. Printing it shows `text`.

    Attributes:
        trials: The content of trials.csv, with one row per `variant`, label noise rate (`noise`) and `seed`. Among its
            columns are `accuracy`, the accuracy under PGD-20 (`attacked`), the mean certified radius (`sound`), and the
            mean radius by the paper's formula, which is not a certificate (`claimed`).
        output_directory: The directory that contains report.html, trials.csv, settings.json and trials/.
        text: The result tables and the outcome of each of the paper's claims.
    """

    trials: pd.DataFrame
    output_directory: Path
    text: str

    def __repr__(self) -> str:
        return self.text


def reproduce(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    data: str | Path | None = None,
    quick: bool = False,
    seeds: int | None = None,
    rows: int | None = None,
    test_rows: int | None = None,
    epochs: int | None = None,
    backbone: str | None = None,
    device: str | None = None,
    progress: bool | None = None,
    force: bool = False,
) -> Reproduction:
    """Run or resume one of the Q-STRONG paper's experiments, and test the paper's claims on the results.

    Each trial trains one variant at one noise rate with one seed, and is saved when it finishes. A later call with the
    same settings runs only the missing trials, and may change `seeds`. In full, "mnist" takes many hours on a CPU and
    "cifar10" needs a GPU.

    Args:
        experiment: "digits", "mnist", "cifar10" or "manifolds".
        out: The output directory. The default is runs/reproduce-EXPERIMENT, followed by "-quick" if `quick` is set.
        data: A local path to read the dataset from, instead of downloading it.
        quick: Whether to run a reduced experiment, with one seed, fewer noise rates, rows and epochs, and an MLP except
            on Digits. The result lists what was changed.
        seeds: The number of seeds. The default is 3, or 1 if `quick` is set.
        rows: The maximum number of training rows, at least 100.
        test_rows: The maximum number of test rows to attack and certify.
        epochs: The number of training epochs.
        backbone: "mlp", "conv4", "slim" or "resnet18". The default is the paper's.
        device: The PyTorch device. The default is a CUDA GPU if one is available.
        progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.
        force: Whether to replace results with other settings in `out`, and unrelated files with the same names.

    Returns:
        A `Reproduction` with every measurement. Print it to see the tables.

    Raises:
        InvalidParameterError: A parameter is invalid, or `data` is set for "manifolds".
        OutputConflictError: `out` has other content and `force` is not set, or another process is writing to it.
        InvalidDataError: A saved trial file is corrupt.

    Examples:
        >>> import tempfile
        >>> import qstrong
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     result = qstrong.reproduce(
        ...         "digits", directory, quick=True, rows=100, test_rows=5, epochs=1, backbone="mlp"
        ...     )
        >>> result.trials["variant"].unique().tolist()
        ['CE', 'Huber', 'Huber as printed', 'DynClip', 'Dyn+Smooth', 'qstrong']

    References:
        Anonymous, "Q-STRONG: Quantum-Statistical Robustness with Noise-Guarded Dynamics for Learning".
    """
    plan = build_plan(
        experiment,
        quick,
        seed_count=seeds,
        max_train_row_count=rows,
        max_test_row_count=test_rows,
        epochs=epochs,
        backbone=backbone,
    )
    if data is not None and plan.dimensions:
        raise InvalidParameterError(
            f"The experiment 'manifolds' generates its data, so {format_option('data', str(data))} does not apply."
        )
    output_directory = Path(out or RUNS_DIRECTORY / f"reproduce-{experiment}{'-quick' if quick else ''}")
    source = None if data is None else str(Path(data).resolve())
    directory = ReproductionDirectory(output_directory, plan, source, force)
    records = _collect_records(plan, TrialSplitter(plan, source), directory, device, progress)

    trials, sections = presentation.build_trial_table(records), presentation.build_sections(records, plan)
    summary = [presentation.describe_plan_changes(plan), presentation.describe_method(plan)]
    if source:
        summary.append(f"The data was read from {Path(source).name}.")
    if len(trials.filter(like="_version").drop_duplicates()) > 1:
        summary.append("The trials were run with different versions of qstrong or PyTorch, which trials.csv lists.")
    page = render_reproduction_page(
        f"Reproducing {experiment}", summary, sections, presentation.plot_metrics(trials, plan)
    )
    directory.write_results(format_csv(trials), page)
    footer = f"Wrote {output_directory}: report.html, trials.csv, settings.json, trials/."
    return Reproduction(trials, output_directory, "\n".join([*summary, "", format_sections(sections), "", footer]))


def _collect_records(
    plan: Plan, splitter: TrialSplitter, directory: ReproductionDirectory, device: str | None, progress: bool | None
) -> list[dict[str, Any]]:
    """Run and save each trial that is not in `directory`, and return the records of all trials."""
    configurations = list(
        itertools.product(range(plan.seed_count), plan.dimensions or [None], plan.noise_rates, plan.trained_variants)
    )
    records = []
    with track_progress("Reproducing", len(configurations), progress) as advance:
        for seed, dimension, noise_rate, variant in configurations:
            file_name = f"{variant}-{noise_rate}-{dimension or 'all'}-{seed}.json".replace(" ", "-")
            if not directory.has_trial(file_name):
                trial_records = _run_trial(plan, splitter, variant, noise_rate, seed, dimension, device)
                directory.write_trial(file_name, trial_records)
            records += directory.read_trial(file_name)
            advance(1)
    return records


def _run_trial(
    plan: Plan,
    splitter: TrialSplitter,
    variant: str,
    noise_rate: float,
    seed: int,
    dimension: int | None,
    device: str | None,
) -> list[dict[str, Any]]:
    """Train `variant`, and return its metrics together with the trial's configuration and the library versions."""
    train_set, test_set = splitter.build_split(noise_rate, seed, dimension)
    parameters = plan.get_estimator_parameters(variant)
    classifier = QStrongClassifier(**parameters, device=device, progress=False, random_state=seed)
    classifier.fit(train_set.x, train_set.y)
    with use_seed(seed, next(classifier.network_.parameters()).device):
        records = compute_metrics(classifier, variant, train_set, test_set, plan, noise_rate, seed)
    common_fields: dict[str, Any] = {"noise": noise_rate, "seed": seed}
    if dimension is not None:
        common_fields["dimension"] = dimension
        if variant == DEFAULT and seed == 0:
            estimator = IntrinsicDimension(random_state=seed, progress=False).fit(train_set.x)
            common_fields[columns.ESTIMATED_DIMENSION] = estimator.dimension_
    versions = {f"{package}_version": version(package) for package in ("qstrong", "torch")}
    return [common_fields | record | versions for record in records]
