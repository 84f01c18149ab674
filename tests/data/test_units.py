import json

import numpy as np
import pandas as pd
import pytest

import qstrong
from qstrong.data import deserialize_preprocessor, fit_encoding, load_inputs, load_training_data, spoil_inputs
from qstrong.exceptions import (
    InvalidDataError,
)

WEIGHTS = [61, 87, 48, 75, 56, 78, 90, 52, 66, 71]


@pytest.fixture
def load_weights(write_table):
    def load_with_template(template):
        rows = [f"{'uv'[weight > 70]},{template.format(weight)}" for weight in WEIGHTS]
        return load_training_data(write_table("y,w", *rows), target="y")

    return load_with_template


@pytest.mark.parametrize(
    ("template", "cell", "message"),
    [
        ("{} kg", "150 lb", "in 'lb'.*in 'kg'"),
        ("{} MW", "70 mW", "in 'mW'.*in 'MW'"),
        ("{} m²", "70 ft²", "in 'ft2'.*in 'm2'"),
        ("${}", "70 €", r"in '€'.*in '\$'"),
        ("${}", "R$ 70", r"in 'R\$'.*in '\$'"),
        ("{}", "150 lb", "in 'lb'.*no unit"),
        ("{}", "12%", "in '%'.*no unit"),
        ("{}%", "12", "no unit.*in '%'"),
        ("{}%", "0.12", "no unit.*in '%'"),
    ],
)
def test_different_unit_is_rejected_in_files_and_text_cells(load_weights, write_table, template, cell, message):
    from_file = fit_encoding(load_weights(template).x)
    from_frame = fit_encoding(pd.DataFrame({"w": [template.format(weight) for weight in WEIGHTS]}))
    assert from_file == from_frame
    preprocessor = deserialize_preprocessor(json.loads(json.dumps(from_file.to_json())))
    with pytest.raises(InvalidDataError, match=message):
        load_inputs(write_table("w", cell), preprocessor)
    with pytest.raises(InvalidDataError, match=message):
        preprocessor.transform(pd.DataFrame({"w": [cell]}))


@pytest.mark.parametrize(
    ("template", "cell", "value"),
    [("{} kg", "61kg", 61), ("{} kg", "61", 61), ("${}", "61 $", 61), ("{}%", "61 %", 0.61), ("{}%", "NA", np.nan)],
)
def test_matching_unit_equals_plain_numeric_frame(load_weights, write_table, template, cell, value):
    preprocessor = fit_encoding(load_weights(template).x)
    expected = preprocessor.transform(pd.DataFrame({"w": [value]}))
    np.testing.assert_array_equal(preprocessor.transform(load_inputs(write_table("w", cell), preprocessor).x), expected)
    np.testing.assert_array_equal(preprocessor.transform(pd.DataFrame({"w": [cell]})), expected)


@pytest.mark.parametrize("x", [pd.DataFrame({"w": [12, 45]}), np.array([[12.0]])], ids=["frame", "array"])
def test_numeric_percentages_are_rejected_where_fractions_are_expected(load_weights, x):
    with pytest.raises(InvalidDataError, match=r"Pass 12% as 0\.12"):
        fit_encoding(load_weights("{}%").x).transform(x)


def test_frame_loaded_in_different_unit_is_rejected(load_weights):
    with pytest.raises(InvalidDataError, match=r"read in 'lb'.*in 'kg'"):
        fit_encoding(load_weights("{} kg").x).transform(load_weights("{} lb").x)


def test_units_row_is_recorded(write_table):
    rows = [f"{'uv'[weight > 70]},{weight},{weight}" for weight in WEIGHTS]
    preprocessor = fit_encoding(load_training_data(write_table("y,w,rate", ",(kg),%", *rows), target="y").x)
    with pytest.raises(InvalidDataError, match=r"in 'lb'.*in 'kg'"):
        load_inputs(write_table("y,w,rate", ",[lb],%", *rows), preprocessor, target="y")
    with pytest.raises(InvalidDataError, match=r"in '%'.*in 'percentage points'"):
        load_inputs(write_table("w,rate", "61,12%"), preprocessor)


def test_units_row_with_only_a_currency_symbol(write_table):
    dataset = load_training_data(write_table("y,count,price", ",-,$", "u,1,2.5", "v,2,3.5", "u,3,4.5"), target="y")
    assert len(dataset) == 3
    assert [column.unit for column in fit_encoding(dataset.x).columns] == ["", "$"]


def test_unit_is_preserved_by_take_corruption_fit_and_save(load_weights, write_table, tmp_path):
    dataset = load_weights("{} kg").take(np.arange(1, 10))
    classifier = qstrong.QStrongClassifier(epochs=1, sigma=0.5).fit(spoil_inputs(dataset.x, 0.1, 0, seed=0), dataset.y)
    classifier.save(tmp_path / "model")
    with pytest.raises(InvalidDataError, match=r"in 'lb'.*in 'kg'"):
        qstrong.load(tmp_path / "model").predict(pd.DataFrame({"w": ["150 lb"]}))


def test_spoil_inputs_reads_text_cells():
    corrupted = spoil_inputs(pd.DataFrame({"w": [f"{weight} kg" for weight in WEIGHTS]}), 0, 0, seed=0)
    assert corrupted["w"].tolist() == WEIGHTS
    assert fit_encoding(corrupted).columns[0].unit == "kg"


def test_format1_preprocessor_keeps_its_behavior(write_table):
    columns = [
        {"name": "w", "centre": 100, "scale": 10, "reach": 1000, "flagged": False},
        {"name": "country", "categories": ["NA", "", "DE"]},
    ]
    loaded = deserialize_preprocessor({"kind": "table", "columns": columns, "named": True, "own_scale": False})
    for preprocessor in (loaded, deserialize_preprocessor(loaded.to_json())):
        inputs = load_inputs(write_table("w,country", "150 lb,NA"), preprocessor)
        assert preprocessor.transform(inputs.x).tolist() == [[5, 0, 1, 0]]
        assert preprocessor.transform(pd.DataFrame({"w": ["150 lb"], "country": ["?"]})).tolist() == [[5, 0, 0, 0]]
