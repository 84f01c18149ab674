import importlib.util
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from qstrong.data import fit_encoding, limits, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
    InvalidParameterError,
    MissingDependencyError,
    QStrongError,
)

PLAIN_CSV = """kind,place,length_mm,mass_g
owl,north,39.1,3750
owl,south,40.25,3800
hawk,north,,1250
hawk,,-2.5,950
owl,north,41,4100
hawk,south,38.5,1000
"""
LINES = PLAIN_CSV.splitlines(keepends=True)
SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="birds.csv"):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write_content


def assert_expected_dataset(dataset):
    assert dataset.y.tolist() == ["owl", "owl", "hawk", "hawk", "owl", "hawk"]
    assert dataset.rows.tolist() == [0, 1, 2, 3, 4, 5]
    site, length, mass = (column for _, column in dataset.x.items())
    assert site.astype(object).fillna("").tolist() == ["north", "south", "north", "", "north", "south"]
    np.testing.assert_array_equal(length, [39.1, 40.25, np.nan, -2.5, 41, 38.5])
    np.testing.assert_array_equal(mass, [3750, 3800, 1250, 950, 4100, 1000])


CSV_VARIANTS = {
    "clean": PLAIN_CSV,
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "pipes": PLAIN_CSV.replace(",", "|"),
    "decimal commas": SEMICOLON_CSV,
    "quoted decimal commas": PLAIN_CSV.replace("39.1", '"39,1"')
    .replace("40.25", '"40,25"')
    .replace("-2.5", '"-2,5"')
    .replace("38.5", '"38,5"'),
    "thousands points": SEMICOLON_CSV.replace("3750", "3.750").replace("1000", "1.000"),
    "thousands spaces": SEMICOLON_CSV.replace("3750", "3\u00a0750"),
    "thousands commas": PLAIN_CSV.replace("3750", '"3,750"'),
    "stray spaces": PLAIN_CSV.replace(",", " , "),
    "other case": PLAIN_CSV.replace("kind,place,length_mm", "KIND,Place,Length MM").replace(
        "owl,north,41", "Owl,NORTH.,41"
    ),
    "typed signs": PLAIN_CSV.replace("-2.5", "−2.5").replace("950", "９５０"),
    "dash as missing value": PLAIN_CSV.replace("north,,", "north,-,"),
    "missing-value marker": PLAIN_CSV.replace("north,,", "north,N/A,"),
    "accounting negative": PLAIN_CSV.replace("-2.5", "(2.5)"),
    "trailing minus": PLAIN_CSV.replace("-2.5", "2.5-"),
    "units": LINES[0] + "".join(line.replace("\n", " g\n") for line in LINES[1:]),
    "empty rows": "".join([*LINES[:3], "\n", ",,,\n", "  \n", *LINES[3:], "\n\n"]),
    "empty last column": PLAIN_CSV.replace("\n", ",\n"),
    "empty first column": "".join("," + line for line in LINES),
    "title": "Birds, 2024\n\nExported,today,by,me\n" + PLAIN_CSV,
    "units row": "".join([LINES[0], "-,-,mm,g\n", *LINES[1:]]),
    "units row with one unit": "".join([LINES[0], ",,-,g\n", *LINES[1:]]),
    "title of two lines": '"Birds\nof prey"\n' + PLAIN_CSV,
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "code fence": f"```csv\n{PLAIN_CSV}```\n",
    "total": PLAIN_CSV + "Total,,156.35,14850\n",
    "total in another language": PLAIN_CSV + "Summe,,156.35,14850\nSource: survey\n",
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_parse_to_the_same_dataset(write_file, text):
    training = load_training_data(write_file(text), target="kind")
    assert_expected_dataset(training)
    preprocessor = fit_encoding(training.take(np.tile(np.arange(6), 5)).x)
    assert_expected_dataset(load_inputs(write_file(text), preprocessor, target="kind"))
    assert_expected_dataset(load_inputs(write_file(PLAIN_CSV), preprocessor, target="kind"))


INVALID_FILES = {
    "text": (PLAIN_CSV.replace("3800", "about 3800"), r"'mass_g' has text among its numbers in row 3 \('about 3800'\)"),
    "row counts blank lines": ("T\n\n" + PLAIN_CSV.replace("hawk,north,,1250", "\nhawk,north,,x"), "in row 7"),
    "infinity": (PLAIN_CSV.replace("3800", "inf"), "infinity in row 3"),
    "other unit": (PLAIN_CSV.replace("3800", "3.8 kg"), "inconsistent unit in row 3"),
    "point or thousands": ("kind;mass\nowl;3.750\nhawk;950\n", "ambiguous number in row 2"),
    "comma or thousands": ('kind,mass\nowl,"3,750"\nhawk,950\n', "ambiguous number in row 2"),
    "no label": (PLAIN_CSV.replace("owl,south", ",south"), "no label in row 3"),
    "stray separator": (PLAIN_CSV.replace("40.25", "40,25"), "Row 3 .* more cells"),
    "late stray separator": (PLAIN_CSV + "owl,north,1,2\n" * 300 + "owl,north,1,2,3\n", "Row 308 .* more cells"),
    "late stray separators": (
        PLAIN_CSV + "owl,north,1,2\n" * 300 + "owl,north,1,2,3,4,5\n",
        "line 308.*stray separator",
    ),
    "open quote": (PLAIN_CSV.replace("south,40", '"south,40'), "open quote"),
    "repeated name": (PLAIN_CSV.replace("place", "mass_g"), "more than one column named 'mass_g'"),
    "header only": (LINES[0], "no data rows"),
    "empty": ("", "no data rows"),
    "not UTF-8": (PLAIN_CSV.replace("north", "nörth").encode("cp1252"), "CSV UTF-8"),
    "no such target": (PLAIN_CSV.replace("kind", "bird"), "no column 'kind'.*'bird', 'place'"),
    "only a target": ("kind\nowl\nhawk\n", "no column left"),
    "continuous": ("kind,a\n" + "".join(f"{i}.5,1\n" for i in range(20)), "continuous"),
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_with_its_cause(write_file, content, message):
    with pytest.raises(QStrongError, match=message):
        load_training_data(write_file(content), target="kind")


def test_missing_target_error_lists_the_columns(write_file):
    with pytest.raises(InvalidParameterError, match=r"target=.*'kind', 'place', 'length_mm', 'mass_g'"):
        load_training_data(write_file("A title\n" + SEMICOLON_CSV))


def test_three_decimals_with_a_missing_marker_are_not_thousands(write_file):
    dataset = load_training_data(write_file("kind,a\nowl,1.250\nhawk,-\nowl,2.500\n"), target="kind")
    np.testing.assert_array_equal(dataset.x["a"], [1.25, np.nan, 2.5])


def test_first_row_without_numbers_is_data(write_file):
    dataset = load_training_data(
        write_file(PLAIN_CSV.replace("39.1,3750", "-,-").replace("hawk,,", "hwak,,")), target="kind"
    )
    assert len(dataset) == 6
    assert dataset.notes[0] == "These labels occur only once, so check their spelling: 'hwak'."


def test_currencies_and_percentages_are_parsed(write_file):
    dataset = load_training_data(
        write_file('kind,price,rate\nowl,"$1,200.50",12%\nhawk,-$3,50%\nowl, $ - ,0%'), target="kind"
    )
    np.testing.assert_array_equal(dataset.x, [[1200.5, 0.12], [-3, 0.5], [np.nan, 0]])


def test_short_codes_keep_their_case_and_ordinals_are_text(write_file):
    dataset = load_training_data(write_file("kind,gene,deck\nowl,AA,1st\nowl,Aa,2nd\nhawk,aa,3rd\n"), target="kind")
    assert dataset.x.to_numpy().tolist() == [["AA", "1st"], ["Aa", "2nd"], ["aa", "3rd"]]


def test_last_row_labeled_total_can_be_data(write_file):
    assert load_training_data(write_file("kind,cost\npartial,5\ntotal,90\n"), target="kind").y.tolist() == [
        "partial",
        "total",
    ]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "2.0"], [1, 2]),
        (["007", "7"], ["007", "7"]),
        (["TRUE", "false"], [True, False]),
        (["None", "x"], ["None", "x"]),
    ],
)
def test_label_types_are_inferred(write_file, cells, labels):
    y = load_training_data(write_file("kind,a\n" + "".join(f"{cell},1\n" for cell in cells)), target="kind").y.tolist()
    assert [(label, type(label)) for label in y] == [(label, type(label)) for label in labels]


