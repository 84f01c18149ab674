"""Finding the header row among the first rows of a file, below any title."""

from collections.abc import Sequence
from typing import Any

from qstrong.data.parsing.text import format_cell, normalize_name

# The number of leading rows that are searched for the header, and that determine the number format.
HEADER_SEARCH_ROW_COUNT = 50
SAMPLE_ROW_COUNT = 200


def find_header(sample: list[list[Any]], expected_columns: Sequence[str]) -> tuple[int, int]:
    """Return the number of `expected_columns` in the header (−1 if there is no header), and its index in `sample`.

    A candidate has more than half as many filled cells as the widest row. The header is the first of the candidates
    with the most expected columns.
    """
    rows = [list(filter(None, map(format_cell, row))) for row in sample[:HEADER_SEARCH_ROW_COUNT]]
    max_width, expected_keys = max(map(len, rows), default=0), set(map(normalize_name, expected_columns))
    max_match_count, header_index = -1, 0
    for index, row in enumerate(rows):
        if len(row) > max_width / 2 and max_match_count < len(expected_keys):
            match_count = len(expected_keys.intersection(map(normalize_name, row)))
            if match_count > max_match_count:
                max_match_count, header_index = match_count, index
    return max_match_count, header_index
