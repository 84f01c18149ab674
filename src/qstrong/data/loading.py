"""Identifying the format of a data source, and loading it for training or for a fitted model."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qstrong.data.dataset import Dataset
from qstrong.data.labels import find_missing_labels, match_labels_to_classes
from qstrong.data.limits import check_limit
from qstrong.data.paths import expand_home
from qstrong.data.preprocessing.base import Preprocessor
from qstrong.data.preprocessing.image import ImagePreprocessor, fit_image_preprocessor
from qstrong.data.preprocessing.table import TablePreprocessor
from qstrong.data.readers.array_files import (
    CIFAR_ARCHIVE,
    find_cifar_batches,
    find_idx_files,
    read_cifar,
    read_idx,
    read_npz,
    reject_pickled_cifar,
)
from qstrong.data.readers.builtin import BUILTIN_LOADERS
from qstrong.data.readers.images.image_folder import IMAGE_SUFFIXES, read_training_images, read_unconverted_images
from qstrong.data.readers.images.model_inputs import map_to_training_range, read_image_inputs
from qstrong.data.readers.tabular.formats import TABLE_SUFFIXES
from qstrong.data.readers.tabular.model_inputs import read_table_inputs
from qstrong.data.readers.tabular.parquet import is_parquet_directory
from qstrong.data.readers.tabular.training_data import read_training_table
from qstrong.exceptions import InputNotFoundError, InvalidDataError, InvalidParameterError
from qstrong.utils.messages import format_items, format_option

type _SourceType = Literal["builtin", "cifar", "idx", "npz", "table", "image_file", "image_directory"]

_SOURCE_TYPE_BY_SUFFIX: dict[str, _SourceType] = {
    ".npz": "npz",
    **dict.fromkeys(TABLE_SUFFIXES, "table"),
    **dict.fromkeys(IMAGE_SUFFIXES, "image_file"),
}


def _identify_source(source: str | Path) -> tuple[_SourceType, Path]:
    """Return the type and path of `source`. An existing path takes precedence over a built-in dataset's name."""
    path = expand_home(source)
    if not str(source) or not path.exists():
        name = str(source).lower().replace("-", "")
        if name in BUILTIN_LOADERS:
            return "builtin", Path(name)
        raise InputNotFoundError(
            f"There is no file or directory {str(source)!r}. Pass a path, or one of {format_items(BUILTIN_LOADERS)}."
        )
    if path.is_dir():
        if cifar_path := find_cifar_batches(path):
            return "cifar", cifar_path
        if find_idx_files(path):
            return "idx", path
        return "table" if is_parquet_directory(path, IMAGE_SUFFIXES) else "image_directory", path
    if path.name == CIFAR_ARCHIVE:
        return "cifar", path
    if source_type := _SOURCE_TYPE_BY_SUFFIX.get(path.suffix.lower()):
        return source_type, path
    reject_pickled_cifar(path)
    raise InvalidDataError(
        f"{path} has an unsupported file type. Save a table as .csv, .tsv, .xlsx or .parquet and arrays as .npz, "
        "or pass a directory of images."
    )


def _read_arrays(source_type: _SourceType, path: Path) -> Dataset:
    if source_type == "builtin":
        return BUILTIN_LOADERS[path.name]()
    return {"npz": read_npz, "idx": read_idx, "cifar": read_cifar}[source_type](path)


def _read_test_arrays(source_type: _SourceType, path: Path) -> Dataset:
    """Read the test split if there is one, else all rows. The result has no labels if any is missing."""
    dataset = _read_arrays(source_type, path)
    dataset = dataset if dataset.test is None else dataset.test.add_notes("Read the test split.")
    if dataset.y is not None and len(missing_indices := find_missing_labels(dataset.y)):
        note = f"Row {missing_indices[0]} has no label (it is empty or NaN), so the labels are not used."
        return replace(dataset, y=None).add_notes(note)
    return dataset


