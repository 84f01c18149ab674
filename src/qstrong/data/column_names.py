"""Validation of a table's column names, for files and frames."""

from collections import Counter
from collections.abc import Iterable

from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items


def check_unique_column_names(names: Iterable[str], source: object) -> None:
    """Raise `InvalidDataError` if a name occurs twice. `source` names the table in the message."""
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidDataError(
            f"{source} has more than one column named {format_items(duplicates)}. Rename or remove the duplicates."
        )
