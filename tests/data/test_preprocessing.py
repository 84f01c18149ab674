import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.neighbors import NearestCentroid
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted

from qstrong.data import deserialize_preprocessor, encode_labels, fit_encoding, lazy_array
from qstrong.exceptions import (
    CorruptModelError,
    InvalidDataError,
    InvalidParameterError,
    QStrongError,
)

FRAME = (
    pd.DataFrame(
        {
            "color": ["red", "blue", "red", None],
            "size": [1.0, 3.0, np.nan, 2.0],
            "ripe": [True, False, True, True],
            "count": pd.array([10, 20, 30, 40], dtype="Int64"),
        }
    )
    .iloc[np.tile(np.arange(4), 5)]
    .reset_index(drop=True)
)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 3, 6, 7), dtype=np.uint8)


def fit_robust_scale(values):
    return fit_encoding(np.array(values, dtype=float)[:, None]).column_scales["x0"]


def test_features_are_numbers_then_missing_indicators_then_one_hot_blocks():
    preprocessor = fit_encoding(FRAME, scale=[2, 10])
    assert preprocessor.transform(FRAME[:4]).tolist() == [
        [-0.5, -1, 0, 1, 0, 0, 1, 0],
        [0.5, 0, 0, 0, 1, 0, 0, 1],
        [0, 1, 1, 1, 0, 0, 1, 0],
        [0, 2, 0, 0, 0, 1, 1, 0],
    ]
    assert preprocessor.perturbation_mask.tolist() == [True, True] + [False] * 6
    assert preprocessor.held_fixed == ("color", "ripe", "size")
    assert preprocessor.column_scales == {"size": 2, "count": 10}


def test_robust_scale_estimates_standard_deviation_despite_outliers():
    values = np.random.default_rng(0).normal(50, 3, 20_000)
    assert fit_robust_scale(values) == pytest.approx(3, rel=0.02)
    values[:200] = 1e30
    assert fit_robust_scale(values) == pytest.approx(3, rel=0.04)


def test_robust_scale_of_binary_sparse_and_constant_columns():
    assert fit_robust_scale([0, 1] * 50) == fit_robust_scale([0] * 99 + [1]) == pytest.approx(0.78, abs=0.01)
    assert 500 < fit_robust_scale([0] * 95 + [800, 900, 1000, 1100, 1e12]) < 1000
    assert (fit_robust_scale([0] * 5), fit_robust_scale([-7] * 5)) == (1, 7)


def test_large_offsets_keep_precision_and_outliers_are_clipped():
    x = 2.0**40 + np.array([[0.0], [0.25], [0.5], [1.0]])
    training = np.repeat(x, 5, axis=0)
    assert fit_encoding(training, scale=1).transform(x).ravel().tolist() == [-0.25, 0, 0.25, 0.75]
    assert fit_encoding(training).transform([[1e308], [-1e308]]).ravel().tolist() == [100, -100]


def test_transform_is_nonexpansive_in_units_of_column_scales():
    rng = np.random.default_rng(0)
    x = rng.standard_cauchy((500, 3)) * [1e-3, 1, 1e6]
    preprocessor = fit_encoding(x)
    step = rng.normal(size=x.shape)
    displacement = preprocessor.transform(
        x + step * list(preprocessor.column_scales.values())
    ) - preprocessor.transform(x)
    assert np.all(np.abs(displacement) <= np.abs(step) + 1e-4)
    assert np.isclose(displacement, step, atol=1e-4).mean() > 0.95
    assert preprocessor.perturbation_mask is None


def test_column_names_and_values_match_after_normalization():
    preprocessor = fit_encoding(FRAME)
    other = FRAME.assign(color=[" RED", "blue", "red", ""] * 5, count=["10", "20", "30", "40"] * 5).rename(
        columns=str.upper
    )
    np.testing.assert_array_equal(preprocessor.transform(other.iloc[:, ::-1]), preprocessor.transform(FRAME))
    np.testing.assert_array_equal(preprocessor.transform(FRAME.to_numpy()), preprocessor.transform(FRAME))
    assert not preprocessor.transform(FRAME.assign(color="green"))[:, 3:6].any()


