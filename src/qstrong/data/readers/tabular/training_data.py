"""Reading a table for training: inferring column types, and selecting features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.dataset import Dataset
from qstrong.data.labels import describe_multiple_targets
from qstrong.data.parsing.categorical import normalize_categories
from qstrong.data.parsing.dates import is_date_column, parse_dates
from qstrong.data.parsing.free_text import is_free_text, parse_texts
from qstrong.data.parsing.text import match_names
from qstrong.data.parsing.type_inference import infer_typed_labels, is_numeric_column
from qstrong.data.preprocessing.columns import MAX_CATEGORY_COUNT, MIN_ROWS_PER_VALUE
from qstrong.data.preprocessing.units import set_frame_units
from qstrong.data.readers.tabular.column_filter import get_exclusion_reason
from qstrong.data.readers.tabular.formats import read_table
from qstrong.data.readers.tabular.label_column import drop_unlabeled_rows, parse_label_column
from qstrong.data.readers.tabular.table import Table
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.utils.messages import format_items, format_option


def _resolve_column_names(requested_names: Sequence[str], option: str, names: list[str], path: Path) -> list[str]:
    """Return the table's spelling of each of `requested_names`, which are the value of the parameter `option`."""
    resolved_names = []
    for name, index in zip(requested_names, match_names(requested_names, names), strict=True):
        if index is None:
            raise InvalidParameterError(
                f"{path} has no column {name!r} (for {format_option(option)}). Its columns are {format_items(names)}."
            )
        resolved_names.append(names[index])
    return resolved_names


def _parse_feature(table: Table, name: str, allows_text_fallback: bool) -> tuple[Any, str, list[str]]:
    """Return the values of the column `name`, their unit, and notes on any changes."""
    column, notes = table.get_column(name), []
    is_date = is_date_column(column)
    if is_date or is_numeric_column(column):
        hint = (
            f"Fix or empty the cell, pass {format_option('drop', [name])}, or pass {format_option('keep', [name])} "
            "to use the column as text."
        )
        try:
            return *(parse_dates(column) if is_date else table.parse_numeric_column(name, hint)), []
        except InvalidDataError:
            if not allows_text_fallback:
                raise
            notes.append(
                f"Read {name!r} as text, as some of its cells are not {'dates' if is_date else 'plain numbers'}."
            )
    categories, spelling_notes = normalize_categories(column)
    return categories, "", notes + spelling_notes


def _describe_pooled_categories(name: str, values: pd.Categorical) -> list[str]:
    counts = np.bincount(values.codes[values.codes >= 0])
    if (counts >= MIN_ROWS_PER_VALUE).sum() > MAX_CATEGORY_COUNT:
        return [f"In column {name!r}, all values but the {MAX_CATEGORY_COUNT} most frequent are pooled."]
    if (rare_count := (counts < MIN_ROWS_PER_VALUE).sum()) > 1:
        return [f"In column {name!r}, the {rare_count:,} values in fewer than {MIN_ROWS_PER_VALUE} rows are pooled."]
    return []


def _resolve_target(target: str | Sequence[str] | None, names: list[str], path: Path) -> str | None:
    """Return the table's spelling of `target`. Raise InvalidParameterError if it names several columns."""
    targets = _to_name_list(target)
    if len(targets) == 1 and match_names(targets, names) == [None]:
        parts = targets[0].split(",")
        targets = targets if None in match_names(parts, names) else parts
    targets = list(dict.fromkeys(_resolve_column_names(targets, "target", names, path)))
    if len(targets) > 1:
        raise InvalidParameterError(describe_multiple_targets(targets))
    return next(iter(targets), None)