def test_excel_sheet_and_header_are_detected(tmp_path):
    with pd.ExcelWriter(tmp_path / "birds.xlsx") as book:
        pd.DataFrame({"About": ["Bird survey"]}).to_excel(book, sheet_name="Read me", index=False)
        pd.read_csv(io.StringIO(PLAIN_CSV)).to_excel(book, sheet_name="Birds", index=False, startrow=2, startcol=1)
    dataset = load_training_data(str(tmp_path / "birds.xlsx"), target="kind")
    assert_expected_dataset(dataset)
    assert "Read the sheet 'Birds', and not 'Read me'." in dataset.notes


def test_parquet_index_can_hold_the_labels(tmp_path):
    pd.read_csv(io.StringIO(PLAIN_CSV)).convert_dtypes().set_index("kind").to_parquet(tmp_path / "birds.parquet")
    assert_expected_dataset(load_training_data(str(tmp_path / "birds.parquet"), target="kind"))


@pytest.mark.parametrize(("name", "extra"), [("a.xlsx", "excel"), ("a.parquet", "parquet")])
def test_corrupt_file_and_missing_extra_are_reported(write_file, monkeypatch, name, extra):
    with pytest.raises(InvalidDataError, match=f"Cannot read .*{name}"):
        load_training_data(write_file(PLAIN_CSV, name), target="kind")
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    with pytest.raises(MissingDependencyError, match=rf'pip install "\.\[{extra}\]"'):
        load_training_data(write_file(PLAIN_CSV, name), target="kind")


