"""Recognizing columns of free text, as opposed to categories, IDs, names and addresses."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import is_missing_marker
from qstrong.data.parsing.text import format_cell

_SAMPLE_SIZE = 1_000
# With fewer distinct values, a column of long category names cannot be told from text.
_MIN_DISTINCT_COUNT = 10
# A value in this many rows is a category. Free text has rarer values in over `_MIN_RARE_FRACTION` of its rows.
_MIN_CATEGORY_SIZE = 5
_MIN_RARE_FRACTION = 0.25
# Mean counts per cell. A full name with a title has about 4 words, and a headline in title case about 10.
_MIN_WORD_COUNT = 6
_MIN_LOWERCASE_WORD_COUNT = 3
# An address or a part number has at least one token with a digit for every this many words, and is short.
_WORDS_PER_NUMBER = 6
_MAX_ADDRESS_WORD_COUNT = 10
# Thai, kana and Han are written without spaces, so two characters count as a word.
_UNSPACED_WORD = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{1,2}")


def _is_prose(texts: Sequence[str]) -> bool:
    tokens = _UNSPACED_WORD.sub(r" \g<0> ", " ".join(texts)).split()
    number_count = sum(any(map(str.isdigit, token)) for token in tokens)
    words = [token for token in tokens if any(map(str.isalpha, token)) and not any(map(str.isdigit, token))]
    if len(words) <= min(_WORDS_PER_NUMBER * number_count, _MAX_ADDRESS_WORD_COUNT * len(texts)):
        return False
    lowercase_count = sum(map(str.islower, words))
    return len(words) >= _MIN_WORD_COUNT * len(texts) or lowercase_count >= _MIN_LOWERCASE_WORD_COUNT * len(texts)


def is_free_text(column: pd.Series) -> bool:
    """Return whether `column` holds phrases or sentences that seldom repeat."""
    if column.dtype.kind not in "OU":
        return False
    try:
        counts = column.value_counts(sort=False)
    except TypeError, NotImplementedError:  # The cells are lists or records.
        return False
    frequent_counts = counts[counts >= _MIN_CATEGORY_SIZE]
    rare_counts = counts[counts.between(1, _MIN_CATEGORY_SIZE - 1)]
    category_row_count = sum(
        count for value, count in frequent_counts.items() if not is_missing_marker(format_cell(value))
    )
    if len(rare_counts) < _MIN_DISTINCT_COUNT:
        return False
    if rare_counts.sum() <= _MIN_RARE_FRACTION * (rare_counts.sum() + category_row_count):
        return False
    sample = rare_counts.index[:: max(1, len(rare_counts) // _SAMPLE_SIZE)]
    return _is_prose([value if isinstance(value, str) else "" for value in sample])


def find_text_columns(frame: pd.DataFrame) -> list[Hashable]:
    """Find the columns that hold free text. A column with the dtype "category" is never one of them.

    Args:
        frame: A table.

    Returns:
        The names of the columns of phrases or sentences that seldom repeat, in the order of `frame`.

    Examples:
        >>> import pandas as pd
        >>> from itertools import product
        >>> messages = [f"My {a} has not {b} yet" for a, b in product("ABCDEF", ["arrived", "worked"])]
        >>> find_text_columns(pd.DataFrame({"message": messages, "channel": ["chat", "phone"] * 6}))
        ['message']
    """
    indices = np.flatnonzero([dtype.kind in "OU" and dtype != "category" for dtype in frame.dtypes])
    return [frame.columns[index] for index in indices if is_free_text(frame.iloc[:, index])]


def parse_texts(column: pd.Series) -> pd.api.extensions.ExtensionArray:
    """Return the cells of `column` as strings, with "" for a missing value."""
    return pd.array([cell if isinstance(cell, str) else format_cell(cell) for cell in column.tolist()], dtype="str")
