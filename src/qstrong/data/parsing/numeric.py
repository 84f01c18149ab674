"""Parsing formatted numbers: decimal commas, thousands separators, accounting negatives and units."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import CURRENCY_SYMBOLS, is_missing_number
from qstrong.data.parsing.text import factorize_texts
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

CURRENCY_PATTERN = rf"(?:[A-Z]{{1,2}}\$|[{CURRENCY_SYMBOLS}])"
UNIT_PATTERN = rf"(?:%|‰|{CURRENCY_PATTERN}|°?[^\W\d_]{{1,8}}(?:/[^\W\d_]+\d?)?|[kcm]?m[23]|ft[23]|°)"
# ISO 4217 codes of widely traded currencies. Any three letters would make a number of an ID such as "INV 123".
_CURRENCY_CODES = "USD|EUR|JPY|GBP|CNY|CHF|AUD|CAD|HKD|SGD|INR|KRW|SEK|NOK|DKK|NZD|MXN|BRL|ZAR|PLN"
_QUANTITY = re.compile(
    rf"(?P<sign>[+-]?)(?P<prefix>{CURRENCY_PATTERN}|{_CURRENCY_CODES}|) ?"
    rf"(?P<digits>[+-]?[.,]?\d(?:[\d.,' ’]*\d)?\.?(?:[eE][+-]?\d+)?)"
    rf" ?(?P<suffix>{UNIT_PATTERN}?)"
)
_MAX_QUANTITY_LENGTH = 399
# NFKC normalization, which turns the unit "m²" into "m2", would turn "10²" into "102".
_SUPERSCRIPT_EXPONENT = re.compile(r"\d[⁰¹²³⁴-⁹]")
# Accounting negatives: "(12)", "$ (12)", "(12)%", "12-" and "12- €". The groups capture everything but the sign.
# "12,-" and "12.-" are excluded: in a price, that dash stands for zero cents.
_ACCOUNTING_NEGATIVE = re.compile(r"([^()]*)\( ?([^()]*\d[^()]*?) ?\)([^()\d]*)|([^-]*\d[^-]*?)(?<![.,]) ?-( \D+)?")
# An integer below a million, if its mark is a thousands separator: "740" or "1.748".
GROUPED_INTEGER = re.compile(r"[+-]?(?:0|[1-9]\d{0,2}(?P<group>[.,]\d{3})?)")
# For each decimal mark: digits, ungrouped or in groups of three (or two, as in India), then the fractional part.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}(?P<separator>[{other_mark}' ’])(\d{{2,3}}(?P=separator))*\d{{3}})"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other_mark in (".,", ",.")
}


class NumberFormat(NamedTuple):
    """A file's decimal mark, and the evidence for it.

    Attributes:
        decimal_mark: "." or ",".
        is_confirmed: Some cells are valid numbers only with this mark. Otherwise the other mark is ambiguous, and is
            not read as a thousands separator.
        is_implied: The mark is the convention of the file format, as the point is for comma-separated files.
    """

    decimal_mark: str = "."
    is_confirmed: bool = False
    is_implied: bool = True


def split_quantity(text: str) -> tuple[str, str] | None:
    """Split "-$1,200" or "($1,200)" into the digits "-1,200" and the unit "$". Return None for other text."""
    if len(text) > _MAX_QUANTITY_LENGTH or _SUPERSCRIPT_EXPONENT.search(text):
        return None
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    match = _QUANTITY.fullmatch(text)
    if not match and (negative := _ACCOUNTING_NEGATIVE.fullmatch(text)) and not re.search(r"\d", negative[1] or ""):
        match = _QUANTITY.fullmatch("-" + "".join(negative.groups("")))
    return match and (match["sign"] + match["digits"], match["prefix"] + match["suffix"])


def is_valid_number(digits: str) -> bool:
    """Return whether `digits` is a number with either decimal mark."""
    return any(pattern.fullmatch(digits) for pattern in _NUMBER_PATTERNS.values())


def has_numeric_dtype(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _parse_float(digits: str, decimal_mark: str) -> float:
    match = _NUMBER_PATTERNS[decimal_mark].fullmatch(digits)
    return float(digits.replace(match["separator"] or " ", "").replace(decimal_mark, ".")) if match else np.nan


def detect_number_format(texts: Iterable[str], implied_mark: str | None) -> NumberFormat:
    """Return the format with the decimal mark that most of `texts` require, else `implied_mark`, else the point."""
    point_margin = 0
    for text in texts:
        if ("." in text or "," in text) and (quantity := split_quantity(text.strip())):
            point_margin += bool(_NUMBER_PATTERNS["."].fullmatch(quantity[0]))
            point_margin -= bool(_NUMBER_PATTERNS[","].fullmatch(quantity[0]))
    if point_margin:
        return NumberFormat("." if point_margin > 0 else ",", is_confirmed=True)
    return NumberFormat(implied_mark or ".", is_implied=implied_mark is not None)


def _has_ambiguous_decimal_mark(numbers: list[str], number_format: NumberFormat) -> bool:
    """Return whether the decimal mark could be a thousands separator in all of a column's unique `numbers`."""
    if not all(map(GROUPED_INTEGER.fullmatch, numbers)):
        return False
    if not (number_format.is_confirmed or number_format.is_implied):
        return True
    # "740" together with "1.748" is evidence against the file's mark. A single such value may be a sentinel like 999.
    three_digit_count = sum(len(number.lstrip("+-")) == 3 for number in numbers)
    return three_digit_count >= (2 if number_format.is_confirmed else 1)


