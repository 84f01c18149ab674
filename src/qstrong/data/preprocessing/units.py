"""The units of numeric columns: how a frame carries them, and whether an input's unit matches the model's.

The unit of a date column is the order of day and month in its file.
"""

import numpy as np
import pandas as pd

from qstrong.data.preprocessing.columns import NumericColumn
from qstrong.exceptions import InvalidDataError

# A unit that is displayed as a percent sign but, unlike "%", leaves the stored value on the scale 0 to 100.
PERCENTAGE_POINTS = "percentage points"
_ATTRS_KEY = "qstrong_units"
# Distance from the training median, in robust scales, beyond which a column of fractions is checked for percentages.
_OUTLIER_SCALE_RATIO = 10


def get_frame_units(frame: pd.DataFrame) -> dict[str, str]:
    """Return the units, by column name, that `set_frame_units` stored. pandas keeps them through slices and copies."""
    return frame.attrs.get(_ATTRS_KEY, {})


def set_frame_units(frame: pd.DataFrame, units: dict[str, str]) -> pd.DataFrame:
    """Store the non-empty `units` in `frame.attrs`, and return `frame`."""
    if units := {name: unit for name, unit in units.items() if unit}:
        frame.attrs[_ATTRS_KEY] = units
    return frame


def check_written_unit(column: NumericColumn, values: np.ndarray, unit: str) -> None:
    """Raise unless `values`, read from a file or from text cells in `unit`, are in the unit of `column`."""
    if column.unit is None or unit == column.unit or np.isnan(values).all():
        return
    if unit and column.unit:
        raise InvalidDataError(
            f"Column {column.name!r} is in {unit!r}, but the model was trained on values in {column.unit!r}. "
            f"Convert the values to {column.unit!r}."
        )
    if unit:
        raise InvalidDataError(
            f"Column {column.name!r} is in {unit!r}, but the model was trained on values with no unit. "
            "Pass plain numbers on the scale of the training data, and remove the unit."
        )
    if column.unit == "%" and np.nan_to_num(values).any():
        raise InvalidDataError(
            f"Column {column.name!r} has no unit, but the model was trained on values in '%', and 12% could be "
            "written as 12 or as 0.12. Write the values with a percent sign."
        )


def check_numeric_unit(column: NumericColumn, values: np.ndarray, unit: str) -> None:
    """Raise if the numeric `values` of a frame or array are not in the unit of `column`. `unit` is from `attrs`."""
    if unit and column.unit and unit != column.unit:
        raise InvalidDataError(
            f"Column {column.name!r} was read in {unit!r}, but the model was trained on values in {column.unit!r}. "
            f"Convert the values to {column.unit!r}, and delete X.attrs[{_ATTRS_KEY!r}][{column.name!r}]."
        )
    if column.unit == "%" and not unit and len(nonzero := values[np.abs(values) > 0]):
        median, tolerance = float(np.median(nonzero)), _OUTLIER_SCALE_RATIO * column.robust_scale
        if abs(median) > 1 and abs(median / 100 - column.center) <= tolerance < abs(median - column.center):
            raise InvalidDataError(
                f"Column {column.name!r} has values near {median:g}, but the model was trained on values in '%', "
                "which it takes as fractions. Pass 12% as 0.12, or as the text '12%'."
            )
