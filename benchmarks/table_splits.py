"""Train and test splits of the tables that the accuracy benchmark uses."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.label_issue_tables import load_table


class TableRows(NamedTuple):
    frame: pd.DataFrame
    labels: np.ndarray


def split_rows(rows):
    """Return a stratified 70/30 split that keeps duplicate rows together. It is the same for every seed."""
    groups = pd.util.hash_pandas_object(rows.frame, index=False).factorize()[0]
    folds = StratifiedGroupKFold(10, shuffle=True, random_state=0).split(groups, rows.labels, groups)
    is_test = np.isin(np.arange(len(groups)), np.concatenate([indices for _, indices in folds][:3]))
    return [TableRows(rows.frame[mask].reset_index(drop=True), rows.labels[mask]) for mask in (~is_test, is_test)]


def load_split(source):
    """Return the training and test rows of `source`, which is PATH or PATH:COLUMN."""
    frame, _, labels = load_table(source, 0, max_row_count=None)
    return split_rows(TableRows(frame, labels))


def get_table_name(source):
    return Path(source.partition(":")[0]).stem