def test_categories_are_limited_by_frequency():
    frame = pd.DataFrame({"town": [f"town {number}" for number in range(500)] * 5 + ["city"] * 6})
    encoded = fit_encoding(frame).transform(frame)
    assert encoded.shape == (2506, 100)
    assert encoded[-1, 0] == 1


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (FRAME.drop(columns="size"), "lacks columns .*'size'"),
        (FRAME.assign(extra=1), "not trained on: 'extra'"),
        (FRAME.assign(size=[1, np.inf, 2, 3] * 5), "infinity in row 1"),
        (FRAME.assign(size=[1, 2, "big", 3] * 5), "text among its numbers in row 2"),
        (FRAME[:0], "0 rows"),
        (np.zeros((2, 1)), "X has 1 features, but QStrongClassifier is expecting 4 features as input"),
    ],
)
def test_invalid_rows_are_rejected_by_transform(x, message):
    with pytest.raises(InvalidDataError, match=message):
        fit_encoding(FRAME).transform(x)


@pytest.mark.parametrize(
    ("x", "scale", "message"),
    [
        ([[1, np.nan]], None, "NaN"),
        ([[1, 2], [3]], None, "differ in shape"),
        ([[1, "a"]], None, "DataFrame"),
        (pd.DataFrame({"a": ["1", "2", "3", "x"]}), None, "text among its numbers in row 3"),
        (pd.DataFrame({"a": pd.timedelta_range("1D", periods=2)}), None, "timedelta"),
        (pd.DataFrame({"a": [[1], [2]]}), None, "lists"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), None, "more than one column"),
        (FRAME, 0, "positive"),
        (FRAME, [1, 2, 3], "3 numbers for 2"),
        (FRAME, {"color": 1}, "numeric columns are 'size', 'count'"),
        (IMAGES, [1, 2, 3], "one scale"),
        (np.zeros((2, 3, 8, 3)), None, "could be"),
        (np.zeros((2, 9, 8, 7)), None, "could be"),
        (np.full((2, 8, 8), np.nan), None, "Image 0 contains NaN"),
        (np.zeros((0, 8, 8), np.uint8), None, "no pixels"),
    ],
)
def test_invalid_training_input_is_rejected(x, scale, message):
    with pytest.raises(QStrongError, match=message) as error:
        fit_encoding(x, scale)
    assert error.type is (InvalidDataError if scale is None else InvalidParameterError)


def test_every_layout_gives_channels_first_in_the_unit_interval():
    expected = IMAGES.astype(np.float32) / 255
    for x in (IMAGES, IMAGES.transpose(0, 2, 3, 1), expected, list(IMAGES)):
        preprocessor = fit_encoding(x)
        np.testing.assert_array_equal(preprocessor.transform(x), expected)
        assert (preprocessor.shape, preprocessor.units) == ((3, 6, 7), "pixels in [0, 1]")
    np.testing.assert_array_equal(fit_encoding(IMAGES[:, 0]).transform(IMAGES[:, 0]), expected[:, :1])


def test_pixels_are_scaled_by_the_training_range_without_clipping():
    x = np.linspace(-4, 12, 32).reshape(2, 4, 4)
    np.testing.assert_allclose(fit_encoding(x).transform(x * 2)[:, 0], (x * 2 + 4) / 16, rtol=1e-6)
    preprocessor = fit_encoding(IMAGES, scale=1)
    np.testing.assert_array_equal(preprocessor.transform(IMAGES), IMAGES)
    assert preprocessor.units == "pixel values as given"


