"""Recognizing the conventional spellings of a missing value."""

import pandas as pd

from qstrong.data.parsing.text import normalize_text

MISSING_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "?")
CURRENCY_SYMBOLS = "$€£¥₹₩₽₺₪₫₴₦₱฿"
_NORMALIZED_MARKERS = set(map(normalize_text, MISSING_MARKERS))
# The additional markers can be categories, but are missing values in a numeric column.
_NUMERIC_MARKERS = _NORMALIZED_MARKERS | {"none", "-", "--", "–", "—", "n.a", "missing"}


def is_missing_marker(text: str) -> bool:
    """Return whether `text` is empty or a conventional spelling of a missing value, such as "NA"."""
    return normalize_text(text) in _NORMALIZED_MARKERS


def is_missing_number(text: str) -> bool:
    """Return whether `text` is a missing value in a numeric column, such as "NA", "-" or "$ -"."""
    return normalize_text(text).strip(CURRENCY_SYMBOLS + " ") in _NUMERIC_MARKERS


def mask_missing_markers(texts: pd.Categorical) -> pd.Categorical:
    """Return `texts` with NaN instead of "NA", "?" and the other missing-value markers."""
    markers = [text for text in texts.categories.tolist() if is_missing_marker(text)]
    return texts.remove_categories(markers) if markers else texts
