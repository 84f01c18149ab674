import numpy as np
import pandas as pd
import pytest

from qstrong.data import encode_labels
from qstrong.exceptions import InvalidDataError


@pytest.mark.parametrize(
    "y",
    [["b", "a", "b"], [4, 0, 2], [2.0, 1.0], [True, False], [1, "a", 1], pd.Series(["b", "a"], [7, 3], "category")],
)
def test_class_indices_decode_to_the_original_labels(y):
    classes, class_indices = encode_labels(y)
    assert classes[class_indices].tolist() == list(y)
    assert classes.tolist() == sorted(set(y), key=str)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", float("nan"), "b"], "missing .* in row 1"),
        (["a", "b", " ", None], "in row 2 and 1 more"),
        (pd.Series([1, None, 2], [30, 10, 20], "Int64"), "in row 10"),
        ([0.5, 1.0], "continuous"),
        (np.arange(100), "100 values in 100 rows"),
        (np.arange(3003) // 3, "1,001 classes"),
        (["a", "a"], "only one class, 'a'"),
    ],
)
def test_invalid_labels_are_rejected(y, message):
    with pytest.raises(InvalidDataError, match=message):
        encode_labels(y)