def _reject_cells(column: pd.Series, is_invalid: np.ndarray, problem: str, hint: str) -> None:
    """Raise InvalidDataError for the first cell of `column` where `is_invalid` is true, if there is one."""
    if is_invalid.any():
        index = int(is_invalid.argmax())
        cell = format_items([column.iloc[index]])
        raise InvalidDataError(f"Column {column.name!r} has {problem} in row {column.index[index]} ({cell}). {hint}")


def parse_numbers(column: pd.Series, hint: str, number_format: NumberFormat | None = None) -> tuple[np.ndarray, str]:
    """Return the values of `column`, NaN where missing, and the unit that its cells state ("" for none).

    Percentages become fractions. `hint` ends the message of the InvalidDataError that an invalid cell raises.
    """
    number_format = number_format or NumberFormat()
    file_mark = number_format.decimal_mark
    if has_numeric_dtype(column):
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(float, na_value=np.nan)
        _reject_cells(column, np.isinf(values), "an infinity", hint)
        return values, ""

    # Cells that are already numbers, as most of a workbook's are, do not depend on the number format.
    is_parsed = np.array([type(cell) in (int, float) for cell in column.tolist()], dtype=bool)
    codes, texts = factorize_texts(column.mask(is_parsed) if is_parsed.any() else column)
    is_present = np.array([not is_missing_number(text) for text in texts], dtype=bool)
    digits, units = zip(*[split_quantity(text) or ("x", "") for text in texts], strict=True)
    values_by_mark = {mark: np.array([_parse_float(number, mark) for number in digits]) for mark in _NUMBER_PATTERNS}
    failure_counts = {mark: int(np.isnan(values)[codes].sum()) for mark, values in values_by_mark.items()}
    unique_values = values_by_mark[min(values_by_mark, key=lambda mark: (failure_counts[mark], mark != file_mark))]
    _reject_cells(column, (is_present & np.isnan(unique_values))[codes], "text among its numbers", hint)
    if failure_counts["."] == failure_counts[","]:
        ambiguous_marks = set() if number_format.is_confirmed else {".", ","} - {file_mark}
        if _has_ambiguous_decimal_mark(list(compress(digits, is_present)), number_format):
            ambiguous_marks.add(file_mark)
        ambiguity_hint = (
            "Its mark could be a decimal or a thousands separator. Save the file without thousands separators or, "
            "if it is a decimal mark, append a 0 to this cell."
        )
        is_ambiguous = np.array([not ambiguous_marks.isdisjoint(number) for number in digits])
        _reject_cells(column, is_ambiguous[codes], "an ambiguous number", ambiguity_hint)

    cell_units = np.array(units)[codes]
    has_number = is_present[codes] | (is_parsed & column.notna().to_numpy())
    unit = pd.Series(cell_units[has_number]).mode()[0] if has_number.any() else ""
    _reject_cells(column, has_number & (cell_units != unit), "an inconsistent unit", hint)
    values = unique_values[codes] / (100 if unit == "%" else 1)
    try:
        values[is_parsed] = column[is_parsed].to_numpy(float)
    except OverflowError:
        raise InvalidDataError(f"Column {column.name!r} has an integer beyond the float64 range. {hint}") from None
    _reject_cells(column, np.isinf(values), "an infinity", hint)
    return values, str(unit)
