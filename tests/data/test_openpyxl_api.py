"""The private openpyxl API that the Excel reader uses. A failure here means that openpyxl has changed it."""

import inspect
from datetime import datetime, timedelta

import pytest
from openpyxl import Workbook, load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

VALUES = ["text", 0.5, datetime(2024, 1, 2), timedelta(hours=3), "=B1*2", "#N/A"]


@pytest.fixture
def worksheet(tmp_path):
    book = Workbook()
    book.active.append(VALUES)
    book.active["B1"].number_format = "0%"
    book.active["Z9"] = 1
    book.active.merge_cells("A1:A2")
    book.save(tmp_path / "book.xlsx")
    with (tmp_path / "book.xlsx").open("rb") as file:
        yield load_workbook(file, read_only=True, data_only=True).active


def test_parser_parameter_order():
    expected = ["src", "shared_strings", "data_only", "epoch", "date_formats", "timedelta_formats"]
    assert list(inspect.signature(WorkSheetParser).parameters)[:6] == expected


def test_parser_yields_unpadded_cells_through_parse_cell(worksheet):
    elements = {}

    class RecordingParser(WorkSheetParser):
        def parse_cell(self, element):
            elements[element.get("r")] = (element.find(FORMULA_TAG) is not None, element.find(VALUE_TAG) is not None)
            return super().parse_cell(element)

    book = worksheet.parent
    with worksheet._get_source() as source:
        parser = RecordingParser(
            source, worksheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        rows = dict(parser.parse())
    assert [cell["value"] for cell in rows[1]] == [*VALUES[:4], None, "#N/A"]
    assert [cell["column"] for cell in rows[9]] == [26]
    assert rows[1][-1]["data_type"] == "e"
    assert (elements["B1"], elements["E1"]) == ((False, True), (True, True))
    assert ReadOnlyCell(worksheet, 1, 1, 0.5, style_id=rows[1][1]["style_id"]).number_format == "0%"
    assert [(cells.min_col, cells.min_row, cells.max_row) for cells in parser.merged_cells.mergeCell] == [(1, 1, 2)]
