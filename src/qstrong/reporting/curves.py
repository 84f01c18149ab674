"""Certified-accuracy curves, from a table of certificates or a log of Cohen et al.'s or Carlini et al.'s script."""

import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from qstrong.exceptions import InputNotFoundError, InvalidDataError
from qstrong.smoothing.certified_accuracy import compute_certified_accuracy
from qstrong.smoothing.jobs.cohen_log import read_target_radii

_MISSING_COLUMNS_MESSAGE = (
    "it must start with a header that has 'radius' and 'correct', followed by rows; certify labeled data"
)
_BOOLEAN_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Rows form one curve only if they agree in all of these columns.
_SETTING_COLUMNS = ["units", "n", "alpha", "reach", "stopped_early_for", "device_noise"]
# Matches before each line that has the fields `radius` and `correct`: a header, which `cat` repeats for every file.
_HEADER_PATTERN = re.compile(
    "^" + "".join(rf'(?=(?:.*[,;\t|])?[ "]*{name}[ "]*(?:[,;\t|]|$))' for name in ("radius", "correct")),
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class AccuracyCurve:
    """Certified accuracy as a function of the radius, for inputs that were certified with the same settings.

    Attributes:
        radius: each input's certified radius, in `units`.
        is_correct: whether each input's prediction equals its label.
        target_radii: the radii that sampling stopped early for, which are the only ones with an accuracy, or None.
        max_radius: the maximum certifiable radius of the settings.
        weights: each input's inverse sampling probability, or None if all inputs have the same weight.
        majority_baseline: the weighted fraction of the most frequent label, or None if any label is unknown. A
            constant classifier has this certified accuracy at every radius up to `max_radius`.
    """

    name: str
    radius: np.ndarray
    is_correct: np.ndarray
    units: str = "the input's own units"
    target_radii: tuple[float, ...] | None = None
    max_radius: float = np.inf
    weights: np.ndarray | None = None
    majority_baseline: float | None = None

    @classmethod
    def from_table(cls, name: str, table: pd.DataFrame) -> AccuracyCurve:
        """Build a curve from `correct`, `radius` and the optional columns `label`, `weight` and `_SETTING_COLUMNS`."""
        curves = _build_curves(name, _parse_table(table))
        if len(curves) > 1:
            raise InvalidDataError(f"The rows have different settings: {'; '.join(curve.name for curve in curves)}")
        return curves[0]

    @property
    def largest_correct_radius(self) -> float:
        """The largest radius of a correct prediction, or 0 if there is none."""
        return float(self.radius[self.is_correct].max(initial=0))

    def compute_accuracy(self, radii: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the weighted fraction of inputs that are correct and certified at each of `radii`."""
        return compute_certified_accuracy(self.radius, self.is_correct, radii, self.weights)

    def describe_unknown_accuracy(self, radius: float) -> str | None:
        """Return the reason why the certified accuracy at `radius` is unknown, or None if it is known."""
        if radius > self.max_radius:
            return "not certifiable"
        if self.target_radii is not None and not np.isclose(radius, self.target_radii).any():
            return "not sampled"
        return None

    def format_accuracy(self, radius: float) -> str:
        """Return the certified accuracy at `radius` as a percentage, or the reason why it is unknown."""
        return self.describe_unknown_accuracy(radius) or f"{self.compute_accuracy([radius])[0]:.1%}"


def read_curves(path: Path, name: str | None = None) -> list[AccuracyCurve]:
    """Read a CSV file of certificates, a run's directory or a tab-separated log, as one curve per setting.

    The file may be a concatenation of several, each with its own header. `name` defaults to `path`.
    """
    file_path = path / "certificates.csv" if path.is_dir() else path
    if not file_path.is_file():
        raise InputNotFoundError(
            f"There is no file {file_path}. Give certificates, a run's directory, or a certification log."
        )
    try:
        # Each concatenated file may start with a byte order mark.
        text = file_path.read_text(encoding="utf-8").replace("\ufeff", "")
        preamble, *sections = _HEADER_PATTERN.split(text)
        tables = [_add_target_radii(table, file_path) for table in map(_read_section, sections) if len(table)]
        if not tables or preamble.strip(",;\t \n"):
            raise InvalidDataError(_MISSING_COLUMNS_MESSAGE)
        row_offsets = itertools.accumulate(map(len, tables[:-1]), initial=0)
        parsed_tables = [_parse_table(table, offset) for table, offset in zip(tables, row_offsets, strict=True)]
    except (InvalidDataError, UnicodeDecodeError, pd.errors.ParserError) as error:
        raise InvalidDataError(f"Cannot read {file_path} as certificates: {str(error).strip()}.") from error
    return _build_curves(name or str(path), pd.concat(parsed_tables))


def build_accuracy_table(curves: Sequence[AccuracyCurve], radii: Sequence[float]) -> pd.DataFrame:
    """Return the certified accuracy as text, with one row per radius and one column per curve."""
    cells = [[f"{radius:g}", *(curve.format_accuracy(radius) for curve in curves)] for radius in radii]
    return pd.DataFrame(cells, columns=["radius", *(curve.name for curve in curves)])


def _normalize_column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def _read_section(text: str) -> pd.DataFrame:
    """Read a header and its rows as text. In a semicolon-separated file, a comma in a number is the decimal mark."""
    delimiter = max(",;\t|", key=text.partition("\n")[0].count)
    csv_options = {"sep": delimiter, "dtype": str, "index_col": False, "skipinitialspace": True}
    table = pd.read_csv(io.StringIO(text), **csv_options).dropna(how="all")
    for name in table.columns:
        # pandas reads "NA" and "None" as missing values, and both are valid class names.
        if _normalize_column_name(name) == "label" and table[name].isna().any():
            table[name] = pd.read_csv(io.StringIO(text), **csv_options, na_filter=False)[name]
    return table.replace(r"^\s*(\d+),(\d+(?:[eE][-+]?\d+)?)\s*$", r"\1.\2", regex=True) if delimiter == ";" else table


def _add_target_radii(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Add `stopped_early_for` to a .tsv log of `certify`, which has no column for it."""
    target_radii = read_target_radii(path, table)
    return table.assign(stopped_early_for=" ".join(map(repr, target_radii))) if target_radii else table


def _decode_running_total(totals: pd.Series, labels: pd.Series, predictions: pd.Series) -> pd.Series | None:
    """Return whether each prediction equals its label, if `totals` counts those rows as in Carlini et al.'s logs.

    The count may restart, as in the logs of several jobs, and may start above 1 if the first rows were removed.
    """
    if totals.isna().any() or labels.isna().any() or predictions.isna().any():
        return None
    is_correct = labels == predictions
    previous_totals = totals.shift(fill_value=totals.iloc[0] - is_correct.iloc[0] if totals.iloc[0] > 1 else 0)
    return is_correct if ((totals == previous_totals + is_correct) | (totals == is_correct)).all() else None


def _parse_table(table: pd.DataFrame, row_offset: int = 0) -> pd.DataFrame:
    """Return the columns `radius`, `correct`, `label`, `weight` and `_SETTING_COLUMNS`, validated and with defaults.

    `row_offset` is the number of data rows that precede `table` in its file, for error messages.
    """
    table = table.rename(columns=_normalize_column_name)
    if table.empty or not {"correct", "radius"} <= set(table):
        raise InvalidDataError(_MISSING_COLUMNS_MESSAGE)

    def get_text(column: str) -> pd.Series:
        values = table.get(column, pd.Series("", table.index))
        if isinstance(values, pd.DataFrame):
            raise InvalidDataError(f"it has more than one column named '{column}'")
        return values.astype(str).fillna("").str.split().str.join(" ")

    def check_column(column: str, is_valid: pd.Series, expected: str) -> None:
        if not is_valid.all():
            index = int(is_valid.argmin())
            actual = get_text(column).iloc[index]
            raise InvalidDataError(
                f"data row {row_offset + index + 1} has {actual!r} for '{column}', which must be {expected}"
            )

    def get_numbers(column: str) -> pd.Series:
        return pd.to_numeric(get_text(column), errors="coerce")

    numbers = pd.DataFrame({name: get_numbers(name) for name in ("radius", "weight", "n", "alpha", "reach")})
    is_correct = _decode_running_total(*map(get_numbers, ("correct", "label", "predict")))
    if is_correct is None:
        is_correct = get_text("correct").str.lower().map(_BOOLEAN_VALUES)
    target_radii = get_text("stopped_early_for").map(_parse_target_radii)
    check_column(
        "correct",
        is_correct.notna(),
        "1, 0, True or False, or in every row a running total of the rows whose 'predict' equals 'label'",
    )
    check_column("radius", numbers["radius"].between(0, np.inf, "left"), "a number of at least 0, such as 0.25")
    check_column("reach", numbers["reach"].notna() | (get_text("reach") == ""), "a number such as 1.9")
    check_column("stopped_early_for", target_radii.notna(), "empty, or numbers separated by spaces")
    if "weight" in table:
        check_column("weight", numbers["weight"].between(0, np.inf, "neither"), "a positive number such as 2.5")
    return numbers.fillna({"weight": 1, "reach": np.inf}).assign(
        correct=is_correct.astype(bool),
        label=get_text("label"),
        units=get_text("units").replace("", AccuracyCurve.units),
        stopped_early_for=target_radii,
        device_noise=get_text("device_noise").replace("", "none"),
    )


def _parse_target_radii(text: str) -> tuple[float, ...] | None:
    """Return the space-separated numbers in `text`, or None if it holds anything else."""
    try:
        return tuple(map(float, text.split()))
    except ValueError:
        return None


def _build_curves(name: str, table: pd.DataFrame) -> list[AccuracyCurve]:
    """Return a curve for each combination of `_SETTING_COLUMNS` in `table`, named by the settings that differ."""
    setting_texts = pd.DataFrame({column: table[column].map(_format_setting) for column in _SETTING_COLUMNS})
    varying_columns = [column for column in _SETTING_COLUMNS if setting_texts[column].nunique() > 1]
    curves = []
    for key, group in table.groupby([setting_texts[column].to_numpy() for column in _SETTING_COLUMNS], sort=False):
        settings = dict(zip(_SETTING_COLUMNS, key, strict=True))
        suffix = ", ".join(f"{column}={settings[column]}" for column in varying_columns)
        first_row = group.iloc[0]
        curves.append(
            AccuracyCurve(
                name=f"{name} [{suffix}]" if suffix else name,
                radius=group["radius"].to_numpy(float),
                is_correct=group["correct"].to_numpy(bool),
                units=first_row["units"],
                target_radii=first_row["stopped_early_for"] or None,
                max_radius=float(first_row["reach"]),
                weights=group["weight"].to_numpy(float) if group["weight"].nunique() > 1 else None,
                majority_baseline=_compute_majority_baseline(group["label"], group["weight"]),
            )
        )
    return curves


def _compute_majority_baseline(labels: pd.Series, weights: pd.Series) -> float | None:
    if (labels == "").any():
        return None
    return float(weights.groupby(labels.to_numpy()).sum().max() / weights.sum())


def _format_setting(value: str | float | tuple[float, ...]) -> str:
    """Format numbers to 7 significant digits, so that a file saved again by a spreadsheet keeps its settings."""
    if isinstance(value, tuple):
        return " ".join(map(_format_setting, value)) or "none"
    if isinstance(value, str):
        return value
    return f"{value:.7g}" if np.isfinite(value) else "unknown"
