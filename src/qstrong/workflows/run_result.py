"""The result of `qstrong run`: the metrics and certificates of a fitted classifier on the test split."""

import copy
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from qstrong.config import RunConfig, SamplingConfig
from qstrong.data import Dataset, sample_by_class
from qstrong.estimators import QStrongClassifier
from qstrong.evaluation import Evaluation
from qstrong.exceptions import QStrongError, UncertifiableRadiusWarning
from qstrong.reporting import AccuracyCurve
from qstrong.smoothing import Certificates, build_radius_grid
from qstrong.smoothing.bounds import compute_max_level_radii
from qstrong.smoothing.target_radii import check_radii, filter_certifiable_radii
from qstrong.utils.subsampling import sample_row_indices
from qstrong.workflows.dimension import DimensionEstimate, estimate_dataset_dimension
from qstrong.workflows.evaluation import evaluate_dataset
from qstrong.workflows.label_issues import score_test_labels
from qstrong.workflows.prediction_metrics import PredictionMetrics, compute_prediction_metrics
from qstrong.workflows.result_tables import build_certificate_table
from qstrong.workflows.sample_analysis import SampleAnalysis, analyze_samples

_MAX_DIMENSION_ROW_COUNT = 2_500


@dataclass(frozen=True, eq=False)
class RunResult:
    """The values that a run's summary and files are formatted from.

    Attributes:
        config: the run's configuration, with `rows`, `n` and `full` resolved.
        is_time_budgeted: whether `rows` or `n` was chosen from the measured speed of a pretrained backbone.
        train_set: the training rows, after any injected noise.
        test_set: the test split. `metrics` covers all of it.
        test_issues: the label issue frame of `test_set`.
        certified_set: the stratified sample of the test split that was certified.
        weights: the inverse sampling probability of each row of `certified_set`.
        radii: the radii at which certified accuracy is reported. Some may exceed the maximum certifiable radius.
        certificates: the certificates of `certified_set` under the classifier's schedule.
        fixed_sigma_certificates: those under the best fixed σ, or None unless calibration chose several levels.
        evaluation: the robustness evaluation, if `config.evaluate` is set.
        dimension: if `config.evaluate` is set, the intrinsic dimension or the error that prevented its estimation.
    """

    classifier: QStrongClassifier
    config: RunConfig
    is_time_budgeted: bool
    train_set: Dataset
    test_set: Dataset
    test_issues: pd.DataFrame
    metrics: PredictionMetrics
    certified_set: Dataset
    weights: np.ndarray
    radii: tuple[float, ...]
    certificates: Certificates
    fixed_sigma_certificates: Certificates | None
    sample_analysis: SampleAnalysis
    evaluation: Evaluation | None
    dimension: DimensionEstimate | QStrongError | None

    @cached_property
    def certificate_table(self) -> pd.DataFrame:
        """The content of certificates.csv."""
        return self._build_weighted_table(self.certificates)

    @cached_property
    def curves(self) -> list[AccuracyCurve]:
        """The certified-accuracy curve of the classifier's schedule and, if that differs, of the best fixed σ."""
        schedule, fixed_certificates = self.certificates.schedule, self.fixed_sigma_certificates
        if fixed_certificates is None:
            return [AccuracyCurve.from_table(str(schedule), self.certificate_table)]
        fixed_table = self._build_weighted_table(fixed_certificates)
        return [
            AccuracyCurve.from_table(f"gap schedule ({schedule})", self.certificate_table),
            AccuracyCurve.from_table(f"best fixed {fixed_certificates.schedule}", fixed_table),
        ]

    def _build_weighted_table(self, certificates: Certificates) -> pd.DataFrame:
        return build_certificate_table(certificates, self.certified_set).assign(weight=self.weights)


