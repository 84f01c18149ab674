"""Readers for array files: NumPy's .npz, MNIST's IDX format and CIFAR-10's binary batches."""

import gzip
import math
import re
import struct
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from qstrong.data.dataset import Dataset
from qstrong.data.limits import check_limit
from qstrong.data.readers.errors import DECODER_ERRORS, IO_ERRORS, build_read_error, translate_read_errors
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items

CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_DOWNLOAD_HINT = "Download or copy it again."
_NPZ_HINT = "Save arrays of numbers or text, not Python objects, with numpy.savez(path, x=x, y=y)."
_IDX_NAME = re.compile(r"(?:^|[-_])(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?$", re.IGNORECASE)
_CIFAR_BATCH_NAMES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_PICKLED_CIFAR_NAMES = (
    "cifar-10-python.tar.gz",
    "cifar-10-python.tar",
    "cifar-10-batches-py",
    *(name.removesuffix(".bin") for name in _CIFAR_BATCH_NAMES),
)
_CIFAR_RECORD_SIZE = 1 + 3 * 32 * 32


def _build_dataset(x: np.ndarray, y: np.ndarray | None, path: Path) -> Dataset:
    if x.ndim < 2 or len(x) == 0:
        raise InvalidDataError(f"The inputs in {path} have shape {x.shape}. Save one row or image per example.")
    check_limit("rows", len(x), path)
    for role, array in (("inputs", x), ("labels", y)):
        if array is not None and array.dtype.kind not in "biufSU":
            raise InvalidDataError(
                f"The {role} in {path} have the dtype {array.dtype}. Save them as real numbers, booleans or text."
            )
    if y is not None:
        if y.shape not in ((len(x),), (len(x), 1)):
            raise InvalidDataError(
                f"{path} has {len(x):,} inputs, but labels of shape {y.shape}. Save one label per input, not one-hot."
            )
        with translate_read_errors(path, "Save the labels as UTF-8 text.", (UnicodeDecodeError,)):
            y = (np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y).ravel()
        # pandas cannot group by float16 or longdouble, or by values in a non-native byte order.
        y = y.astype(np.int64 if y.dtype == np.uint8 else float if y.dtype.kind == "f" else y.dtype.newbyteorder("="))
    return Dataset(x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")), y, np.arange(len(x)))


def _combine_splits(train: Dataset | None, test: Dataset | None, empty_message: str) -> Dataset:
    """Return `train` with `test` attached, or `test` alone. Raise `empty_message` if both are None."""
    if train is not None:
        return replace(train, test=test)
    if test is None:
        raise InvalidDataError(empty_message)
    return test


def read_npz(path: Path) -> Dataset:
    with translate_read_errors(path, _NPZ_HINT, DECODER_ERRORS):
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        check_limit("bytes", sum(member.file_size for member in members.values()), path)
        arrays = {}
        for name, member in members.items():
            if re.fullmatch("[xy](_train|_test)?", key := name.lower()):
                if key in arrays:
                    raise InvalidDataError(f"{path} has two arrays named {key!r} in different case. Remove one.")
                with translate_read_errors(path, _NPZ_HINT, DECODER_ERRORS), archive.open(member) as file:
                    arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    train_suffix = "_train" if "x_train" in arrays else ""
    splits = {
        suffix: _build_dataset(arrays[f"x{suffix}"], arrays.get(f"y{suffix}"), path)
        for suffix in (train_suffix, "_test")
        if f"x{suffix}" in arrays
    }
    if len({split.x.shape[1:] for split in splits.values()}) > 1:
        raise InvalidDataError(f"The training and test inputs in {path} differ in shape. Save both in one layout.")
    empty_message = (
        f"{path} contains {format_items(members) or 'no arrays'}. Name the arrays x and y, or x_train and y_train."
    )
    dataset = _combine_splits(splits.get(train_suffix), splits.get("_test"), empty_message)
    used_keys = {prefix + suffix for prefix in "xy" for suffix in splits}
    if unused_names := [name for name in members if name.lower() not in used_keys]:
        return dataset.add_notes(f"Did not use the arrays {format_items(unused_names)}.")
    return dataset


def _read_idx_array(path: Path) -> np.ndarray:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with translate_read_errors(path, _DOWNLOAD_HINT, (*IO_ERRORS, struct.error)), open_file(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise build_read_error(path, "it is not an IDX file of unsigned bytes", _DOWNLOAD_HINT)
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        check_limit("bytes", math.prod(shape), path)
        content = file.read(math.prod(shape) + 1)
    if len(content) != math.prod(shape):
        raise build_read_error(path, f"its length does not match the shape {shape} in its header", _DOWNLOAD_HINT)
    with translate_read_errors(path, _DOWNLOAD_HINT, (ValueError,)):  # NumPy limits the number of axes.
        return np.frombuffer(content, np.uint8).reshape(shape).copy()


def find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Return the IDX files in `directory` or in torchvision's subdirectories, by (split, "images" or "labels")."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(
        path for name in ("", "raw", "MNIST/raw") for path in (directory / name).glob("*[bB][yY][tT][eE]*")
    ):
        if (match := _IDX_NAME.search(path.name)) and path.is_file() and not path.name.startswith("."):
            key = ("train" if match[1].lower() == "train" else "test", match[2].lower())
            if not files.setdefault(key, path).name.startswith(path.name[: match.end(2)]):
                raise InvalidDataError(
                    f"{directory} contains both {files[key].name} and {path.name}. Keep one dataset per directory."
                )
    return files


def read_idx(directory: Path) -> Dataset:
    files = find_idx_files(directory)

    def read_split(name: str) -> Dataset | None:
        image_path, label_path = files.get((name, "images")), files.get((name, "labels"))
        if image_path is None:
            return None
        images = _read_idx_array(image_path)
        return _build_dataset(images, _read_idx_array(label_path) if label_path else None, image_path)

    empty_message = f"{directory} has IDX labels but no images. Add the image files."
    return _combine_splits(read_split("train"), read_split("test"), empty_message)


def find_cifar_batches(directory: Path) -> Path | None:
    """Return the path that has CIFAR-10's batches: `directory`, the extracted archive in it, or the archive in it."""
    for candidate in (directory, directory / "cifar-10-batches-bin"):
        if any((candidate / name).is_file() for name in _CIFAR_BATCH_NAMES):
            return candidate
    return directory / CIFAR_ARCHIVE if (directory / CIFAR_ARCHIVE).is_file() else None


def reject_pickled_cifar(path: Path) -> None:
    """Raise InvalidDataError if `path` is, or is a directory that contains, torchvision's download of CIFAR-10."""
    if path.name in _PICKLED_CIFAR_NAMES or any((path / name).exists() for name in _PICKLED_CIFAR_NAMES):
        raise InvalidDataError(
            f"{path} holds the Python version of CIFAR-10, which is pickled, and unpickling a file can run code. "
            f"Pass the binary version ({CIFAR_ARCHIVE} or cifar-10-batches-bin), or 'cifar10' to download it."
        )


def read_cifar(path: Path) -> Dataset:
    """Read a directory of CIFAR-10 batches, or the official archive without extracting it."""
    with translate_read_errors(path, _DOWNLOAD_HINT, IO_ERRORS):
        if path.is_dir():
            batches = {name: (path / name).read_bytes() for name in _CIFAR_BATCH_NAMES if (path / name).is_file()}
        else:
            with tarfile.open(path) as archive:
                members = (member for member in archive if Path(member.name).name in _CIFAR_BATCH_NAMES)
                files = ((Path(member.name).name, archive.extractfile(member)) for member in members)
                batches = {name: file.read() for name, file in files if file}
    if missing_names := [name for name in _CIFAR_BATCH_NAMES if name not in batches]:
        raise build_read_error(path, f"it lacks {format_items(missing_names)}", _DOWNLOAD_HINT)
    for name, content in batches.items():
        if not content or len(content) % _CIFAR_RECORD_SIZE or max(content[::_CIFAR_RECORD_SIZE]) > 9:
            raise build_read_error(path, f"{name} is truncated or is not a CIFAR-10 batch", _DOWNLOAD_HINT)

    def build_split(names: list[str]) -> Dataset:
        content = np.concatenate([np.frombuffer(batches.pop(name), np.uint8) for name in names])
        records = content.reshape(-1, _CIFAR_RECORD_SIZE)
        return _build_dataset(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], path)

    return replace(build_split(_CIFAR_BATCH_NAMES[:-1]), test=build_split(_CIFAR_BATCH_NAMES[-1:]))
