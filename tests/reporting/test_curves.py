"""Certified-accuracy curves use each row's own settings and weight."""

import numpy as np
import pandas as pd
import pytest

from qstrong.exceptions import InvalidDataError
from qstrong.reporting import AccuracyCurve, read_curves, render_comparison_page

COHEN_LOG = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n0\t3\t3\t0.3\t1\t1\n1\t7\t1\t0.9\t0\t1\n"


def build_table(radius, **columns):
    """Return 10 certificates, of which 9 are correct with `radius`."""
    defaults = {"units": "pixels in [0, 1]", "n": 100_000, "alpha": 0.001, "reach": 1.9, "stopped_early_for": ""}
    return pd.DataFrame({"correct": [True] * 9 + [False], "radius": radius, **defaults, **columns})


def read_curves_from_text(text, directory):
    path = directory / "certificates.csv"
    path.write_text(text, encoding="utf-8", newline="")
    return read_curves(path)


def concatenate_frames(tables):
    return pd.concat(tables).to_csv(index=False)


def concatenate_files(tables):
    return "".join(table.to_csv(index=False) for table in tables)


def concatenate_spreadsheet_files(tables):
    return "".join("\ufeff" + table.to_csv(sep=";", decimal=",", lineterminator="\r\n") for table in tables)


@pytest.mark.parametrize("concatenate", [concatenate_frames, concatenate_files, concatenate_spreadsheet_files])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("settings", "expected_cell", "expected_name"),
    [
        ({"n": 100, "reach": 0.75}, "not certifiable", "[n=100, reach=0.75]"),
        ({"stopped_early_for": "0.0 0.5"}, "not sampled", "[stopped_early_for=0 0.5]"),
        ({"units": "kg"}, "0.0%", "[units=kg]"),
    ],
)
def test_rows_with_different_settings_form_separate_curves(
    settings, expected_cell, expected_name, step, concatenate, tmp_path
):
    tables = [build_table(1.5), build_table(0.6, **settings)][::step]
    first, second = read_curves_from_text(concatenate(tables), tmp_path)[::step]
    assert [
        first.format_accuracy(0.5),
        second.format_accuracy(0.5),
        first.format_accuracy(1.0),
        second.format_accuracy(1.0),
    ] == [*["90.0%"] * 3, expected_cell]
    assert second.name.endswith(expected_name)


def test_files_with_equal_settings_form_one_curve_regardless_of_columns(tmp_path):
    first = build_table(1.5, reach=1.9057283169494759)
    second = build_table(0.6, reach=1.905728317, units="pixels\xa0in [0, 1]", job="j1").iloc[:, ::-1]
    first, second = (table.assign(stopped_early_for="0.0 1.0") for table in (first, second))
    second = second.rename(columns={"stopped_early_for": "Stopped Early For"})
    (curve,) = read_curves_from_text(concatenate_files([first, first[:0], second]), tmp_path)
    assert curve.name == str(tmp_path / "certificates.csv")
    assert curve.compute_accuracy([0, 1]).tolist() == pytest.approx([0.9, 0.45])


def test_log_does_not_inherit_settings_from_other_rows(tmp_path):
    certificates, log = read_curves_from_text(build_table(0.5, reach=0.75).to_csv() + COHEN_LOG + COHEN_LOG, tmp_path)
    assert (certificates.format_accuracy(1.0), log.format_accuracy(1.0), log.format_accuracy(0.2), len(log.radius)) == (
        "not certifiable",
        "0.0%",
        "50.0%",
        4,
    )


def test_from_table_rejects_mixed_settings():
    with pytest.raises(InvalidDataError, match=r"different settings.*n=100\]"):
        AccuracyCurve.from_table("mixed", pd.concat([build_table(1.5), build_table(0.6, n=100)]))


