import tracemalloc
import zipfile

import pytest
from openpyxl import Workbook

from qstrong.data import fit_encoding, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
)

ROWS = [["y", "a", "b"], ["u", 0.12, 1], ["v", 0.45, 2], ["u", 0.3, 4]]


@pytest.fixture
def write_workbook(tmp_path):
    def write_cells(cells=(), formats=(), merged_range=None, xml_replacement=None):
        book, path = Workbook(), tmp_path / "table.xlsx"
        for row in ROWS:
            book.active.append(row)
        for (row, column), value in dict(cells).items():
            book.active.cell(row, column, value)
        for row, number_format in enumerate(formats, start=2):
            book.active.cell(row, 2).number_format = number_format
        if merged_range:
            book.active.merge_cells(merged_range)
        book.save(path)
        if xml_replacement:
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name).replace(b" />", b"/>") for name in archive.namelist()}
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in members.items():
                    archive.writestr(name, content.replace(*xml_replacement))
        return path

    return write_cells


@pytest.mark.parametrize("xml_replacement", [None, (b"<v/>", b"<v>0</v>")], ids=["no value", "placeholder 0"])
@pytest.mark.parametrize("rows", [(2, 3, 4), (3,)])
def test_uncached_formulas_are_rejected_where_used(write_workbook, rows, xml_replacement):
    preprocessor = fit_encoding(load_training_data(write_workbook(), target="y").x)
    path = write_workbook({(row, 3): "=B2*2" for row in rows}, xml_replacement=xml_replacement)
    message = f"'b' .* formulas with no saved values, first in row {rows[0]}"
    with pytest.raises(InvalidDataError, match=message):
        load_training_data(path, target="y")
    with pytest.raises(InvalidDataError, match=message):
        load_inputs(path, preprocessor)
    assert list(load_training_data(path, target="y", drop=["b"]).x) == ["a"]


def test_cached_formulas_are_read(write_workbook):
    path = write_workbook({(3, 3): "=B2*2"}, xml_replacement=(b"<v/>", b"<v>7</v>"))
    assert load_training_data(path, target="y").x["b"].tolist() == [1, 7, 4]
    path = write_workbook({(3, 3): '=""'}, xml_replacement=(b'r="C3"', b'r="C3" t="str"'))
    assert load_training_data(path, target="y").x["b"].isna().tolist() == [False, True, False]


def test_total_row_of_uncached_formulas_is_skipped(write_workbook):
    dataset = load_training_data(write_workbook({(5, 1): "Total", (5, 3): "=SUM(C2:C4)"}), target="y")
    assert dataset.x["b"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("number_format", "unit"),
    [
        ("0.00", ""),
        ("#,##0_);[Red](#,##0)", ""),
        ("0.0%", "%"),
        ('0"%"', "percentage points"),
        ('0.0 "kg"', "kg"),
        (r"#,##0.00\ [$€-407]", "€"),
        ('_("$"* #,##0.00_)', "$"),
    ],
)
def test_number_format_gives_the_unit(write_workbook, number_format, unit):
    dataset = load_training_data(write_workbook(formats=[number_format] * 3), target="y")
    assert dataset.x["a"].tolist() == [0.12, 0.45, 0.3]
    assert fit_encoding(dataset.x).columns[0].unit == unit


def test_percent_format_matches_percent_text(write_workbook, write_table):
    preprocessor = fit_encoding(load_training_data(write_workbook(formats=["0%"] * 3), target="y").x)
    assert load_inputs(write_table("a,b", "12%,1"), preprocessor).x["a"].tolist() == [0.12]
    with pytest.raises(InvalidDataError, match=r"no unit.*in '%'"):
        load_inputs(write_workbook(), preprocessor)
    with pytest.raises(InvalidDataError, match="different units: % in row 2 and none in row 4"):
        load_inputs(write_workbook(formats=["0%"] * 2), preprocessor)


def test_merged_cells_repeat_their_value(write_workbook):
    assert load_training_data(write_workbook(merged_range="C2:C3"), target="y").x["b"].tolist() == [1, 1, 4]


def test_distant_cells_take_little_memory(write_workbook):
    tracemalloc.start()
    try:
        assert len(load_training_data(write_workbook({(20_000, 16_384): " "}), target="y")) == 3
        with pytest.raises(InvalidDataError, match="Cell XFD1048576 "):
            load_training_data(write_workbook({(1_048_576, 16_384): "x"}), target="y")
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


def test_large_sparse_sheet_is_rejected(write_workbook):
    cells = {(1, index): f"c{index}" for index in range(4, 2500)} | {(index, 1): "u" for index in range(5, 2500)}
    with pytest.raises(InvalidDataError, match="spans 2,498 rows and 2,499 columns"):
        load_training_data(write_workbook(cells), target="y")
