"""The preprocessors' JSON is part of the model format, so its keys are independent of the field names."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from qstrong.data import deserialize_preprocessor, fit_encoding
from qstrong.data.preprocessing import json_keys
from qstrong.data.preprocessing.columns import CategoricalColumn, NumericColumn
from qstrong.data.preprocessing.image import ImagePreprocessor
from qstrong.data.preprocessing.table import TablePreprocessor
from qstrong.exceptions import CorruptModelError

TABLE = pd.DataFrame({"mass": ["3 kg", "NA"] * 5, "site": ["north", "south"] * 5})
TABLE_JSON = (
    '{"kind": "table", "columns": ['
    '{"name": "mass", "centre": 3.0, "scale": 2.0, "reach": 300.0, "flagged": true, "unit": "kg"}, '
    '{"name": "site", "categories": ["north", "south"], "keeps_missing_markers": true}'
    '], "named": true, "own_scale": true}'
)
IMAGES = np.zeros((2, 6, 7, 3), np.uint8)
IMAGE_JSON = (
    '{"kind": "image", "channels": 3, "height": 6, "width": 7, "black": 0.0, "white": 255.0, "fractional": false, '
    '"offset": 0.0, "scale": 2.0, "resampling": "bilinear", "white_levels": {}}'
)


@pytest.mark.parametrize(("x", "expected"), [(TABLE, TABLE_JSON), (IMAGES, IMAGE_JSON)], ids=["table", "images"])
def test_json_matches_model_format_2(x, expected):
    preprocessor = fit_encoding(x, scale=2)
    assert json.dumps(preprocessor.to_json()) == expected
    assert deserialize_preprocessor(json.loads(expected)) == preprocessor


@pytest.mark.parametrize(
    ("fitted_type", "keys"),
    [
        (ImagePreprocessor, json_keys.IMAGE_KEYS),
        (TablePreprocessor, json_keys.TABLE_KEYS),
        (NumericColumn, json_keys.NUMERIC_COLUMN_KEYS),
        (CategoricalColumn, json_keys.CATEGORICAL_COLUMN_KEYS),
    ],
)
def test_every_field_has_a_key(fitted_type, keys):
    assert [field.name for field in dataclasses.fields(fitted_type)] == list(keys)


@pytest.mark.parametrize(("text", "key"), [(TABLE_JSON, "named"), (TABLE_JSON, "unit"), (IMAGE_JSON, "offset")])
def test_unknown_key_is_rejected(text, key):
    with pytest.raises(CorruptModelError, match="'rotation'"):
        deserialize_preprocessor(json.loads(text.replace(f'"{key}"', f'"rotation": 1, "{key}"')))
