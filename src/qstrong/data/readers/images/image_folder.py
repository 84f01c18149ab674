"""The reader for image directories with one subdirectory per class (torchvision's `ImageFolder` layout)."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from qstrong.data.dataset import Dataset
from qstrong.data.labels import match_labels_to_classes
from qstrong.data.limits import check_limit
from qstrong.data.parsing.text import format_cell
from qstrong.data.parsing.type_inference import infer_typed_labels
from qstrong.data.pixel_conversion import PixelConversion
from qstrong.data.readers.array_files import reject_pickled_cifar
from qstrong.exceptions import InvalidDataError
from qstrong.utils.messages import format_items
lazy from qstrong.data.readers.images.decoding import ImageSetInfo, decode_images, inspect_images
lazy from qstrong.data.readers.images.samples import UINT8_FORMAT
lazy from qstrong.data.readers.images.white_levels import infer_white_levels

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_HEIC_SUFFIXES = {".heic", ".heif"}
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_TRAIN_NAMES, _TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_DEFAULT_IMAGE_SIZE = 64


def _filter_visible_names(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES)


def _has_subdirectory(directory: Path) -> bool:
    return any(path.is_dir() for path in directory.glob("[!.]*"))


def _raise_listing_error(error: OSError) -> None:
    raise InvalidDataError(f"Cannot list {error.filename}: {error.strerror}. Fix its permissions or move it.")


def _find_images(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the images at any depth below `directory` in a deterministic order, and notes on what was skipped."""
    image_paths: list[Path] = []
    other_paths: list[Path] = []
    empty_names, visited = [], set()
    for parent_name, subdirectories, file_names in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        parent = Path(parent_name)
        visited.add(parent.resolve())
        subdirectories[:] = [
            name for name in _filter_visible_names(subdirectories) if (parent / name).resolve() not in visited
        ]
        for path in (parent / name for name in _filter_visible_names(file_names)):
            if path.suffix.lower() in _HEIC_SUFFIXES:
                raise InvalidDataError(f"{path} is in the unsupported HEIC format. Export such images as JPEG.")
            (image_paths if path.suffix.lower() in IMAGE_SUFFIXES else other_paths).append(path)
        if parent.parent == directory and not subdirectories and not (image_paths and image_paths[-1].parent == parent):
            empty_names.append(parent.name)
        check_limit("rows", len(image_paths), directory)
    if not image_paths:
        reject_pickled_cifar(directory)
        raise InvalidDataError(
            f"{directory} contains no images, IDX files or CIFAR-10 batches. Pass a directory with one subdirectory "
            "of images per class or, for a table or .npz, the file itself."
        )
    notes = [f"Skipped directories without images: {format_items(empty_names, 5)}."] if empty_names else []
    if other_paths:
        relative_paths = (path.relative_to(directory) for path in other_paths)
        notes.append(f"Skipped files that are not images: {format_items(relative_paths, 5)}.")
    return image_paths, notes


def _find_split_directories(root: Path) -> tuple[Path, Path | None, list[str]]:
    """Return the training directory, the test directory if there is one, and a note on their unused siblings."""
    names = _filter_visible_names([path.name for path in root.iterdir() if path.is_dir()])
    directories = {name.lower(): root / name for name in names}
    train = next((directories[name] for name in _TRAIN_NAMES if name in directories), None)
    test = next((directories[name] for name in _TEST_NAMES if name in directories), None)
    # With the siblings "car" and "bus", a directory "train" that has no subdirectories is a class.
    if train is None or not (set(directories) <= {*_TRAIN_NAMES, *_TEST_NAMES} or _has_subdirectory(train)):
        return root, None, []
    unused_names = [directory.name for directory in directories.values() if directory not in (train, test)]
    notes = [f"Skipped the directories {format_items(unused_names, 5)} next to {train.name!r}."] if unused_names else []
    return train, test, notes


def _infer_labels(paths: list[Path], directory: Path) -> np.ndarray | None:
    """Return the name of each path's top-level subdirectory in `directory`, or None if any path is in none."""
    if any(path.parent == directory for path in paths):
        return None
    return infer_typed_labels(pd.Categorical([format_cell(path.parts[len(directory.parts)]) for path in paths]))


def _decode_dataset(
    paths: list[Path],
    y: np.ndarray | None,
    root: Path,
    info: ImageSetInfo,
    shape: tuple[int, ...],
    white_levels: Mapping[str, int] | None,
    subject: str = "images",
) -> Dataset:
    """Decode `paths`, with notes that refer to them as `subject`."""
    # A name that is not valid Unicode could not be printed.
    row_ids = [path.relative_to(root).as_posix().encode(errors="backslashreplace").decode() for path in paths]
    x, conversion = decode_images(paths, info, shape, white_levels)
    notes = [
        f"Read the {sample_type} {subject} with white at {level}, from the range of the training images."
        for sample_type, level in (white_levels or {}).items()
        if sample_type in info.peaks and level != 65535
    ]
    if info.multi_frame_paths:
        notes.append(f"Read only the first frame of {format_items((path.name for path in info.multi_frame_paths), 5)}.")
    if conversion is not None:
        notes.append(_describe_conversion(conversion, info, shape, subject))
    return Dataset(x, y, np.array(row_ids, dtype=object), notes=tuple(notes), conversion=conversion)


