"""The fitted state of a date column, and its calendar features."""

from dataclasses import dataclass

import numpy as np

from qstrong.data.parsing.dates import DAY_FIRST, MONTH_FIRST
from qstrong.data.preprocessing.validation import are_finite_numbers
from qstrong.exceptions import CorruptModelError

_SECONDS_PER_DAY = 86_400
_DAYS_PER_YEAR = 365.2425
# In robust scales. Uniformly spread dates span ±1.6, so a later date is treated like the end of the training period.
_TREND_CLIP_BOUND = 2


@dataclass(frozen=True)
class DateColumn:
    """A column of dates. No feature of it is perturbed, so a radius does not cover it.

    Its features are the scaled date, the sine and cosine of the time of year, the one-hot weekday and, if
    `has_time_of_day`, the sine and cosine of the time of day. A missing date is all zeros.

    Attributes:
        center: The median, in days since 1970.
        scale: The robust scale, in days.
        order: `DAY_FIRST` or `MONTH_FIRST` if the training cells depended on it, else "".
    """

    name: str
    center: float
    scale: float
    has_time_of_day: bool
    order: str

    def __post_init__(self) -> None:
        has_valid_types = isinstance(self.name, str) and isinstance(self.has_time_of_day, bool)
        has_valid_scale = are_finite_numbers(self.center, self.scale) and self.scale > 0
        if not (has_valid_types and has_valid_scale and self.order in ("", DAY_FIRST, MONTH_FIRST)):
            raise CorruptModelError("a date column has an invalid field")

    @property
    def feature_count(self) -> int:
        return 12 if self.has_time_of_day else 10

    def encode_days(self, days: np.ndarray) -> np.ndarray:
        """Return the (N, `feature_count`) features of the result of `convert_to_days`."""
        trend = np.clip((days - self.center) / self.scale, -_TREND_CLIP_BOUND, _TREND_CLIP_BOUND)
        angles = 2 * np.pi * np.column_stack([days / _DAYS_PER_YEAR, *[days % 1] * self.has_time_of_day])
        weekdays = np.floor(days)[:, None] % 7 == np.arange(7)
        return np.nan_to_num(np.column_stack([trend, np.sin(angles), np.cos(angles), weekdays]))


def convert_to_days(dates: np.ndarray) -> np.ndarray:
    """Return datetime64[s] values as fractional days since 1970, with NaN for NaT."""
    return np.where(np.isnat(dates), np.nan, dates.astype(np.int64) / _SECONDS_PER_DAY)