def test_table_above_the_row_limit_is_rejected(write_file, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "rows", 300)
    with pytest.raises(InvalidDataError, match="306 rows, and the limit is 300"):
        load_training_data(write_file(PLAIN_CSV + LINES[1] * 300), target="kind")


@pytest.fixture
def iris_frame():
    iris = load_iris(as_frame=True)
    rng = np.random.default_rng(0)
    return iris.frame.assign(
        serial=rng.permutation(150),
        PlantId=rng.choice(10**6, 150, replace=False),
        price=rng.choice(10**6, 150, replace=False),
        finder=[f"person {number}" for number in range(150)],
        found=pd.date_range("2024-01-01", periods=5).repeat(30),
        latin=iris.target_names[iris.target],
        code=np.r_[7, 10 - iris.target[1:]],
        remarks=None,
    )


def test_ids_and_target_leaks_are_excluded_with_notes(write_file, iris_frame):
    dataset = load_training_data(write_file(iris_frame), target="target")
    assert list(dataset.x) == [*iris_frame.columns[:4], "price", "found"]
    assert [note.split("'")[1] for note in dataset.notes] == [
        "serial",
        "PlantId",
        "finder",
        "latin",
        "code",
        "remarks",
    ]


def test_keep_and_drop_override_column_selection(write_file, iris_frame):
    dataset = load_training_data(
        write_file(iris_frame), target="TARGET", keep=["latin"], drop=["Price", "sepal width (cm)"]
    )
    assert list(dataset.x) == ["sepal length (cm)", "petal length (cm)", "petal width (cm)", "found", "latin"]
    with pytest.raises(InvalidParameterError, match=r"no column 'cost' \(for drop=\)"):
        load_training_data(write_file(iris_frame), target="target", drop=["cost"])


