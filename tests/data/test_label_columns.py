"""Rows with no label, and rows with several."""

import numpy as np
import pandas as pd
import pytest

from qstrong.data import encode_labels, load_training_data
from qstrong.exceptions import InvalidDataError, InvalidParameterError


@pytest.fixture
def write_labels(tmp_path):
    def write_table(labels):
        frame = pd.DataFrame({"kind": labels, "other": "a", "mass": np.arange(len(labels)) / 2})
        frame.to_csv(tmp_path / "table.csv", index=False)
        return tmp_path / "table.csv"

    return write_table


@pytest.mark.parametrize(
    "y",
    [
        [["a", "b"], ["a"], []],
        ["a", ["a", "b"]],
        [{"a"}, {"b"}],
        pd.Series([("a", "b"), ("a", "c")]),
        pd.Series([np.array([1]), np.array([1, 2])]),
    ],
)
def test_lists_of_labels_are_rejected(y):
    with pytest.raises(InvalidDataError, match="y holds lists of labels"):
        encode_labels(y)


@pytest.mark.parametrize("y", [np.eye(3), pd.DataFrame({"first": ["a", "b"], "second": ["a", "a"]})])
def test_several_label_columns_are_rejected(y):
    with pytest.raises(InvalidDataError, match="several annotators"):
        encode_labels(y)


@pytest.mark.parametrize("target", ["kind,other", "Kind, other", ["kind", "other"]])
def test_several_targets_are_rejected(write_labels, target):
    with pytest.raises(InvalidParameterError, match=r"'kind', 'other'.*several annotators"):
        load_training_data(write_labels(["a", "b"]), target=target)


@pytest.mark.parametrize(
    "labels",
    [["[a, b]", "[a]"], ["a", "{a,b}"], ["['a' 'b']", "['a']"], ["[1, 2]", "[1, 3]"], ["a", "b", "c", "a;b", "b;c"]],
)
def test_cells_with_lists_are_rejected_unless_kept(write_labels, labels):
    with pytest.raises(InvalidDataError, match=r"lists of labels.*keep=\['kind'\]"):
        load_training_data(write_labels(labels), target="kind")
    assert load_training_data(write_labels(labels), target="kind", keep=["kind"]).y.tolist() == labels


@pytest.mark.parametrize(
    "labels", [["[0, 10]", "[11, 20]"], ["[0,5]", "(5,10]"], ["[yes]", "[no]"], ["Paris, TX", "Paris, France"]]
)
def test_intervals_and_names_with_commas_are_classes(write_labels, labels):
    assert load_training_data(write_labels(labels), target="kind").y.tolist() == labels


def test_parquet_list_column_is_rejected(tmp_path):
    pd.DataFrame({"kind": [["a"], ["a", "b"]], "mass": [1, 2]}).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(InvalidDataError, match="Column 'kind' holds lists of labels"):
        load_training_data(tmp_path / "table.parquet", target="kind")


def test_unlabeled_table_rows_are_skipped_on_request(write_labels):
    path = write_labels(["1", None, "2", "NA", "1"])
    with pytest.raises(InvalidDataError, match=r"no label in row 3.*skip_unlabeled=True"):
        load_training_data(path, target="kind")
    dataset = load_training_data(path, target="kind", skip_unlabeled=True)
    assert (dataset.rows.tolist(), dataset.y.tolist()) == ([0, 2, 4], [1, 2, 1])
    assert dataset.x["mass"].tolist() == dataset.cells["mass"].tolist() == [0, 1, 2]
    assert "Skipped 2 row(s) without a label, first row 3." in dataset.notes
    assert load_training_data(path, target="kind", keep=["kind"], skip_unlabeled=True).rows.tolist() == [0, 2, 3, 4]
    with pytest.raises(InvalidDataError, match="no label in any row"):
        load_training_data(write_labels([None, "NA"]), target="kind", skip_unlabeled=True)


def test_unlabeled_array_rows_are_skipped_on_request(tmp_path):
    x, path = np.arange(6.0).reshape(3, 2), tmp_path / "arrays.npz"
    np.savez(path, x_train=x, y_train=[0, np.nan, 1], x_test=x, y_test=[np.nan, 0, 1])
    with pytest.raises(InvalidDataError, match=r"row 1 .*skip_unlabeled=True"):
        load_training_data(path)
    dataset = load_training_data(path, skip_unlabeled=True)
    assert (dataset.rows.tolist(), dataset.test.rows.tolist()) == ([0, 2], [1, 2])
    np.testing.assert_array_equal(dataset.x, x[[0, 2]])
