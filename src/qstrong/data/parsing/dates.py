"""Parsing cells as dates, with an optional time of day."""

import re
from datetime import date

import numpy as np
import pandas as pd

from qstrong.data.parsing.missing_values import is_missing_number
from qstrong.data.parsing.text import factorize_texts, format_cell
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

DAY_FIRST, MONTH_FIRST = "day first", "month first"
_SAMPLE_SIZE = 100
_DATE_TIME = re.compile(
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?"
    # With fewer digits it could be a version number.
    r"|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    r"|\d\d?[-/. ][a-z]{3,9}[-/. ]\d\d(?:\d\d)?|[a-z]{3,9} \d\d?,? \d{4})"
    r"(?:(?:,? |T)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:\.\d+)?)?"
    r"(?: ?(?P<meridiem>[ap]m))?(?: ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?))?)?",
    re.IGNORECASE | re.ASCII,
)
# These formats apply after each separator has been replaced with a space.
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y")
_FORMATS_BY_ORDER = {DAY_FIRST: ("%d %m %Y", "%d %m %y"), MONTH_FIRST: ("%m %d %Y", "%m %d %y")}
_HINT = "Write the dates as YYYY-MM-DD."


def is_date_column(column: pd.Series) -> bool:
    """Return whether `column` has a datetime dtype, or over 80% of a sample of its cells have the form of a date."""
    if column.dtype.kind not in "OU" or column.dtype == "category":
        return column.dtype.kind == "M"
    cells = column.dropna()
    sample = cells.iloc[:: max(1, len(cells) // _SAMPLE_SIZE)].tolist()
    texts = [format_cell(cell) if isinstance(cell, str | date) else "other" for cell in sample]
    matches = [bool(_DATE_TIME.fullmatch(text)) for text in texts if not is_missing_number(text)]
    return sum(matches) > 0.8 * len(matches)


def _parse_days(texts: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    """Return each of `texts` in the first of `formats` that fits it, or NaT."""
    days = pd.Series(pd.NaT, texts.index, "datetime64[s]")
    for date_format in formats:
        days = days.fillna(pd.to_datetime(texts[days.isna()], format=date_format, errors="coerce").dt.as_unit("s"))
    return days


def _parse_times(parts: pd.DataFrame) -> np.ndarray:
    hours, minutes, seconds = parts[["hour", "minute", "second"]].fillna("0").astype(int).to_numpy().T
    hours = np.where(parts["meridiem"].isna(), hours, hours % 12 + 12 * (parts["meridiem"].str.lower() == "pm"))
    return (3600 * hours + 60 * minutes + seconds).astype("timedelta64[s]")


def parse_dates(column: pd.Series, order: str = "", *, infer_order: bool = True) -> tuple[np.ndarray, str]:
    """Return `column` as datetime64[s] in local time, with NaT where missing, and the order of day and month.

    Args:
        column: Datetimes or text.
        order: `DAY_FIRST` or `MONTH_FIRST`, for cells such as "01/02/2024". If it is "", the column must have a cell
            that only one order fits. The returned order is "" if no cell depends on it.
        infer_order: If false, a cell is parsed without regard to the others, so without `order` it must fit only one.

    Raises:
        InvalidDataError: A cell is not a date, or the order is ambiguous.
    """
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column).tz_localize(None).to_numpy("datetime64[s]"), order
    codes, texts = factorize_texts(column)
    parts = pd.Series(texts, dtype=object).str.extract(f"^{_DATE_TIME.pattern}$", _DATE_TIME.flags)
    day_codes, day_texts = pd.factorize(parts["date"].fillna(""))
    spaced_texts = pd.Series(day_texts, dtype=object).str.replace(r"\W+", " ", regex=True)
    days = _parse_days(spaced_texts, _UNAMBIGUOUS_FORMATS)
    is_ordered = day_texts.str.fullmatch(r"\d\d?\D\d\d?\D\d+")

    def reject_cell(is_invalid: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            index = int(is_invalid[codes].argmax())
            cell = format_items([texts[codes[index]]])
            raise InvalidDataError(
                f"Column {column.name!r} has {cell} in row {column.index[index]}, {problem}. {_HINT}"
            )

    if is_ordered.any():
        candidates = {
            name: _parse_days(spaced_texts[is_ordered], formats) for name, formats in _FORMATS_BY_ORDER.items()
        }
        if not order and not infer_order:
            day_first, month_first = candidates[DAY_FIRST], candidates[MONTH_FIRST]
            is_ambiguous = day_first.notna() & month_first.notna() & (day_first != month_first)
            is_ambiguous = is_ambiguous.reindex(spaced_texts.index, fill_value=False).to_numpy()
            reject_cell(is_ambiguous[day_codes], "in which the day or the month could be first")
            candidates[order] = day_first.fillna(month_first)
        elif not order:
            day_first_margin = candidates[DAY_FIRST].count() - candidates[MONTH_FIRST].count()
            # No common locale writes the month first with periods.
            if not day_first_margin and not day_texts[is_ordered].str.contains(".", regex=False).all():
                reject_cell(is_ordered[day_codes], "in which the day or the month could be first")
            order = DAY_FIRST if day_first_margin >= 0 else MONTH_FIRST
        days[is_ordered] = candidates[order]
    values = days.to_numpy()[day_codes] + _parse_times(parts)
    is_invalid = np.isnat(values)
    is_invalid[is_invalid] = [not is_missing_number(texts[index]) for index in np.flatnonzero(is_invalid)]
    reject_cell(is_invalid, f"which is not a date with the {order}" if order else "which is not a date")
    return values[codes], order