def test_years_and_currency_codes_are_not_ids(write_file):
    numbers = np.arange(40)
    amounts, invoices = ([f"{prefix} {3 * number}" for number in numbers] for prefix in ("USD", "INV"))
    frame = pd.DataFrame({"kind": numbers % 2, "year": 1980 + numbers, "id": 1980 + numbers, "amount": amounts})
    dataset = load_training_data(write_file(frame.assign(invoice=invoices)), target="kind")
    assert list(dataset.x) == ["year", "amount"]
    np.testing.assert_array_equal(dataset.x["amount"], 3 * numbers)


def test_constant_column_does_not_leak_an_imbalanced_target(write_file):
    frame = pd.DataFrame({"kind": ["fraud"] * 2 + ["fine"] * 998, "flag": [1, 0] + [0] * 998, "site": "a"})
    assert list(load_training_data(write_file(frame), target="kind").x) == ["flag", "site"]


def test_inputs_are_matched_by_name_and_read_with_the_training_types(write_file):
    training = load_training_data(
        write_file("kind,room,size\n" + "owl,01,2\nhawk,02,3\nowl,attic,4\n" * 5), target="kind", keep=["room"]
    )
    assert "Read 'room' as text" in training.notes[-1]
    preprocessor = fit_encoding(training.x)
    inputs = load_inputs(write_file("SIZE,comment,room\n3,x,02\n"), preprocessor, target="kind")
    assert inputs.y is None
    np.testing.assert_array_equal(preprocessor.transform(inputs.x), preprocessor.transform(training.x)[[1]])
    with pytest.raises(InvalidDataError, match="lacks columns that the model was trained on: 'size'"):
        load_inputs(write_file("room,other\n01,1\n"), preprocessor)


def test_integer_categories_match_with_a_decimal_point(write_file):
    frame = pd.DataFrame({"floor": pd.Categorical([1, 2] * 5)})
    preprocessor = fit_encoding(frame)
    assert preprocessor.transform(load_inputs(write_file("floor\n2.0\n1\n"), preprocessor).x).tolist() == [
        [0, 1],
        [1, 0],
    ]


def test_unseen_categories_and_missing_values_are_noted(write_file):
    preprocessor = fit_encoding(load_training_data(write_file(PLAIN_CSV), target="kind").x)
    inputs = load_inputs(write_file(LINES[0] + "owl,east,1,\n,north,1,2\n"), preprocessor, target="kind")
    assert inputs.y is None
    for note, expected_text in zip(
        inputs.notes, ["'east'", "'mass_g' has 1 missing", "no label in row 3"], strict=True
    ):
        assert expected_text in note


def test_input_labels_take_the_spelling_and_type_of_the_classes(write_file):
    preprocessor = fit_encoding(pd.DataFrame({"a": [1, 2]}))
    for cells, labels in [("1,0\n2,0", ["1", "2"]), ("OTHER,0\nnew,0", ["other", "new"])]:
        dataset = load_inputs(write_file(f"kind,a\n{cells}"), preprocessor, target="kind", classes=["1", "2", "other"])
        assert dataset.y.tolist() == labels


def test_preprocessor_fitted_on_an_array_matches_columns_by_index(write_file):
    preprocessor = fit_encoding([[0, 1], [2, 5]] * 5, scale=1)
    assert preprocessor.transform(load_inputs(write_file("b,a\n1,3\n"), preprocessor).x).tolist() == [[1, 2]]
    with pytest.raises(InvalidDataError, match="numbers instead of column names"):
        load_inputs(write_file("1.5,3\n2,4\n"), preprocessor)
