"""Checks of scalar parameters."""

import math
from numbers import Integral, Real

from qstrong.exceptions import InvalidParameterError


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    if not (isinstance(value, Integral) and int(value) >= minimum):
        raise InvalidParameterError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InvalidParameterError(f"{name} must be a finite number above 0, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidParameterError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
