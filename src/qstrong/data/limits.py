"""Size limits on input data. docs/data.md lists the same values."""

from qstrong.exceptions import InvalidDataError

LIMITS = {
    "rows": 10_000_000,
    "columns": 20_000,
    "cells": 500_000_000,
    "cells including zeros": 100_000_000,
    "classes": 1_000,
    "pixels per image": 1024 * 1024,
    "bytes": 8_000_000_000,
    "bytes of Excel": 200_000_000,
}


def check_limit(quantity: str, count: int, source: object) -> None:
    """Raise InvalidDataError, naming `source`, if `count` exceeds `LIMITS[quantity]`."""
    if count > LIMITS[quantity]:
        raise InvalidDataError(
            f"{source} has {count:,} {quantity}, and the limit is {LIMITS[quantity]:,}. Use fewer {quantity}."
        )


def check_table_size(row_count: int, column_count: int, source: object) -> None:
    check_limit("rows", row_count, source)
    check_limit("columns", column_count, source)
    check_limit("cells", row_count * column_count, source)
