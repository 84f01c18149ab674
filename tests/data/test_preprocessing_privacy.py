"""A saved preprocessor discloses no single training row."""

import json

import numpy as np
import pandas as pd
import pytest

from qstrong.data import deserialize_preprocessor, fit_encoding
from qstrong.exceptions import (
    InvalidDataError,
)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_rare_categories_are_not_stored(dtype):
    addresses = [f"user{index % 80}@example.com" for index in range(100)]
    frame = pd.DataFrame({"email": addresses, "city": ["Oslo"] * 91 + ["Bern"] * 5 + ["Vaduz"] * 4}, dtype=dtype)
    saved = fit_encoding(frame).to_json()
    assert [column["categories"] for column in saved["columns"]] == [[], ["Oslo", "Bern"]]
    assert "@" not in json.dumps(saved)
    assert deserialize_preprocessor(saved).transform(frame.iloc[[0, 91, 99]]).tolist() == [[1, 0], [0, 1], [0, 0]]


def test_frame_of_only_rare_categories_is_rejected():
    with pytest.raises(InvalidDataError, match="no value of 'name' occurs in 5 or more rows"):
        fit_encoding(pd.DataFrame({"name": list("abcdef")}))


@pytest.mark.parametrize("background", [np.nan, 0.0])
@pytest.mark.parametrize("row_count", [1, 2, 4, 5, 9, 101])
def test_numeric_statistics_do_not_determine_any_row(background, row_count):
    salaries = np.random.default_rng(row_count).uniform(40_000, 90_000, row_count)
    background_values = np.full(200, background)
    preprocessors = [
        fit_encoding(pd.DataFrame({"salary": np.r_[background_values, salaries + offset]})) for offset in (0, 1.37)
    ]
    assert preprocessors[0] == preprocessors[1]
    encoded = preprocessors[0].transform(pd.DataFrame({"salary": salaries}))[:, 0]
    assert 0.1 < np.abs(encoded).max() < 10
