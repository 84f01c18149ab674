"""Inferring whether a column is numeric, and the type of labels that were read as text."""

import re

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import is_missing_number
from qstrong.data.parsing.numeric import has_numeric_dtype, is_valid_number, split_quantity
from qstrong.data.parsing.text import factorize_texts, normalize_text

_SAMPLE_ROW_COUNT = 20_000
# A column with at most this many unique values has low cardinality.
_MAX_LOW_CARDINALITY = 20


def is_numeric_column(column: pd.Series) -> bool:
    """Return whether `column` is numeric, even if a minority of its cells cannot be parsed as numbers."""
    if has_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return has_numeric_dtype(column)
    codes, texts = factorize_texts(column.iloc[:: max(1, len(column) // _SAMPLE_ROW_COUNT)])
    counts = {text: count for text, count in zip(texts, np.bincount(codes), strict=True) if not is_missing_number(text)}
    numbers = {text: quantity for text in counts if (quantity := split_quantity(text)) and is_valid_number(quantity[0])}
    if not numbers:
        return False
    units = {unit for _, unit in numbers.values()}
    has_mixed_suffixes = all(unit.isalpha() for unit in units) and (len(units) > 1 or len(numbers) < len(counts))
    if has_mixed_suffixes and len(counts) <= _MAX_LOW_CARDINALITY:
        return False  # Ordinals such as "1st", "2nd" and "3rd" are categories.
    numeric_fraction = max(len(numbers) / len(counts), sum(counts[text] for text in numbers) / sum(counts.values()))
    word_count = sum(text not in numbers and any(map(str.isalpha, text)) for text in counts)
    # Codes such as ticket numbers mix numbers with many different words.
    return numeric_fraction > (0.9 if word_count > _MAX_LOW_CARDINALITY else 0.5)


def infer_typed_labels(texts: pd.Categorical) -> np.ndarray:
    """Return `texts` as integers or as booleans if all of them have that type, else as strings. "007" is a string."""
    names = texts.categories.tolist()
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})([.,]0{1,2})?", name) for name in names):
        return np.array([int(re.split("[.,]", name)[0]) for name in names], dtype=np.int64)[texts.codes]
    if all(normalize_text(name) in ("true", "false") for name in names):
        return np.array([normalize_text(name) == "true" for name in names])[texts.codes]
    return np.array(names, dtype=object)[texts.codes]