def _to_name_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _select_features(
    table: Table, names: list[str], keep: list[str], class_indices: np.ndarray | None, with_text: bool
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Return the usable columns among `names`, notes on the excluded ones, and notes on changed values."""
    features, units, exclusion_notes, notes = {}, {}, [], []
    for name in names:
        if (with_text or name not in keep) and is_free_text(table.get_column(name)):
            if with_text:
                features[name] = parse_texts(table.get_column(name))
                notes.append(f"Read column {name!r} as free text.")
            else:
                exclusion_notes.append(
                    f"Excluded column {name!r}: it is free text, which the classifier cannot use. To find label "
                    f"issues from it, run qstrong labels with {format_option('text', name)}."
                )
            continue
        try:
            values, unit, column_notes = _parse_feature(table, name, allows_text_fallback=name in keep)
        except InvalidDataError as error:
            if not is_date_column(table.get_column(name)):
                raise
            hint = f"To use its cells as categories, pass {format_option('keep', [name])}."
            exclusion_notes.append(f"Excluded column {name!r}: its dates cannot be read. {error} {hint}")
            continue
        if name not in keep and (reason := get_exclusion_reason(name, values, class_indices)):
            keep_option = format_option("keep", [name])
            exclusion_notes.append(f"Excluded column {name!r}: {reason}. To use it, pass {keep_option}.")
            continue
        features[name], units[name] = values, unit
        notes += column_notes
        if isinstance(values, pd.Categorical):
            notes += _describe_pooled_categories(name, values)
    return set_frame_units(pd.DataFrame(features, copy=False), units), exclusion_notes, notes


def read_training_table(
    path: Path,
    *,
    target: str | Sequence[str] | None,
    text: str | None,
    drop: Sequence[str],
    keep: Sequence[str],
    with_labels: bool,
    with_text: bool,
    skip_unlabeled: bool,
) -> Dataset:
    """Read the table at `path`. `load_training_data` describes the parameters."""
    targets, text_names, drop, keep = map(_to_name_list, (target, text, drop, keep))
    table = read_table(path, [*targets, *text_names, *drop, *keep], text_columns=[*targets, *text_names])
    names, all_rows = list(table.cells.columns), table.cells.index
    if not targets and with_labels:
        raise InvalidParameterError(
            f"Pass {format_option('target')} with the name of the label column. "
            f"The columns of {path} are {format_items(names)}."
        )
    target = _resolve_target(target, names, path)
    text_names = _resolve_column_names(text_names, "text", names, path)
    drop, keep = _resolve_column_names(drop, "drop", names, path), _resolve_column_names(keep, "keep", names, path)
    if conflicts := [name for name in drop if name in (target, *keep)]:
        raise InvalidParameterError(
            f"{format_option('drop', conflicts)} conflicts with {format_option('target')} or {format_option('keep')}, "
            "which names the same column. Name it only once."
        )
    input_names = [name for name in names if name != target and name not in drop]
    if not set(text_names) <= set(input_names):
        raise InvalidParameterError(
            f"{format_option('text', text)} conflicts with {format_option('target')} or {format_option('drop')}, "
            "which names the same column. Name it only once."
        )

    labels, label_notes = None, list[str]()
    if with_labels and target:
        table = drop_unlabeled_rows(table, target, path, target in keep) if skip_unlabeled else table
        labels, label_notes = parse_label_column(table, target, path, target in keep)
    if text_names:
        x = pd.DataFrame({name: parse_texts(table.get_column(name)) for name in text_names})
        exclusion_notes, feature_notes = list[str](), list[str]()
    else:
        class_indices = None if labels is None else labels.codes
        x, exclusion_notes, feature_notes = _select_features(table, input_names, keep, class_indices, with_text)
    if x.empty:
        purpose = f"predict {target!r} from" if with_labels else "use"
        raise InvalidDataError(" ".join([f"{path} has no column left to {purpose}.", *exclusion_notes]))
    return Dataset(
        x,
        None if labels is None else infer_typed_labels(labels),
        all_rows.get_indexer(table.cells.index),
        target=target,
        notes=(*table.describe_layout(), *exclusion_notes, *label_notes, *feature_notes),
        cells=table.cells[input_names],
    )
