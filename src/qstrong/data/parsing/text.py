"""Converting cells to text, and matching names and values whose spellings differ."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qstrong.exceptions import InvalidDataError

_INVISIBLE_CHARACTERS = re.compile("[\x00\u200b\ufeff]")


def format_cell(value: Any) -> str:
    """Return `value` as a spreadsheet displays it, with whitespace collapsed: 3.0 is "3", and a missing value is ""."""
    if not isinstance(value, str):
        if pd.isna(value) is True:
            return ""
        value = str(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value)
    return " ".join(_INVISIBLE_CHARACTERS.sub("", unicodedata.normalize("NFC", value)).split())


def factorize_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return codes and unique texts such that `texts[codes[i]]` is cell i, so that each value is parsed only once."""
    try:
        codes, values = pd.factorize(column, use_na_sentinel=False)
    except TypeError, NotImplementedError:
        raise InvalidDataError(
            f"Column {column.name!r} contains lists or records. Use one value per cell, or drop the column."
        ) from None
    text_codes, texts = pd.factorize(np.array([format_cell(value) for value in values.tolist()], dtype=object))
    return text_codes[codes], texts.tolist()


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, case-folded, and without a trailing period."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def normalize_name(name: str) -> str:
    """Apply `normalize_text` and remove whitespace and underscores, so that "Body Mass" matches "body_mass"."""
    return re.sub(r"[\s_]+", "", normalize_text(name))


def match_names(expected_names: Iterable[str], names: Iterable[str]) -> list[int | None]:
    """Return each expected name's index in `names`: the exact match, else the unique normalized match, else None."""
    exact_indices: dict[str, int] = {}
    normalized_indices: dict[str, int | None] = {}
    for index, name in enumerate(names):
        exact_indices.setdefault(name, index)
        key = normalize_name(name)
        normalized_indices[key] = None if key in normalized_indices else index
    expected_names = list(expected_names)
    exactly_matched = {exact_indices[name] for name in expected_names if name in exact_indices}
    normalized_indices = {key: index for key, index in normalized_indices.items() if index not in exactly_matched}
    return [exact_indices.get(name, normalized_indices.get(normalize_name(name))) for name in expected_names]


def _normalize_value(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalize_text(text))


def match_values(texts: Iterable[str], known_values: Sequence[str]) -> np.ndarray:
    """Return each text's index in `known_values`: the exact match, else the first normalized match, else −1."""
    exact_indices = {text: index for index, text in enumerate(known_values)}
    normalized_indices = {_normalize_value(text): index for text, index in reversed(exact_indices.items())}
    indices = [exact_indices.get(text, normalized_indices.get(_normalize_value(text), -1)) for text in texts]
    return np.array(indices, dtype=np.int32)
