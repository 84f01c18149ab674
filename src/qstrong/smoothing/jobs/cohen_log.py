"""The tab-separated log format of Cohen et al.'s script. This module does not import PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from qstrong.smoothing.jobs.journal import CertificateRecord, read_journal
from qstrong.utils.rounding import round_down

COHEN_LOG_COLUMNS = ("idx", "label", "predict", "radius", "correct", "time")
ABSTAIN_LABEL = -1
_RADIUS_DIGIT_COUNT = 6


def build_cohen_table(records: Sequence[CertificateRecord], classes: Sequence[Any]) -> pd.DataFrame:
    """Return one log row per record. Radii are rounded down, and `time` is in seconds."""
    rows = []
    for record in records:
        is_certified = record.class_index >= 0
        prediction = classes[record.class_index] if is_certified else ABSTAIN_LABEL
        is_correct = int(is_certified and prediction == record.label)
        radius = _format_radius(record.radius)
        rows.append((record.row_id, record.label, prediction, radius, is_correct, f"{record.seconds:.3f}"))
    return pd.DataFrame(rows, columns=COHEN_LOG_COLUMNS, dtype=object)


def read_target_radii(path: Path, table: pd.DataFrame) -> list[float]:
    """Return the radii for which the log at `path` stopped early, if its journal has every row of `table`."""
    if tuple(table.columns) != COHEN_LOG_COLUMNS or (journal := read_journal(path)) is None:
        return []
    journal_rows = {(str(record.row_id), _format_radius(record.radius)) for record in journal.records}
    has_all_rows = journal_rows.issuperset(zip(table["idx"], table["radius"], strict=True))
    return (journal.manifest.settings["radii"] or []) if has_all_rows else []


def _format_radius(radius: float) -> str:
    return repr(float(round_down(radius, _RADIUS_DIGIT_COUNT)))