def test_weighted_accuracy_equals_the_weighted_mean(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"correct": rng.random(50) < 0.7, "radius": rng.integers(5, size=50) / 4, "weight": rng.lognormal(0, 2, 50)}
    )
    radii = [0, 0.25, 0.6, 1, 2]
    expected = [np.average(table["correct"] & (table["radius"] >= radius), weights=table["weight"]) for radius in radii]
    for curve in (AccuracyCurve.from_table("table", table), *read_curves_from_text(table.to_csv(), tmp_path)):
        np.testing.assert_allclose(curve.compute_accuracy(radii), expected, atol=1e-12)
    assert "weighted by" in render_comparison_page([curve], radii)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("weight", 0),
        ("weight", -1),
        ("weight", None),
        ("weight", "inf"),
        ("radius", "x"),
        ("correct", 2),
        ("reach", "x"),
        ("stopped_early_for", "x"),
    ],
)
def test_invalid_value_error_names_row_and_column(column, value, tmp_path):
    invalid = build_table(1.5, weight=2).astype(object)
    invalid.loc[2, column] = value
    with pytest.raises(InvalidDataError, match=f"data row 13 has .* for '{column}'"):
        read_curves_from_text(concatenate_files([build_table(1.5), invalid]), tmp_path)


@pytest.mark.parametrize("text", ["", "radius,correct\n", "0.5,True\nradius,correct\n1,True\n"])
def test_file_without_header_or_rows_is_rejected(text, tmp_path):
    with pytest.raises(InvalidDataError, match="'radius' and 'correct'"):
        read_curves_from_text(text, tmp_path)


@pytest.mark.parametrize("content", [b"\xff\xfe", b'radius,correct\n"1,1\n', b"radius,Radius,correct\n1,1,1\n"])
def test_malformed_file_is_rejected(content, tmp_path):
    (tmp_path / "certificates.csv").write_bytes(content)
    with pytest.raises(InvalidDataError, match="Cannot read"):
        read_curves(tmp_path)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": ["a"] * 7 + ["b"] * 3}, 0.7),
        ({"label": ["a"] * 7 + ["b"] * 3, "weight": [1] * 7 + [31] * 3}, 0.93),
        ({"Label": ["None"] * 6 + ["NA"] * 4}, 0.6),
        ({"label": ["a"] * 9 + [None]}, None),
        ({}, None),
    ],
)
def test_majority_baseline_is_weighted_and_requires_all_labels(columns, expected, tmp_path):
    (curve,) = read_curves_from_text(build_table(1.5, **columns).to_csv(index=False), tmp_path)
    assert curve.majority_baseline == pytest.approx(expected)


def build_running_total_log(is_correct, totals=None):
    """Return a log in the format of Carlini et al.'s script, whose `correct` counts the correct rows so far."""
    totals = np.cumsum(is_correct) if totals is None else totals
    rows = enumerate(zip(is_correct, totals, strict=True))
    lines = [f"{index}\t3\t{3 if match else -1}\t{0.5 * match}\t{total}\t0:01:02.5\n" for index, (match, total) in rows]
    return COHEN_LOG.splitlines(keepends=True)[0] + "".join(lines)


@pytest.mark.parametrize(
    ("is_correct", "totals"),
    [
        ([1, 0, 1, 1, 0], None),
        ([0, 1, 0, 0], None),  # Every total is 0 or 1, as in a log of Cohen et al.
        ([0, 1, 0], [7, 8, 8]),
        ([1, 1, 0, 1, 0], [1, 2, 0, 1, 1]),
    ],
)
def test_running_total_is_decoded(is_correct, totals, tmp_path):
    (curve,) = read_curves_from_text(2 * build_running_total_log(is_correct, totals), tmp_path)
    assert curve.is_correct.tolist() == 2 * is_correct


def test_total_that_contradicts_the_predictions_is_rejected(tmp_path):
    with pytest.raises(InvalidDataError, match="running total"):
        read_curves_from_text(build_running_total_log([1, 1, 0], [1, 2, 3]), tmp_path)