def _select_labeled_rows(dataset: Dataset, path: Path, skip_unlabeled: bool) -> Dataset:
    """Return the rows of each split that have a label. Raise for an unlabeled training row unless `skip_unlabeled`."""
    if skip_unlabeled and dataset.test is not None:
        test_set = _select_labeled_rows(dataset.test, path, skip_unlabeled)
        if skipped_count := len(dataset.test) - len(test_set):
            dataset = replace(dataset, test=test_set).add_notes(f"Skipped {skipped_count:,} unlabeled test row(s).")
    assert dataset.y is not None
    if not len(missing_indices := find_missing_labels(dataset.y)):
        return dataset
    if not skip_unlabeled:
        raise InvalidDataError(
            f"The label is missing (empty or NaN) in row {missing_indices[0]} of {path}. Fill it in, or pass "
            f"{format_option('skip_unlabeled', True)}."
        )
    if len(missing_indices) == len(dataset):
        raise InvalidDataError(f"{path} has a split in which every label is missing (empty or NaN). Fill them in.")
    note = f"Skipped {len(missing_indices):,} row(s) without a label, first row {missing_indices[0]}."
    return dataset.take(np.delete(np.arange(len(dataset)), missing_indices)).add_notes(note)


def load_training_data(
    source: str | Path,
    *,
    target: str | None = None,
    text: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    image_size: int | None = None,
    with_labels: bool = True,
    with_text: bool = False,
    skip_unlabeled: bool = False,
) -> Dataset:
    """Load labeled data from a file, a directory or a built-in dataset.

    For a table, the separator, header row, number format and column types are detected. Columns that are empty, hold
    IDs or free text, or leak the target are excluded, and `Dataset.notes` names them.

    Args:
        source: A CSV, TSV, Excel, Parquet or .npz file; a directory of Parquet files, of IDX files, of CIFAR-10
            batches, or with one subdirectory of images per class; or "digits", "mnist" or "cifar10". The last two are
            downloaded on first use.
        target: The name of a table's label column.
        text: The name of a table's column to read as text, as the only column of `x`.
        drop: Table columns to exclude.
        keep: Table columns to use although they would be excluded or rejected. If it names the target, labels such as
            "NA" and "[a, b]" are classes, and not missing values or lists.
        image_size: The side length in pixels to which image files are resized. By default, images of one size up to
            64 × 64 keep that size, and others are resized to 64 × 64.
        with_labels: Whether the source must have labels. Pass False if only the inputs are needed.
        with_text: Whether to keep a table's free-text columns, which `find_label_issues` uses.
        skip_unlabeled: Whether to skip the rows that have no label, instead of raising. The others keep their IDs.

    Returns:
        The training data. Its `test` attribute holds the source's predefined test split, if there is one.

    Raises:
        InputNotFoundError: `source` does not exist, or cannot be downloaded.
        InvalidDataError: The data is malformed, ambiguous, or above a size limit.
        InvalidParameterError: A parameter is invalid, or does not apply to `source`.
        MissingDependencyError: The file format needs an extra that is not installed.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "birds.csv")
        ...     _ = path.write_text("id,mass,species\\n1,3750 g,owl\\n2,950 g,hawk\\n3,3800 g,owl\\n4,990 g,hawk\\n")
        ...     dataset = load_training_data(path, target="species")
        >>> dataset.x["mass"].tolist(), dataset.y.tolist()
        ([3750.0, 950.0, 3800.0, 990.0], ['owl', 'hawk', 'owl', 'hawk'])
        >>> dataset.notes
        ("Excluded column 'id': it is a row number or an ID. To use it, pass keep=['id'].",)
    """
    if image_size is not None:
        if not isinstance(image_size, Integral) or image_size < 4:
            raise InvalidParameterError(f"The image size must be an integer of at least 4 pixels, not {image_size!r}.")
        check_limit("pixels per image", image_size**2, f"An image size of {image_size}")
    source_type, path = _identify_source(source)
    if source_type == "table":
        dataset = read_training_table(
            path,
            target=target,
            text=text,
            drop=drop,
            keep=keep,
            with_labels=with_labels,
            with_text=with_text,
            skip_unlabeled=skip_unlabeled,
        )
    elif target is not None or text is not None or drop or keep:
        options = ", ".join(map(format_option, ("target", "drop", "keep", *["text"] * (text is not None))))
        raise InvalidParameterError(f"{source} is not a table, so the column options ({options}) do not apply.")
    elif source_type == "image_file":
        raise InvalidDataError(
            f"{path} is one image. To train, pass a directory with one subdirectory of images per class."
        )
    elif source_type == "image_directory":
        return read_training_images(path, image_size, with_labels)
    else:
        dataset = _read_arrays(source_type, path)
    if with_labels and dataset.y is None:
        raise InvalidDataError(f"{path} has no labels. Add the array y to the .npz file, or the IDX file of labels.")
    if dataset.test is not None and dataset.test.y is None:
        dataset = replace(dataset, test=None).add_notes("Did not use the test inputs: they have no labels.")
    if with_labels and source_type == "npz":
        dataset = _select_labeled_rows(dataset, path, skip_unlabeled)
    if image_size is not None:
        dataset = dataset.add_notes("The image size was not used: it applies only to directories of image files.")
    return dataset


