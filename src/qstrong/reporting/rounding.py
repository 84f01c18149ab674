"""Displaying a certified radius. Rounding it up would state a false certificate."""

from decimal import Decimal

from qstrong.utils.rounding import round_down


def round_radius_down(radius: float | Decimal) -> Decimal:
    """Return `radius` rounded down to three significant digits."""
    return round_down(radius, 3)


def format_radius(radius: float | Decimal) -> str:
    """Return `radius` rounded down to three significant digits, in fixed-point notation."""
    return f"{round_radius_down(radius):,f}"
