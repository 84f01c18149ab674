import pandas as pd
import pytest
from PIL import Image

from qstrong.data import fit_encoding, limits, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
)

FRAME = pd.DataFrame({"a": [0.5, 1.5, 2.5, 3.5], "site": ["a/b", None, "a/b", "c"], "y": ["007", "007", "7", "7"]})


@pytest.mark.parametrize("partition_columns", [["y"], ["site", "y"]])
def test_partitioned_directory(tmp_path, partition_columns):
    FRAME.to_parquet(tmp_path / "table.parquet", partition_cols=partition_columns)
    training = load_training_data(tmp_path / "table.parquet", target="y")
    for dataset in (training, load_inputs(tmp_path / "table.parquet", fit_encoding(training.x), target="y")):
        actual = dataset.x.assign(y=dataset.y).sort_values("a", ignore_index=True)
        pd.testing.assert_frame_equal(actual.astype({"site": "str", "y": "str"}), FRAME)


def test_directory_of_parts(tmp_path, monkeypatch):
    for index in range(2):
        FRAME[2 * index : 2 * index + 2].to_parquet(tmp_path / f"part-{index}.snappy.parquet")
    for name in ("_SUCCESS", ".part-0.snappy.parquet.crc", "README.md"):
        (tmp_path / name).touch()
    dataset = load_training_data(tmp_path, target="y")
    assert dataset.x["a"].tolist() == FRAME["a"].tolist()
    assert "Ignored files that are not Parquet: 'README.md'." in dataset.notes
    monkeypatch.setitem(limits.LIMITS, "rows", 3)
    with pytest.raises(InvalidDataError, match="4 rows, and the limit is 3"):
        load_training_data(tmp_path, target="y")


@pytest.mark.parametrize(
    ("second_name", "second_frame", "message"),
    [
        ("train-1.parquet", FRAME.assign(b=1), "differ in the columns 'b'"),
        ("test-0.parquet", FRAME, "several splits"),
        ("old/train-0.parquet", FRAME, "'old', which is not a partition"),
        ("_delta_log/0.parquet", FRAME, "Delta table"),
    ],
)
def test_directory_of_several_tables_is_rejected(tmp_path, second_name, second_frame, message):
    FRAME.to_parquet(tmp_path / "train-0.parquet")
    (tmp_path / second_name).parent.mkdir(exist_ok=True)
    second_frame.to_parquet(tmp_path / second_name)
    with pytest.raises(InvalidDataError, match=message):
        load_training_data(tmp_path, target="y")


def test_image_directory_with_parquet_metadata_is_read_as_images(tmp_path):
    FRAME.to_parquet(tmp_path / "metadata.parquet")
    for label in ("cat", "dog"):
        (tmp_path / label).mkdir()
        Image.new("L", (8, 8), ord(label[0])).save(tmp_path / label / "0.png")
    assert load_training_data(tmp_path).y.tolist() == ["cat", "dog"]
