"""Reading the labels that a person verified, from tables with the columns `row` and `label`, and applying them."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.dataset import Dataset
from qstrong.data.labels import match_labels_to_classes
from qstrong.data.parsing.free_text import parse_texts
from qstrong.data.parsing.text import format_cell, match_names, normalize_text
from qstrong.data.paths import expand_home
from qstrong.data.readers.tabular.formats import read_table
from qstrong.exceptions import InputNotFoundError, InvalidDataError
from qstrong.utils.csv_export import escape_formula
from qstrong.utils.messages import format_items, format_option

_COLUMNS = ("row", "label")
# With three decimals, the mark could be a thousands separator.
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]{1,2})?")


def get_review_ids(dataset: Dataset, is_predefined_test: bool = False) -> np.ndarray:
    """Return IDs for the rows of `dataset` that are unique across the splits of its source.

    They are `dataset.rows`, except that row 7 of the predefined test split of an array file is "test/7".
    """
    if is_predefined_test and dataset.rows.dtype != object:
        return np.array([f"test/{row}" for row in dataset.rows], dtype=object)
    return dataset.rows


def _normalize_cell(text: str) -> Hashable:
    """Return a key that is unchanged when a spreadsheet saves the cell again: "007" as 7, or "True" as TRUE."""
    text = format_cell(text)
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else normalize_text(text)


def _match_cells(cells: Sequence[str], values: Sequence[Any]) -> list[int | None]:
    """Return each cell's index in `values`, by the strictest spelling that matches exactly one value, else None."""
    texts = [value if isinstance(value, str) else format_cell(value) for value in values]
    indices: list[int | None] = [None] * len(cells)
    spellings: list[tuple[Callable[[str], str], Callable[[str], Hashable]]] = [
        (spell, normalize) for normalize in (str, format_cell, _normalize_cell) for spell in (escape_formula, str)
    ]
    for spell, normalize in spellings:
        if None not in indices:
            break
        indices_by_key: dict[Hashable, int | None] = {}
        for value_index, text in enumerate(texts):
            key = normalize(spell(text))
            indices_by_key[key] = None if key in indices_by_key else value_index
        indices = [
            indices_by_key.get(normalize(cell)) if index is None else index
            for cell, index in zip(cells, indices, strict=True)
        ]
    return indices


def _read_decisions(path: Path) -> pd.DataFrame:
    """Return `row`, `label` and `location` as text, for the rows of the table at `path` that have a label."""
    if not path.is_file():
        raise InputNotFoundError(f"There is no file {str(path)!r} (for {format_option('verified')}).")
    table = read_table(path, expected_columns=_COLUMNS, text_columns=_COLUMNS)
    names = list(table.cells.columns)
    matched_names = [names[index] for index in match_names(_COLUMNS, names) if index is not None]
    if len(matched_names) < len(_COLUMNS):
        raise InvalidDataError(
            f"{path} needs the columns 'row' and 'label', as the review page downloads them. "
            f"Its columns are {format_items(names)}."
        )
    rows, labels = (parse_texts(table.get_column(name)) for name in matched_names)
    locations = [f"row {row_number} of {path}" for row_number in table.cells.index]
    decisions = pd.DataFrame({"row": rows, "label": labels, "location": locations})
    decisions = decisions[decisions["label"].map(format_cell) != ""]
    if decisions.empty:
        raise InvalidDataError(f"The column 'label' of {path} is empty. Enter the label of each verified row.")
    return decisions


def _list_splits(dataset: Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the review IDs and the labels of `dataset` and of its predefined test split."""
    assert dataset.y is not None
    splits = [(get_review_ids(dataset), dataset.y)]
    if dataset.test is not None:
        test_labels = match_labels_to_classes(dataset.test.y, pd.unique(dataset.y))
        splits += [] if test_labels is None else [(get_review_ids(dataset.test, True), test_labels)]
    return splits


def read_verified_labels(paths: Sequence[str | Path], dataset: Dataset) -> dict[Any, Any]:
    """Read files of verified labels for `dataset`. A row with an empty label is not verified.

    Returns:
        The verified label by review ID, each with the type that it has in `dataset`.

    Raises:
        InputNotFoundError: A file does not exist.
        InvalidDataError: A row or a label is not in `dataset`, or a row has two different labels.
    """
    if not paths:
        return {}
    decisions = pd.concat([_read_decisions(expand_home(path)) for path in paths])
    splits = _list_splits(dataset)
    review_ids = [review_id for split_ids, _ in splits for review_id in split_ids.tolist()]
    classes = list(dict.fromkeys(label for _, labels in splits for label in pd.unique(labels).tolist()))
    row_indices = _match_cells(decisions["row"].tolist(), review_ids)
    class_indices = _match_cells(decisions["label"].tolist(), classes)
    verified_labels: dict[Any, Any] = {}
    locations: dict[Any, str] = {}
    for (row, label, location), row_index, class_index in zip(
        decisions.to_numpy(), row_indices, class_indices, strict=True
    ):
        if row_index is None:
            raise InvalidDataError(
                f"The data has no row {format_items([row])}, which {location} names. Its row IDs run from "
                f"{review_ids[0]!r} to {review_ids[-1]!r}. Pass the data that was reviewed."
            )
        if class_index is None:
            raise InvalidDataError(
                f"The label {format_items([label])} in {location} is not one of the classes {format_items(classes)}. "
                "Correct its spelling or, to add a class, edit the data."
            )
        review_id = review_ids[row_index]
        if verified_labels.setdefault(review_id, classes[class_index]) != classes[class_index]:
            raise InvalidDataError(
                f"The row ID {review_id!r} has the label {format_items([verified_labels[review_id]])} in "
                f"{locations[review_id]}, and {format_items([label])} in {location}. Remove one of them."
            )
        locations.setdefault(review_id, location)
    return verified_labels


def _correct_labels(dataset: Dataset, review_ids: np.ndarray, labels: np.ndarray, verified: dict[Any, Any]) -> Dataset:
    pairs = list(zip(review_ids.tolist(), labels.tolist(), strict=True))
    corrected = [verified.get(review_id, label) for review_id, label in pairs]
    has_one_type = labels.dtype != object and len(set(map(type, corrected))) == 1
    verified_mask = np.array([review_id in verified for review_id, _ in pairs])
    return replace(dataset, y=np.array(corrected, dtype=None if has_one_type else object), verified_mask=verified_mask)


def apply_verified_labels(dataset: Dataset, verified_labels: dict[Any, Any]) -> Dataset:
    """Return `dataset` with the result of `read_verified_labels` in `y`, a `verified_mask` and a note."""
    if not verified_labels:
        return dataset
    splits, corrected_count = [], 0
    for split, (review_ids, labels) in zip((dataset, dataset.test), _list_splits(dataset), strict=False):
        assert split is not None
        splits.append(_correct_labels(split, review_ids, labels, verified_labels))
        corrected_count += int((labels.astype(object) != np.asarray(splits[-1].y, dtype=object)).sum())
    confirmed_count = len(verified_labels) - corrected_count
    return replace(splits[0], test=splits[1] if len(splits) > 1 else None).add_notes(
        f"Applied {len(verified_labels):,} verified label(s): {corrected_count:,} corrected, "
        f"{confirmed_count:,} confirmed."
    )
