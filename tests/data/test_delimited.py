"""A CSV or TSV file gives every row and value as written, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from qstrong.data import fit_encoding, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
)


def make_rows(row_count, separator=","):
    return [separator.join([f"{index % 7}.5", "small", "uv"[index % 2]]) for index in range(row_count)]


@pytest.mark.parametrize("separator", [",", "\t", ";", ", "])
@pytest.mark.parametrize("closing_cell", ['small"', '"big'])
@pytest.mark.parametrize(("first", "last"), [(0, 1), (10, 40), (250, 252), (10, 15_000)])
def test_stray_quotes_are_rejected_with_their_row(write_table, separator, closing_cell, first, last):
    rows = make_rows(last + 20, separator)
    rows[first], rows[last] = rows[first].replace("small", '"big'), rows[last].replace("small", closing_cell)
    with pytest.raises(InvalidDataError, match=f"Row {first + 2} of .* open quote"):
        load_training_data(write_table(separator.join("aky"), *rows), target="y")


def test_stray_quotes_among_short_rows_are_rejected(write_table):
    with pytest.raises(InvalidDataError, match=r"Row 3 .* joins 3 lines"):
        load_training_data(write_table("y,a,k,remark", "u,1,x", 'v,2,"big', "u,3,x", 'v,4,"big'), target="y")


def test_row_of_invisible_characters_is_not_the_header(write_table):
    assert list(load_training_data(write_table("\u200b,\u200b", "a,b", "1,2"), with_labels=False).x) == ["a", "b"]


def test_stray_quotes_within_one_row_are_rejected(write_table):
    with pytest.raises(InvalidDataError, match=r"Row 5 .* joins several cells"):
        load_training_data(write_table("y,a,b", *["u,x,z"] * 3, 'v,"big,small"'), target="y")


@pytest.mark.parametrize("text", ["1 Main St, Apt 2\nSpringfield, IL", "Dear Al,\nthanks,\nBo", '5" disk', "a,b"])
@pytest.mark.parametrize("columns", [["text", "y"], ["a", "text", "y"]])
def test_quoted_cells_are_read(write_table, text, columns):
    frame = pd.DataFrame({"a": 0.5, "text": ["plain", text, "plain"], "y": list("uvu")})[columns]
    dataset = load_training_data(write_table(frame.to_csv(index=False)), target="y")
    assert dataset.x["text"].tolist() == ["plain", text.replace("\n", " "), "plain"]


def test_short_rows_are_reported(write_table):
    dataset = load_training_data(write_table("y,a,b", "u,1,2", "v,3", "", "u,4,5"), target="y")
    assert dataset.notes[0].startswith("1 row(s), first row 3, have fewer cells")


@pytest.mark.parametrize(
    ("separator", "other_cell", "cells", "row"),
    [
        ("\t", "1", ["1.748", "740"], 2),
        ("\t", "1", ["45.000", "52.000"], 2),
        ("|", "1", ["740"] * 300 + ["1.748"], 302),
        (",", "1", ["1.748"] * 300 + ["740"], 2),
        (",", "1", ["500", "2.000"], 3),
        (",", "0.25", ["740", "564", "-1.748"], 4),
        (";", "1", ["740", "1,748"], 3),
    ],
)
def test_possible_thousands_separator_is_rejected(write_table, separator, other_cell, cells, row):
    path = write_table(separator.join("yam"), *(separator.join(["u", other_cell, cell]) for cell in cells))
    with pytest.raises(InvalidDataError, match=f"'m' has an ambiguous number in row {row} "):
        load_training_data(path, target="y")
    with pytest.raises(InvalidDataError, match="ambiguous number"):
        load_inputs(path, fit_encoding(pd.DataFrame({"m": [1.0]})))


@pytest.mark.parametrize(
    ("separator", "other_cell", "cells", "expected"),
    [
        ("\t", "0,5", ["1.748", "740"], [1748, 740]),
        ("\t", "1", ["1.748", "1.000.000"], [1748, 1e6]),
        ("\t", "1", ["1.7480", "740"], [1.748, 740]),
        ("\t", "0.5", ["1.748", "999"], [1.748, 999]),
        (",", "1", ["1.748", "2"], [1.748, 2]),
        (",", "1", ['"(1,372.49)"', "852.24"], [-1372.49, 852.24]),
        (",", "1", ["($5.50)", "$ (7)", "$2"], [-5.5, -7, 2]),
        (",", "1", ["(5%)", "(7)%", "2%"], [-0.05, -0.07, 0.02]),
        (";", "1", ["1.372,49- €", "2,00 €"], [-1372.49, 2]),
    ],
)
def test_unambiguous_number_formats(write_table, separator, other_cell, cells, expected):
    path = write_table(separator.join("yam"), *(separator.join(["u", other_cell, cell]) for cell in cells))
    assert load_training_data(path, target="y").x["m"].tolist() == expected


@pytest.mark.parametrize("cell", ["(-5)", "1(5)", "-5-", "(5"])
def test_malformed_negative_is_rejected(write_table, cell):
    with pytest.raises(InvalidDataError, match="text among its numbers in row 4"):
        load_training_data(write_table("y,m", "u,1", "v,2", f"u,{cell}"), target="y")


@pytest.mark.parametrize("last_row", ["q,1,1", "p,1,1", "Zoe,,", "NA,NA,NA", "Total,4,4"])
def test_last_data_row_gets_a_prediction(write_table, last_row):
    preprocessor = fit_encoding(pd.DataFrame({"a": [0], "b": [0]}))
    assert len(load_inputs(write_table("name,a,b", "p,1,0", "p,0,1", *["p,0,0"] * 3, last_row), preprocessor)) == 6


def test_first_row_with_only_missing_numbers_gets_a_prediction(write_table):
    preprocessor = fit_encoding(pd.DataFrame({"a": [0], "b": [0]}))
    assert len(load_inputs(write_table("name,a,b", "Al,-,-", "Bo,1,2", "Cy,3,4", "Di,5,5"), preprocessor)) == 4


def test_sum_row_is_skipped_read_or_rejected_in_training(write_table):
    rows = ["name,a,b,y", "p,1,0,u", "p,0,1,v", *["p,0,0,u"] * 3]
    for last_row, row_count in [("q,1,1,v", 6), ("Total,1,1,v", 6), ("Total (all),1,1,", 5)]:
        assert len(load_training_data(write_table(*rows, last_row), target="y")) == row_count
    with pytest.raises(InvalidDataError, match=r"Row 7 .* holds the sums"):
        load_training_data(write_table(*rows, ",1,1,Yhteensä"), target="y")
    with pytest.raises(InvalidDataError, match=r"Row 7 .* could be a total or data"):
        load_training_data(write_table(*rows, "Total,8,9,"), target="y")


@pytest.mark.parametrize("marker", ["NA", "null", "?", "N/A", "nan"])
def test_missing_value_marker_as_label_requires_keep(write_table, marker):
    labels = ["EU", marker, "None", marker]
    path = write_table("a,y", *(f"0.5,{label}" for label in labels))
    with pytest.raises(InvalidDataError, match=r"first in row 3.*keep=\['y'\]") as error:
        load_training_data(path, target="y")
    assert repr(marker) in str(error.value)
    dataset = load_training_data(path, target="y", keep=["y"])
    assert dataset.y.tolist() == labels
    preprocessor = fit_encoding(dataset.x)
    assert load_inputs(path, preprocessor, target="y", classes=np.unique(dataset.y)).y.tolist() == labels
    unlabeled = load_inputs(path, preprocessor, target="y", classes=["EU", "None"])
    assert unlabeled.y is None
    assert f"row 3 ({marker!r})" in unlabeled.notes[0]


@pytest.mark.parametrize("leading_count", [5, 300])
def test_missing_value_marker_is_a_category(write_table, leading_count):
    countries = ["NA"] * leading_count + ["DE", "", "?", "None"] * 5
    path = write_table("y,country", *(f"u,{country}" for country in countries))
    preprocessor = fit_encoding(load_training_data(path, target="y").x)
    indices = preprocessor.transform(load_inputs(path, preprocessor).x).argmax(1)
    assert [preprocessor.columns[0].categories[index] for index in indices] == countries


def test_missing_category_matches_the_training_spelling(write_table):
    preprocessor = fit_encoding(load_training_data(write_table("y,job", *["u,?", "u,cook"] * 5), target="y").x)
    assert preprocessor.transform(pd.DataFrame({"job": [None, "NA", "pilot"]})).tolist() == [[1, 0], [1, 0], [0, 0]]
    assert "read '' as '?'" in load_inputs(write_table("y,job", "u,"), preprocessor).notes[0]


def test_rare_spelling_in_inputs_is_not_normalized(write_table):
    genotypes = ["AA"] * 30 + ["Aa"]
    preprocessor = fit_encoding(pd.DataFrame({"gene": ["AA", "Aa"] * 5}))
    path = write_table("gene,y", *(f"{genotype},{genotype}" for genotype in genotypes))
    dataset = load_inputs(path, preprocessor, target="y", classes=["AA", "Aa"])
    assert dataset.x["gene"].tolist() == dataset.y.tolist() == genotypes


def test_only_identifier_names_mark_distinct_integers_as_ids(write_table):
    measurements = ["rowing_time", "price_index", "rows_read", "votes_no", "NO", "heat idx"]
    identifiers = ["id", "order_id", "UserID", "row", "RowNumber", "index", "Unnamed: 0"]
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(10**5, 40, replace=False) for name in measurements + identifiers})
    assert list(load_training_data(write_table(frame.to_csv(index=False)), with_labels=False).x) == measurements


@pytest.mark.parametrize("template", ["ca. {}.25", "{}.5 ± 0.1", "<{}.5"])
def test_unsupported_number_format_is_not_dropped_as_an_id(write_table, template):
    path = write_table("y,a,m", *(f"u,0.5,{template.format(index)}" for index in range(30)))
    with pytest.raises(InvalidDataError, match=r"'m' holds numbers in an unsupported format.*drop=\['m'\]"):
        load_training_data(path, target="y")


@pytest.mark.parametrize("cell", ["12,-", "12.-", "10²"])
def test_price_dash_and_superscript_are_not_misread(write_table, cell):
    path = write_table("y;m", "u;5", "v;7", "u;9", f"v;{cell}")
    with pytest.raises(InvalidDataError, match="text among its numbers in row 5"):
        load_training_data(path, target="y")
