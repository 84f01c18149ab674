"""Reading and validating the label column of a training table."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qstrong.data.labels import check_scalar_labels, describe_multilabel_error
from qstrong.data.parsing.categorical import normalize_categories, parse_categories
from qstrong.data.parsing.missing_values import is_missing_marker, mask_missing_markers
from qstrong.data.parsing.multilabel import find_label_list
from qstrong.data.readers.tabular.table import Table
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items, format_option

_NON_INTEGER = re.compile(r"-?\d*[.,]\d*[1-9]\d*(e[+-]?\d+)?")
# Up to this many unique non-integer labels are taken as class names.
_MAX_NON_INTEGER_CLASS_COUNT = 10


def _get_label_cells(table: Table, target: str) -> pd.Series:
    column = table.get_column(target)
    check_scalar_labels(column.to_numpy(), f"Column {target!r}")
    return column


def drop_unlabeled_rows(table: Table, target: str, path: Path, is_literal: bool) -> Table:
    """Return `table` without the rows whose label is empty or, unless `is_literal`, a marker such as "NA"."""
    labels = parse_categories(_get_label_cells(table, target))
    is_missing = (labels if is_literal else mask_missing_markers(labels)).isna()
    if is_missing.all():
        raise InvalidDataError(f"Column {target!r} of {path} has no label in any row. Choose another target.")
    if not is_missing.any():
        return table
    note = f"Skipped {is_missing.sum():,} row(s) without a label, first row {table.cells.index[is_missing][0]}."
    sum_row = None if is_missing[-1] else table.sum_row
    return replace(table, cells=table.cells[~is_missing], notes=(*table.notes, note), sum_row=sum_row)


def parse_label_column(table: Table, target: str, path: Path, is_literal: bool) -> tuple[pd.Categorical, list[str]]:
    """Return the labels and notes on them. `is_literal` makes classes of markers such as "NA", and of lists."""
    column = _get_label_cells(table, target)
    labels, notes = normalize_categories(column)
    skip_option, keep_option = format_option("skip_unlabeled", True), format_option("keep", [target])
    missing_rows = column.index[labels.isna()]
    if len(missing_rows):
        suffix = f" and {len(missing_rows) - 1:,} more" if len(missing_rows) > 1 else ""
        raise InvalidDataError(
            f"Column {target!r} of {path} has no label in row {missing_rows[0]}{suffix}. Fill it in, or pass "
            f"{skip_option}."
        )
    if not is_literal and (markers := list(filter(is_missing_marker, labels.categories))):
        first_row = column.index[labels.isin(markers)][0]
        raise InvalidDataError(
            f"Column {target!r} of {path} has {format_items(markers)}, first in row {first_row}, which could be a "
            f"class or a missing label. If it is a class, pass {keep_option}. Otherwise fill in the labels, or pass "
            f"{skip_option}."
        )
    if not is_literal and (label_list := find_label_list(labels.categories.tolist())):
        message = describe_multilabel_error(f"Column {target!r} of {path}", label_list)
        raise InvalidDataError(f"{message} To make each distinct cell a class, pass {keep_option}.")
    if table.sum_row is not None and (labels == labels[-1]).sum() == 1:
        raise InvalidDataError(
            f"Row {table.sum_row} of {path} holds the sums of the rows above, and no other row has its label "
            f"{labels[-1]!r}. Remove the row if it is a total; otherwise move it above the last row."
        )
    non_integers = list(filter(_NON_INTEGER.fullmatch, labels.categories))
    if len(non_integers) > _MAX_NON_INTEGER_CLASS_COUNT:
        raise InvalidDataError(
            f"Column {target!r} holds continuous values such as {non_integers[0]}, and qstrong predicts classes. "
            "Choose another target, or bin the values into classes."
        )
    if singletons := labels.categories[np.bincount(labels.codes) == 1].tolist():
        notes.append(f"These labels occur only once, so check their spelling: {format_items(singletons, 5)}.")
    return labels, notes
