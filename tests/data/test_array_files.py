import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pooch
import pytest

from qstrong.data import fit_encoding, load_inputs, load_training_data
from qstrong.data.readers import builtin
from qstrong.exceptions import (
    InputNotFoundError,
    InvalidDataError,
    InvalidParameterError,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2], dtype=np.uint8)


def write_idx(directory, pattern="{}-{}-idx{}-ubyte.gz"):
    directory.mkdir(parents=True, exist_ok=True)
    for split, rows in [("train", slice(4)), ("t10k", slice(4, 6))]:
        for role, array in [("images", IMAGES[rows]), ("labels", LABELS[rows])]:
            content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
            path = directory / pattern.format(split, role, array.ndim)
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def assert_expected_splits(dataset):
    np.testing.assert_array_equal(dataset.x, IMAGES[:4])
    np.testing.assert_array_equal(dataset.test.x, IMAGES[4:])
    assert (dataset.y.tolist(), dataset.test.y.tolist()) == ([0, 1, 2, 0], [1, 2])


def test_digits_dataset_is_loaded():
    dataset = load_training_data("digits")
    assert (dataset.x.shape, dataset.x.min(), dataset.x.max(), dataset.test) == ((1797, 8, 8), 0, 1, None)
    assert dataset.take([12, 3]).y.tolist() == [2, 3]


@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "emnist-digits-{}-{}-idx{}-ubyte"])
def test_idx_directory_is_read(tmp_path, pattern):
    write_idx(tmp_path, pattern)
    dataset = load_training_data(str(tmp_path))
    assert_expected_splits(dataset)
    np.testing.assert_array_equal(load_inputs(str(tmp_path), fit_encoding(dataset.x)).x, IMAGES[4:])


@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte.gz", "{}-{}-idx{}-ubyte"])
def test_truncated_idx_file_error_names_the_file(tmp_path, pattern):
    write_idx(tmp_path, pattern)
    path = tmp_path / pattern.format("train", "images", 3)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InvalidDataError, match=r"train-images.*Download or copy it again"):
        load_training_data(str(tmp_path))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local directory that replaces the download server."""
    directory = tmp_path / "site"
    write_idx(directory)
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.iterdir()}
    monkeypatch.setitem(builtin.DOWNLOADS, "mnist", (f"{directory}/", checksums))
    monkeypatch.setattr(builtin, "_RETRY_COUNT", 0)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: lambda url, to, _: shutil.copy(url, to))
    return directory


def test_download_is_cached(mirror):
    assert_expected_splits(load_training_data("mnist"))
    shutil.rmtree(mirror)
    assert_expected_splits(load_training_data("MNIST"))


def test_checksum_mismatch_and_download_failure_are_reported(mirror):
    for path in mirror.iterdir():
        path.write_text("Please sign in")
    with pytest.raises(InputNotFoundError, match="checksum mismatch"):
        load_training_data("mnist")
    shutil.rmtree(mirror)
    with pytest.raises(InputNotFoundError, match=r"Cannot download.*pass their directory instead of 'mnist'"):
        load_training_data("mnist")


def test_cifar_batches_and_archive_are_read(tmp_path):
    directory = tmp_path / "cifar-10-batches-bin"
    directory.mkdir()
    images = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)
    for label, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        (directory / f"{name}.bin").write_bytes(bytes([label]) + images[label].tobytes())
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    for source in (tmp_path, directory, tmp_path / "cifar-10-binary.tar.gz"):
        dataset = load_training_data(str(source))
        np.testing.assert_array_equal(np.concatenate([dataset.x, dataset.test.x]), images)
        assert (dataset.y.tolist(), dataset.test.y.tolist()) == ([0, 1, 2, 3, 4], [5])
    (directory / "data_batch_2.bin").write_bytes(b"short")
    with pytest.raises(InvalidDataError, match=r"data_batch_2\.bin is truncated"):
        load_training_data(str(directory))


@pytest.mark.parametrize("name", ["cifar-10-batches-py/data_batch_1", "test_batch", "cifar-10-python.tar.gz"])
def test_pickled_cifar_is_rejected(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps({"labels": [0]}))
    for source in {tmp_path, path.parent, *([path] if path.suffix else [])}:
        with pytest.raises(InvalidDataError, match=r"pickled.*cifar-10-binary\.tar\.gz"):
            load_training_data(source)


def test_npz_arrays_are_read(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=IMAGES[:4], y_train=LABELS[:4, None], x_test=IMAGES[4:], y_test=LABELS[4:])
    assert_expected_splits(load_training_data(str(path)))
    np.savez_compressed(path, X=np.eye(2), y=[b"a", b"b"])
    assert load_training_data(str(path)).y.tolist() == ["a", "b"]
    np.savez(path, x=np.eye(2))
    assert load_inputs(str(path), fit_encoding(np.eye(2))).y is None


@pytest.mark.parametrize(("dtype", "expected"), [(">i4", np.int32), (np.float16, float), (np.longdouble, float)])
def test_npz_labels_get_a_dtype_that_pandas_supports(tmp_path, dtype, expected):
    np.savez(tmp_path / "a.npz", x=IMAGES.astype(">f4"), y=LABELS.astype(dtype))
    dataset = load_training_data(tmp_path / "a.npz")
    assert (dataset.x.dtype, dataset.y.dtype, dataset.y.tolist()) == (np.float32, expected, LABELS.tolist())


def test_unused_npz_arrays_are_noted(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS, x=IMAGES, x_val=IMAGES)
    assert load_training_data(tmp_path / "a.npz").notes == ("Did not use the arrays 'x', 'x_val'.",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES}, "no labels"),
        ({"arr_0": IMAGES}, "contains 'arr_0'. Name the arrays x and y"),
        ({"x": IMAGES, "y": LABELS[:5]}, "one label per input"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "not Python objects"),
        ({"x": IMAGES, "y": LABELS.astype("datetime64[D]")}, "labels .* have the dtype datetime64"),
        ({"x": IMAGES, "y": np.zeros(6, "i4,i4")}, "labels .* have the dtype"),
        ({"x": IMAGES * 1j, "y": LABELS}, "inputs .* have the dtype complex"),
        ({"x": IMAGES, "X": IMAGES, "y": LABELS}, "two arrays named 'x'"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InvalidDataError, match=message):
        load_training_data(str(tmp_path / "a.npz"))


def test_missing_or_unsupported_source_is_rejected(tmp_path):
    with pytest.raises(InputNotFoundError, match="'digits', 'mnist', 'cifar10'"):
        load_training_data(str(tmp_path / "absent.csv"))
    (tmp_path / "old.xls").touch()
    with pytest.raises(InvalidDataError, match=r"Save a table as .*\.xlsx"):
        load_training_data(str(tmp_path / "old.xls"))
    with pytest.raises(InvalidParameterError, match="not a table"):
        load_training_data("digits", target="label")
