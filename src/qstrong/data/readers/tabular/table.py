"""The table of unparsed cells that each tabular file reader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.column_names import check_unique_column_names
from qstrong.data.parsing.numeric import NumberFormat, parse_numbers
from qstrong.data.parsing.text import format_cell
from qstrong.exceptions import InvalidDataError

# The sentinel for a workbook cell whose formula has no saved value.
UNCACHED_FORMULA = "=(no saved value)"


@dataclass(frozen=True)
class Table:
    """Named columns of cells, indexed by the row numbers that a spreadsheet shows.

    Attributes:
        units: By column name, a unit that is stated outside the cells: in a row of units or in an Excel number format.
        errors: By column name, the message to raise if that column is used.
        sum_row: The last row's number, if it was kept although its values are the sums of the rows above.
    """

    cells: pd.DataFrame
    number_format: NumberFormat
    notes: tuple[str, ...] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)
    sum_row: int | None = None

    def get_column(self, name: str) -> pd.Series:
        if name in self.errors:
            raise InvalidDataError(self.errors[name])
        return self.cells[name]

    def parse_numeric_column(self, name: str, hint: str) -> tuple[np.ndarray, str]:
        """Return the float64 values of the column `name` and their unit. `hint` ends the error for an invalid cell."""
        values, unit = parse_numbers(self.get_column(name), hint, self.number_format)
        return values.astype(float, copy=False), unit or self.units.get(name, "")

    def describe_layout(self) -> list[str]:
        """Return the reader's notes, and a note on `sum_row` if it is set."""
        if self.sum_row is None:
            return list(self.notes)
        return [*self.notes, f"Read row {self.sum_row} as data, although it holds the sums of the rows above."]


def build_empty_table_error(path: Path) -> InvalidDataError:
    return InvalidDataError(f"{path} has no data rows. A table needs column names and at least one row below them.")


def parse_column_names(path: Path, header: Sequence[Any]) -> list[str]:
    names = [format_cell(cell) or f"Unnamed: {index}" for index, cell in enumerate(header)]
    check_unique_column_names(names, path)
    return names
