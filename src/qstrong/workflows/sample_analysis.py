"""Per-sample analysis for a run's report. It needs fixed-sample radii, because early stopping understates them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from qstrong.data import Dataset
from qstrong.estimators import QStrongClassifier
from qstrong.smoothing import Certificates
from qstrong.utils.subsampling import sample_row_indices
from qstrong.workflows.result_tables import build_certificate_table

_SMALLEST_RADIUS_ROW_COUNT = 12
_RANDOM_ROW_COUNT = 18


@dataclass(frozen=True, eq=False)
class SampleAnalysis:
    """Fixed-sample certificates of the analyzed inputs.

    Attributes:
        dataset: the analyzed inputs.
        certificates: their certificates.
        table: their certificate table, with each input's spectral `gap`, indexed by position in `dataset`.
        is_recertified: whether `dataset` is a subset that was certified again because the run stopped early.
    """

    dataset: Dataset
    certificates: Certificates
    table: pd.DataFrame
    is_recertified: bool

    @property
    def smallest_radius_rows(self) -> pd.DataFrame:
        """The rows of `table` for the correct predictions with the smallest radii, in ascending order."""
        return _select_smallest_radius_rows(self.table)

    @property
    def median_radius_index(self) -> int:
        """The index in `table` of the row with the median radius."""
        return int(self.table.sort_values("radius").index[len(self.table) // 2])


def analyze_samples(
    classifier: QStrongClassifier, dataset: Dataset, certificates: Certificates, rng: np.random.Generator
) -> SampleAnalysis:
    """Analyze all of `dataset` or, if `certificates` stopped early, its smallest radii and a random sample."""
    table, is_recertified = build_certificate_table(certificates, dataset), certificates.radii is not None
    if is_recertified:
        random_indices = sample_row_indices(len(dataset), _RANDOM_ROW_COUNT, rng)
        dataset = dataset.take(np.union1d(_select_smallest_radius_rows(table).index, random_indices))
        certificates = classifier.certify(dataset.x, certificates.sampling.n, certificates.sampling.alpha)
        table = build_certificate_table(certificates, dataset)
    return SampleAnalysis(dataset, certificates, table.assign(gap=classifier.gap(dataset.x)), is_recertified)


def _select_smallest_radius_rows(certificate_table: pd.DataFrame) -> pd.DataFrame:
    return certificate_table[certificate_table["correct"]].nsmallest(_SMALLEST_RADIUS_ROW_COUNT, "radius")
