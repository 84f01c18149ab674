"""The ranked list of label issues, with each row's ID and contents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from qstrong.data import Dataset, find_text_columns, fit_encoding, get_review_ids
from qstrong.workflows.outputs.formats import INPUT_COLUMN_PREFIX

_MAX_INPUT_COLUMN_COUNT = 50


class ScoredSplit(NamedTuple):
    """A dataset and its label issue frame, in the same order.

    Attributes:
        name: the value of the `split` column, or None to omit that column.
        is_predefined_test: whether `dataset` is its source's own test split.
    """

    dataset: Dataset
    issues: pd.DataFrame
    name: str | None = None
    is_predefined_test: bool = False


@dataclass(frozen=True, eq=False)
class IssueList:
    """`table` has the rows of `datasets` by descending score, indexed by (dataset index, row index in it)."""

    table: pd.DataFrame
    datasets: Sequence[Dataset]

    @classmethod
    def from_splits(cls, *splits: ScoredSplit) -> IssueList:
        column_names = _select_input_columns(splits[0].dataset)
        table = pd.concat([_build_split_table(split, column_names) for split in splits], keys=range(len(splits)))
        return cls(table.sort_values("score", ascending=False, kind="stable"), [split.dataset for split in splits])

    @property
    def has_images(self) -> bool:
        return self.datasets[0].x.ndim > 2

    def get_unverified_rows(self) -> pd.DataFrame:
        return self.table[~self.table["is_verified"]] if "is_verified" in self.table else self.table

    def iter_images(self, rows: pd.DataFrame) -> Iterator[np.ndarray]:
        """Yield the (C, H, W) image of each of `rows`, which are rows of `table`."""
        preprocessor = fit_encoding(self.datasets[0].x)
        for dataset_index, row_index in rows.index:
            yield preprocessor.transform(self.datasets[dataset_index].x[np.array([row_index])])[0]


def get_input_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the contents of `rows`, which are rows of `IssueList.table`, under their names in the data."""
    cells = rows.loc[:, rows.columns.str.startswith(INPUT_COLUMN_PREFIX)]
    return cells.rename(columns=lambda name: name.removeprefix(INPUT_COLUMN_PREFIX))


def _select_input_columns(dataset: Dataset) -> list[str]:
    """Return the first columns of a table's cells, but never omit its text."""
    if dataset.cells is None:
        return []
    names = dataset.cells.columns.tolist()
    text_names = list(dataset.x) if dataset.x.shape[1] == 1 else find_text_columns(dataset.x)
    selected_names = set(list(dict.fromkeys([*text_names, *names]))[:_MAX_INPUT_COLUMN_COUNT])
    return [name for name in names if name in selected_names]


def _build_split_table(split: ScoredSplit, column_names: list[str]) -> pd.DataFrame:
    dataset, table = split.dataset, split.issues.reset_index(drop=True)
    table.insert(0, "row", get_review_ids(dataset, split.is_predefined_test))
    if dataset.verified_mask is not None:
        table["is_verified"] = dataset.verified_mask
    if split.name is not None:
        table["split"] = split.name
    if dataset.cells is not None:
        cells = dataset.cells[column_names].reset_index(drop=True)
    elif dataset.x.ndim == 2:
        cells = pd.DataFrame(np.asarray(dataset.x)[:, :_MAX_INPUT_COLUMN_COUNT]).add_prefix("x")
    else:
        return table
    return table.join(cells.add_prefix(INPUT_COLUMN_PREFIX))