def test_images_on_another_scale_or_of_another_size_are_rejected():
    for training, inputs in [(IMAGES, IMAGES / 255), (IMAGES / 255, IMAGES)]:
        with pytest.raises(InvalidDataError, match="scale that they had in training"):
            fit_encoding(training).transform(inputs)
    assert not fit_encoding(IMAGES).transform(np.zeros(IMAGES.shape)).any()
    with pytest.raises(InvalidDataError, match=r"image\[None\]"):
        fit_encoding(IMAGES).transform(IMAGES[0])


@pytest.mark.parametrize("x", [FRAME, IMAGES, IMAGES[:, 0, 0]], ids=["frame", "images", "array"])
def test_lazy_and_deserialized_transforms_match_the_eager_transform(x, monkeypatch):
    preprocessor = fit_encoding(x)
    expected = preprocessor.transform(x)
    assert expected.dtype == np.float32
    for restored in (
        deserialize_preprocessor(json.loads(json.dumps(preprocessor.to_json()))),
        pickle.loads(pickle.dumps(preprocessor)),
    ):
        np.testing.assert_array_equal(restored.transform(x), expected)
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 0)
    rows = preprocessor.transform_lazily(x)
    assert not isinstance(rows, np.ndarray)
    assert (len(rows), rows.shape) == (len(x), expected.shape)
    for index in (np.array([3, 0, 3]), slice(1, 3), -1):
        np.testing.assert_array_equal(rows[index], expected[index])


def iter_corruptions(saved):
    """Yield versions of `saved` in which one key, at any depth, is missing or has an invalid type."""
    for key, value in saved.items():
        if key not in ("unit", "keeps_missing_markers"):  # Format 1 has neither.
            yield from ({other: saved[other] for other in saved if other != key}, {**saved, key: None})
        yield from ({**saved, key: invalid} for invalid in (float("nan"), [[]]))
        if key == "columns":
            yield from ({**saved, key: [corrupted]} for column in value for corrupted in iter_corruptions(column))


@pytest.mark.parametrize("x", [FRAME, IMAGES], ids=["frame", "images"])
def test_corrupt_preprocessor_is_rejected(x):
    for saved in [None, *iter_corruptions(fit_encoding(x).to_json())]:
        with pytest.raises(CorruptModelError, match="corrupt"):
            deserialize_preprocessor(saved)


class PreprocessedCentroidClassifier(ClassifierMixin, BaseEstimator):
    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X, y):
        self.preprocessor_ = fit_encoding(X)
        self.n_features_in_ = self.preprocessor_.n_features
        self.classes_, class_indices = encode_labels(y)
        self.model_ = NearestCentroid().fit(self.preprocessor_.transform(X), class_indices)
        return self

    def predict(self, X):
        check_is_fitted(self)
        return self.classes_[self.model_.predict(self.preprocessor_.transform(X))]


@pytest.mark.filterwarnings("ignore")
def test_input_handling_follows_scikit_learn():
    estimator_checks.check_estimator(PreprocessedCentroidClassifier())


def test_unit_range_images_are_rejected_after_training_on_floats_up_to_255():
    images = np.random.default_rng(0).uniform(0, 255, (5, 6, 6))
    with pytest.raises(InvalidDataError, match="scale that they had in training"):
        fit_encoding(images).transform(images / 255)
    images[0] /= 255
    assert fit_encoding(images).transform(images[:1]).max() < 0.01


@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.coo_array, sparse.lil_array])
def test_sparse_input_equals_dense_input_up_to_the_limit(sparse_type):
    dense = np.random.default_rng(0).poisson(0.3, (50, 4)).astype(float)
    preprocessor = fit_encoding(sparse_type(dense))
    assert preprocessor == fit_encoding(dense)
    np.testing.assert_array_equal(preprocessor.transform(sparse_type(dense)), preprocessor.transform(dense))
    with pytest.raises(InvalidDataError, match="limit is 100,000,000"):
        fit_encoding(sparse_type((10_001, 10_000)))
