"""Parsing cells as categories."""

import numpy as np
import pandas as pd

from qstrong.data.parsing.text import factorize_texts, normalize_text
from qstrong.utils.messages import format_items


def parse_categories(column: pd.Series) -> pd.Categorical:
    """Return the cells of `column` as written, with NaN for empty cells."""
    codes, texts = factorize_texts(column)
    return pd.Categorical([text or None for text in texts]).take(codes)


def normalize_categories(column: pd.Series) -> tuple[pd.Categorical, list[str]]:
    """Return the cells of `column` with each value in its most frequent spelling, and a note if any was changed."""
    codes, texts = factorize_texts(column)
    counts = np.bincount(codes)
    canonical_codes: dict[str, int] = {}
    spellings: list[str | None] = list(texts)
    changes = []
    for code in np.argsort(-counts, kind="stable").tolist():
        key = normalize_text(texts[code])
        canonical_code = canonical_codes.setdefault(key, code)
        if not texts[code]:
            spellings[code] = None
        # Case is significant in short codes such as the genotypes "AA" and "Aa", unless one spelling is a rare typo.
        elif canonical_code != code and (len(key) > 2 or counts[code] <= 0.05 * counts[canonical_code]):
            spellings[code] = texts[canonical_code]
            changes.append(f"{format_items([texts[code]])} as {format_items([texts[canonical_code]])}")
    suffix = f" and {len(changes) - 3:,} more like them" if len(changes) > 3 else ""
    notes = [f"In column {column.name!r}, read {', '.join(changes[:3])}{suffix}."] if changes else []
    return pd.Categorical(spellings).take(codes), notes
