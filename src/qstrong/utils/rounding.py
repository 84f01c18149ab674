"""Directed rounding, for values that must remain lower bounds."""

from decimal import ROUND_FLOOR, Context, Decimal


def round_down(value: float | Decimal, digit_count: int) -> Decimal:
    """Return the exact `value` rounded toward −∞, to `digit_count` significant digits."""
    exact_value = value if isinstance(value, Decimal) else Decimal(float(value))
    return Context(digit_count, ROUND_FLOOR).create_decimal(exact_value).normalize()