def load_inputs(
    source: str | Path, encoding: Preprocessor, *, target: str | None = None, classes: Any = None
) -> Dataset:
    """Load inputs for a fitted model: the test split of `source` if it has one, else all of it.

    A table's columns are matched by name and parsed with their types and units from training. Image files are
    converted to the size, channels and pixel range of the training images.

    Args:
        source: Any source that `load_training_data` accepts, or one image file.
        encoding: The preprocessor that `fit_encoding` fitted to the training data.
        target: The name of the label column. The table need not have it.
        classes: The model's classes. A label that matches one takes its spelling and type.

    Returns:
        A dataset whose `x` is valid input for `encoding.transform`. Its `y` is None if any label is missing.

    Raises:
        InputNotFoundError: `source` does not exist, or cannot be downloaded.
        InvalidDataError: The data is malformed, or its type, columns or units differ from the training data's.
        MissingDependencyError: The file format needs an extra that is not installed.

    Examples:
        >>> from qstrong.data import fit_encoding
        >>> encoding = fit_encoding(load_training_data("digits").x)
        >>> encoding.transform(load_inputs("digits", encoding).x).shape
        (1797, 1, 8, 8)
    """
    source_type, path = _identify_source(source)
    if source_type == "table" and isinstance(encoding, TablePreprocessor):
        dataset = read_table_inputs(path, encoding, target, classes)
    elif source_type in ("image_file", "image_directory") and isinstance(encoding, ImagePreprocessor):
        dataset = read_image_inputs(path, encoding)
    elif source_type == "npz" or (source_type != "table" and isinstance(encoding, ImagePreprocessor)):
        dataset = _read_test_arrays(source_type, path)
        # An .npz file has no conventional pixel range, so its values are used as given.
        if source_type != "npz" and isinstance(encoding, ImagePreprocessor):
            dataset = map_to_training_range(dataset, encoding, 255 if dataset.x.dtype == np.uint8 else 1)
    else:
        raise InvalidDataError(
            f"{source} is a table, but the model was trained on images. Pass images."
            if source_type == "table"
            else f"The model was trained on a table, and {source} is not one. Pass a table file with the same columns."
        )
    if classes is None:
        return dataset
    return replace(dataset, y=match_labels_to_classes(dataset.y, np.asarray(classes)))


def load_tensor_inputs(source: str | Path, use_training_split: bool = False) -> tuple[Dataset, bool]:
    """Load floating-point inputs for a model without a `Preprocessor`: the test split if there is one, else all rows.

    Images are converted as by torchvision's `ToTensor`. Other arrays of an .npz file keep their values and shape.
    `use_training_split` reads the training split instead.

    Returns:
        The dataset, and whether its inputs are pixels in [0, 1].
    """
    source_type, path = _identify_source(source)
    if source_type == "table":
        raise InvalidDataError(
            f"{source} is a table, and the model does not record how to encode its columns. Save its numeric inputs "
            "and labels with numpy.savez(path, x=x, y=y), or pass a package.module:factory that returns a Dataset."
        )
    is_image_files = source_type in ("image_file", "image_directory")
    read_arrays = _read_arrays if use_training_split else _read_test_arrays
    dataset = read_unconverted_images(path, use_training_split) if is_image_files else read_arrays(source_type, path)
    x = dataset.x
    if source_type != "npz" or (x.dtype == np.uint8 and x.ndim in (3, 4)):
        images = fit_image_preprocessor(x, scale=None).transform_lazily(x)
        note = f"The model receives pixels in [0, 1], with the shape {images.shape[1:]}."
        return replace(dataset, x=images).add_notes(note), True
    if x.dtype.kind not in "biuf":
        raise InvalidDataError(f"The inputs in {source} have the dtype {x.dtype}. Save them as numbers.")
    return dataset if x.dtype.kind == "f" else replace(dataset, x=x.astype(np.float64)), False