def compute_run_result(
    classifier: QStrongClassifier,
    train_set: Dataset,
    test_set: Dataset,
    config: RunConfig,
    requested_radii: Sequence[float] | None,
    seed: int,
    rng: np.random.Generator,
) -> RunResult:
    """Score and certify `classifier` on `test_set`. `rng` samples rows, and `seed` is for the optional evaluation."""
    config, is_time_budgeted = _resolve_config(classifier, test_set, config)
    metrics = compute_prediction_metrics(classifier, test_set)
    assert test_set.y is not None and config.rows is not None and config.n is not None
    certified_indices, weights = sample_by_class(test_set.y, config.rows, rng)
    certified_set = test_set.take(certified_indices)

    sampling, schedule = SamplingConfig(config.n, config.alpha), classifier.smoothed_.schedule
    radii = _select_default_radii(classifier, sampling) if requested_radii is None else check_radii(requested_radii)
    certifiable_radii = filter_certifiable_radii(check_radii((0, *radii)), schedule, sampling)
    target_radii = None if config.full else certifiable_radii
    certificates = classifier.certify(certified_set.x, sampling.n, sampling.alpha, target_radii)
    return RunResult(
        classifier=classifier,
        config=config,
        is_time_budgeted=is_time_budgeted,
        train_set=train_set,
        test_set=test_set,
        test_issues=score_test_labels(classifier, test_set, metrics.probabilities),
        metrics=metrics,
        certified_set=certified_set,
        weights=weights,
        radii=radii,
        certificates=certificates,
        fixed_sigma_certificates=_certify_with_best_fixed_sigma(classifier, certified_set, certificates, target_radii),
        sample_analysis=analyze_samples(classifier, certified_set, certificates, rng),
        evaluation=evaluate_dataset(classifier, certified_set, seed=seed) if config.evaluate else None,
        dimension=_estimate_sample_dimension(train_set, seed) if config.evaluate else None,
    )


def _select_default_radii(classifier: QStrongClassifier, sampling: SamplingConfig) -> tuple[float, ...]:
    """Return the certifiable radii of a table's calibration, which span its many levels, or else an even grid."""
    schedule = classifier.smoothed_.schedule
    radius_grid = build_radius_grid(schedule, sampling)
    if not classifier.network_.reads_sigma or classifier.sigma is not None:
        return radius_grid
    max_radius = compute_max_level_radii(schedule, sampling.n, sampling.alpha).max()
    return tuple(radius for radius in classifier.radii_ if radius < max_radius) or radius_grid


def _resolve_config(classifier: QStrongClassifier, test_set: Dataset, config: RunConfig) -> tuple[RunConfig, bool]:
    """Return `config` with a value for each field that is None, and whether a time budget determined any of them."""
    architecture = classifier.network_.architecture
    is_pretrained = architecture.pretrained is not None
    is_fixed_sample = architecture.is_fully_connected or is_pretrained if config.full is None else config.full
    row_count, sample_count = config.rows or RunConfig.default_rows, config.n or RunConfig.default_n
    is_time_budgeted = is_pretrained and not (config.rows and config.n)
    if is_time_budgeted:
        sample_budget = _measure_sample_budget(classifier, test_set)
        budget_per_row = round(sample_budget / min(len(test_set), config.rows or 50), -1)
        sample_count = config.n or int(np.clip(budget_per_row, 100, sample_count))
        row_count = config.rows or int(np.clip(sample_budget // sample_count, 1, row_count))
    return replace(config, rows=row_count, n=sample_count, full=is_fixed_sample), is_time_budgeted


def _measure_sample_budget(classifier: QStrongClassifier, test_set: Dataset) -> float:
    """Return the number of noise samples per level that `classifier` evaluates in `RunConfig.pretrained_seconds`."""
    first_input = test_set.take([0]).x
    classifier.certify(first_input, n=10, alpha=0.4, progress=False)  # Warm-up.
    start_time = time.perf_counter()
    sample_count = classifier.certify(first_input, n=50, alpha=0.4, progress=False).samples[0]
    samples_per_second = sample_count / (time.perf_counter() - start_time)
    # The selection samples take a fifth of the time.
    return 0.8 * RunConfig.pretrained_seconds * samples_per_second / len(classifier.smoothed_.schedule.levels)


def _certify_with_best_fixed_sigma(
    classifier: QStrongClassifier, dataset: Dataset, certificates: Certificates, target_radii: Sequence[float] | None
) -> Certificates | None:
    """Return the baseline for the calibrated schedule's `certificates`. The best fixed σ itself has none."""
    calibration, sampling = classifier.smoothed_.calibration, certificates.sampling
    if calibration is None or certificates.schedule.levels == (calibration.best_fixed_sigma,):
        return None
    baseline = copy.copy(classifier)
    baseline.smoothed_ = classifier.smoothed_.with_sigma(calibration.best_fixed_sigma)
    # The accuracy table marks the radii that this σ cannot certify.
    with warnings.catch_warnings(action="ignore", category=UncertifiableRadiusWarning):
        return baseline.certify(dataset.x, sampling.n, sampling.alpha, target_radii)


def _estimate_sample_dimension(dataset: Dataset, seed: int) -> DimensionEstimate | QStrongError:
    """Estimate from a random sample of `dataset`. An error is returned, so that it does not discard the whole run."""
    indices = sample_row_indices(len(dataset), _MAX_DIMENSION_ROW_COUNT, np.random.default_rng(seed))
    try:
        return estimate_dataset_dimension(dataset.take(indices), seed)
    except QStrongError as error:
        return error