def _describe_conversion(conversion: PixelConversion, info: ImageSetInfo, shape: tuple[int, ...], subject: str) -> str:
    channel_count, height, width = shape
    steps = []
    if sizes := set(conversion.resized_from) - {""}:
        source = next(iter(sizes)) if len(sizes) == 1 else f"{len(sizes):,} sizes"
        steps.append(f"resized the {subject} from {source} to {width} × {height}")
    if info.channel_counts != {channel_count}:
        is_grayscale = channel_count == 1
        steps.append(
            f"converted color {subject} to grayscale" if is_grayscale else f"converted grayscale {subject} to RGB"
        )
    if info.needs_compositing:
        steps.append(f"composited {subject} with transparency or CMYK on white")
    summary = "; ".join(steps) or f"converted the bit depth of the {subject}"
    return (
        f"{summary[0].upper()}{summary[1:]}. A radius applies to those {width} × {height} pixels; "
        "a certificate's file_radius applies to the pixels of the file."
    )


def read_training_images(root: Path, image_size: int | None, with_labels: bool) -> Dataset:
    """Read the directory `root` and its test split. `load_training_data` describes the parameters."""
    train, test, notes = _find_split_directories(root)
    image_paths, skip_notes = _find_images(train)
    paths, y = image_paths, None
    if with_labels:
        paths = [path for path in image_paths if path.parent != train]
        y = _infer_labels(paths, train)
        if y is None or len(set(y)) < 2:
            raise InvalidDataError(
                f"{train} needs one subdirectory of images per class, and at least two, such as cats/ and dogs/."
            )
        check_limit("classes", len(set(y)), train)
        if unlabeled_names := [path.name for path in image_paths if path.parent == train]:
            skip_notes.append(f"Skipped images outside the class directories: {format_items(unlabeled_names, 5)}.")

    info = inspect_images(paths)
    (height, width), *other_sizes = info.sizes
    if image_size or other_sizes or max(height, width) > _DEFAULT_IMAGE_SIZE:
        height = width = image_size or _DEFAULT_IMAGE_SIZE
    shape, white_levels = (max(info.channel_counts), height, width), infer_white_levels(info.peaks)
    dataset = _decode_dataset(paths, y, root, info, shape, white_levels)
    dataset = replace(dataset, notes=(*notes, *skip_notes, *dataset.notes))
    if test is None or y is None:
        return dataset
    if not _has_subdirectory(test):
        return dataset.add_notes(f"Did not use {test.name!r} for testing: it has no class directories.")
    image_paths, skip_notes = _find_images(test)
    paths = [path for path in image_paths if path.parent != test] or image_paths
    test_labels = match_labels_to_classes(_infer_labels(paths, test), np.unique(y))
    test_set = _decode_dataset(paths, test_labels, root, inspect_images(paths), shape, white_levels, "test images")
    return replace(dataset, test=test_set).add_notes(*skip_notes, *test_set.notes)


def read_images_at_shape(path: Path, shape: tuple[int, ...], white_levels: Mapping[str, int] | None) -> Dataset:
    """Read one image, or a directory's images (its test split, if any), for an `ImagePreprocessor`'s fields."""
    if shape[0] not in (1, 3):
        raise InvalidDataError(
            f"The model takes {shape[0]} channels, and image files are grayscale or RGB. Pass the images as .npz."
        )
    root, directory, paths, notes = _find_split_images(path)
    info = inspect_images(paths, with_peaks=white_levels is not None)
    dataset = _decode_dataset(paths, _infer_labels(paths, directory), root, info, shape, white_levels)
    return replace(dataset, notes=(*notes, *dataset.notes))


def read_unconverted_images(path: Path, use_training_split: bool) -> Dataset:
    """Read the files of `read_images_at_shape` as uint8, with `ImageFolder`'s class indices as their labels."""
    root, directory, paths, notes = _find_split_images(path, use_training_split)
    info = inspect_images(paths, with_peaks=False)
    if len(info.sizes) > 1 or info.peaks.keys() != {UINT8_FORMAT.sample_type} or info.needs_compositing:
        raise InvalidDataError(
            f"The images in {path} must have one size, 8 bits per channel and no transparency, because the model does "
            "not record how to convert them. Pass a package.module:factory that returns a Dataset with its transform."
        )
    y = None
    if all(image_path.parent != directory for image_path in paths):
        class_names = _filter_visible_names([child.name for child in directory.iterdir() if child.is_dir()])
        class_indices = {name: index for index, name in enumerate(class_names)}
        y = np.array([class_indices[image_path.parts[len(directory.parts)]] for image_path in paths])
        notes.append(f"The class indices from 0 are the directories {format_items(class_names, 12)}.")
    dataset = _decode_dataset(paths, y, root, info, (max(info.channel_counts), *next(iter(info.sizes))), {})
    return replace(dataset, notes=(*notes, *dataset.notes))


def _find_split_images(path: Path, use_training_split: bool = False) -> tuple[Path, Path, list[Path], list[str]]:
    """Return the root of the row IDs, the directory of the split or of all images, its images, and notes."""
    if not path.is_dir():
        return path.parent, path.parent, [path], []
    train, test, _ = _find_split_directories(path)
    directory = train if use_training_split else test or train
    paths, notes = _find_images(directory)
    return path, directory, paths, notes + ([f"Read the images in {directory.name!r}."] if directory != path else [])
