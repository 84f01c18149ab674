"""Recognizing a command's earlier output by its content, including the output of older releases."""

import csv
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy from PIL import Image

from qstrong.config import FEATURE_BOUND_SUFFIX
lazy from qstrong.smoothing.jobs.cohen_log import COHEN_LOG_COLUMNS

type Recognizer = Callable[[Path], bool]

RUN_FORMAT = "qstrong-run"
REPRODUCTION_FORMAT = "qstrong-reproduction"
RUN_TITLE_PREFIX = "Q-STRONG on "
EVALUATION_TITLE_PREFIX = "Robustness evaluation on "
REVIEW_TITLE_PREFIX = "Label review of "
# These precede a name from the user's data in a heading, so that it cannot collide with another heading.
INPUT_COLUMN_PREFIX = "input."
PROBABILITY_COLUMN_PREFIX = "probability."
_MAX_HEADER_LENGTH = 1 << 20
_CERTIFICATE_COLUMNS = "prediction,radius,abstained,sigma,samples,units,n,alpha,reach,stopped_early_for"
# Columns that depend on the model, the data or the release.
_OPTIONAL_CERTIFICATE_COLUMNS = (
    f"label|correct|device_noise|held_fixed|file_radius|resized_from|weight|.*{re.escape(FEATURE_BOUND_SUFFIX)}"
)
_HTML_MARKERS = (
    '<meta name="generator" content="qstrong">',
    # Pages of release 0.1 have no generator tag.
    ".guarantee { background: #f2f6fc; border-left: 4px solid #1f77b4; padding: .3rem 1.2rem; }",
)


def create_csv_recognizer(columns: str, optional_pattern: str | None = None) -> Recognizer:
    """Match a header of exactly the comma-separated `columns`, plus any that match `optional_pattern`."""
    return lambda path: _has_columns(_read_header(path), columns, optional_pattern)


def _has_columns(header: list[str], columns: str, optional_pattern: str | None) -> bool:
    required = [name for name in header if not optional_pattern or not re.fullmatch(optional_pattern, name, re.S)]
    return required == columns.split(",")


def _read_header(path: Path, delimiter: str = ",") -> list[str]:
    try:
        return next(csv.reader(_read_prefix(path).splitlines(keepends=True), delimiter=delimiter), [])
    except csv.Error:
        return []


def _create_page_recognizer(*title_prefixes: str) -> Recognizer:
    """Match a page that qstrong generated, whose title starts with one of `title_prefixes`."""

    def has_marker(path: Path) -> bool:
        head = _read_prefix(path).partition("</head>")[0]
        has_title = any(f"<title>{prefix}" in head for prefix in title_prefixes)
        return has_title and any(marker in head for marker in _HTML_MARKERS)

    return has_marker


is_prediction_table = create_csv_recognizer(
    "row,prediction,probability", f"resized_from|{re.escape(PROBABILITY_COLUMN_PREFIX)}.*"
)
is_label_issue_table = create_csv_recognizer(
    "row,is_issue,score,given,suggested", f"is_checked|is_verified|split|{re.escape(INPUT_COLUMN_PREFIX)}.*"
)
is_dimension_table = create_csv_recognizer("row,dimension")
is_run_certificate_table = create_csv_recognizer(f"row,{_CERTIFICATE_COLUMNS}", _OPTIONAL_CERTIFICATE_COLUMNS)
is_run_page = _create_page_recognizer(RUN_TITLE_PREFIX)
is_review_page = _create_page_recognizer(REVIEW_TITLE_PREFIX)
is_comparison_page = _create_page_recognizer("Certified accuracy<")
# The second prefix is that of release 0.1.
is_evaluation_page = _create_page_recognizer(EVALUATION_TITLE_PREFIX, "Trials on ")
is_reproduction_page = _create_page_recognizer("Reproducing ")


def is_job_certificate_header(header: list[str]) -> bool:
    return _has_columns(header, f"row,{_CERTIFICATE_COLUMNS},job", _OPTIONAL_CERTIFICATE_COLUMNS)


def is_job_certificate_table(path: Path) -> bool:
    return is_job_certificate_header(_read_header(path))


def is_certificate_log(path: Path) -> bool:
    """Match the CSV file of a certification job, or a log with the columns of Cohen et al.'s script."""
    return is_job_certificate_table(path) or tuple(_read_header(path, "\t")) == COHEN_LOG_COLUMNS


def is_run_settings(path: Path) -> bool:
    settings = read_json_object(path)
    # Release 0.1 wrote no `format` field.
    has_legacy_keys = {"data", "target", "label_noise", "schedule", "qstrong", "torch"} <= settings.keys()
    return settings["format"] == RUN_FORMAT if "format" in settings else has_legacy_keys


def is_run_curve(path: Path) -> bool:
    """Match a Matplotlib PNG at the resolution of `encode_png`, beside a run's settings or page."""
    page_path = path.with_name("report.html")
    if not (is_run_settings(path.with_name("settings.json")) or (page_path.is_file() and is_run_page(page_path))):
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return "Matplotlib" in image.info.get("Software", "") and round(image.info.get("dpi", [0])[0]) == 130
    except OSError, Image.DecompressionBombError:
        return False


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file `path`, or an empty dictionary if there is none."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else None
    except RecursionError, ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _read_prefix(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return file.read(_MAX_HEADER_LENGTH)
