"""Recognizing cells that hold several labels."""

import re
from collections.abc import Sequence

_LIST = re.compile(r"""\[.*\]|\{.*\}|\(['"].*\)""")
# A comma, or the space between two quoted items, as NumPy prints them.
_ITEM_SEPARATOR = re.compile(r""",|['"] ['"]""")
_INTERVAL = re.compile(r"\[ ?(-?[\d.]+|-inf), ?([\d.-]+|inf) ?\]", re.IGNORECASE)
_DELIMITER = re.compile(r" ?[,;|] ?")


def find_label_list(labels: Sequence[str]) -> str | None:
    """Return one of the distinct `labels` that is a list, such as "[a, b]" or "a;b", or None if there is none."""
    bracketed = list(filter(_LIST.fullmatch, labels))
    lists = list(filter(_ITEM_SEPARATOR.search, bracketed))
    # Bins such as "[0, 10]" and "[11, 20]" are classes. Unlike lists of class numbers, no two start with one number.
    intervals = [match for label in bracketed if (match := _INTERVAL.fullmatch(label))]
    if lists and len({match[1] for match in intervals}) < len(bracketed):
        return lists[0]
    # "a;b" is a list if "a" and "b" are labels too. A single such label may be a class that means "both".
    label_set = set(labels)
    compounds = [label for label in labels if _DELIMITER.search(label) and label_set >= set(_DELIMITER.split(label))]
    return compounds[0] if len(compounds) > 1 else None
