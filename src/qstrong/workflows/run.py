"""`qstrong run`: train and calibrate a classifier, certify test rows, and write the results."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qstrong.config import CorruptionConfig, RunConfig, SamplingConfig
from qstrong.data import Dataset, apply_verified_labels, fit_encoding, read_verified_labels, split_train_test
from qstrong.exceptions import InvalidDataError, UncertifiableRadiusWarning
from qstrong.smoothing.target_radii import filter_certifiable_radii
from qstrong.workflows import fitting
from qstrong.workflows.outputs.policy import OverwritePolicy
from qstrong.workflows.outputs.run_directory import RunDirectory
from qstrong.workflows.run_files import build_run_files
from qstrong.workflows.run_result import RunResult, compute_run_result
from qstrong.workflows.run_settings import serialize_run_settings


class CompletedRun(NamedTuple):
    """A run's result, and the entries that were written to `output_directory`."""

    result: RunResult
    output_directory: Path
    file_names: list[str]


def execute_run(
    source: fitting.LabeledSourceConfig,
    corruption: CorruptionConfig,
    parameters: dict[str, Any],
    config: RunConfig,
    output_directory: Path | None,
    force: bool = False,
) -> CompletedRun:
    """Fit an estimator with `parameters` to `source`, and certify it. No result is written until all are computed."""
    # Fail before training if `n` and `alpha` cannot certify even radius 0, which does not depend on σ.
    filter_certifiable_radii((0.0,), 1, SamplingConfig(config.n or RunConfig.default_n, config.alpha))
    run_directory = RunDirectory(output_directory, source.data, OverwritePolicy(source.input_paths, force))
    seed = parameters["random_state"]
    rng = np.random.default_rng(seed)

    dataset = fitting.load_dataset(source, parameters)
    _check_has_numeric_columns(dataset)
    verified_labels = read_verified_labels(source.verified, dataset)
    # Stratify by the original labels, so that runs before and after a review have the same test rows.
    train_set, test_set = split_train_test(apply_verified_labels(dataset, verified_labels), rng, strata=dataset.y)
    train_set = fitting.corrupt_dataset(train_set, corruption, seed)
    run_directory.check_data(dataset, train_set)
    # Calibration would warn for its own sample count, which is not this run's `n`.
    with warnings.catch_warnings(action="ignore", category=UncertifiableRadiusWarning):
        classifier = fitting.fit_classifier(train_set, parameters, run_directory.checkpoint_directory)

    result = compute_run_result(classifier, train_set, test_set, config, parameters.get("radii"), seed, rng)
    settings = serialize_run_settings(source, corruption, classifier, result.config)
    files = build_run_files(result, Path(source.data).name, settings, verified_labels)
    output_directory = run_directory.write_files(classifier, files, settings)
    return CompletedRun(result, output_directory, ["model/", *files, "settings.json"])


def _check_has_numeric_columns(dataset: Dataset) -> None:
    perturbation_mask = fit_encoding(dataset.x).perturbation_mask if isinstance(dataset.x, pd.DataFrame) else None
    if perturbation_mask is not None and not perturbation_mask.any():
        raise InvalidDataError("A radius covers numeric columns, and this table has none. Use qstrong train or labels.")
