"""The reader for the official CIFAR-10-C files."""

from pathlib import Path

import numpy as np

from qstrong.data.dataset import Dataset
from qstrong.data.readers.errors import DECODER_ERRORS, build_read_error, translate_read_errors
from qstrong.exceptions import InputNotFoundError

_SEVERITY_COUNT = 5
_HINT = "Extract CIFAR-10-C.tar again, and pass its directory."


def _map_array(path: Path) -> np.ndarray:
    with translate_read_errors(path, _HINT, DECODER_ERRORS):
        return np.lib.format.open_memmap(path, mode="r")


def read_cifar10c(directory: Path, severity: int) -> dict[str, Dataset]:
    """Memory-map the images of each CIFAR-10-C corruption at one severity.

    Args:
        directory: The extracted CIFAR-10-C directory, or its parent. Each .npy file concatenates the five severities.
        severity: The corruption severity, from 1 to 5.

    Returns:
        One dataset of uint8 images per corruption, by a name that states the corruption and the severity.

    Raises:
        InputNotFoundError: `directory` lacks labels.npy or has no corruption file.
        InvalidDataError: A file is corrupt, or has an unexpected dtype or shape.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     np.save(Path(directory, "labels.npy"), np.tile([3, 8], 5))
        ...     np.save(Path(directory, "fog.npy"), np.zeros((10, 32, 32, 3), dtype=np.uint8))
        ...     {name: dataset.x.shape for name, dataset in read_cifar10c(Path(directory), 3).items()}
        {'CIFAR-10-C fog, severity 3': (2, 32, 32, 3)}

    References:
        Hendrycks and Dietterich (2019), "Benchmarking Neural Network Robustness to Common Corruptions and
        Perturbations".
    """
    directory = directory / "CIFAR-10-C" if (directory / "CIFAR-10-C").is_dir() else directory
    label_path = directory / "labels.npy"
    # macOS adds a hidden "._" metadata file for each file that it copies to another file system.
    image_paths = [path for path in sorted(directory.glob("[!.]*.npy")) if path != label_path]
    if not (image_paths and label_path.is_file()):
        raise InputNotFoundError(f"{directory} is not a directory with labels.npy and a file such as fog.npy. {_HINT}")
    labels = np.array(_map_array(label_path))
    has_valid_shape = labels.ndim == 1 and len(labels) > 0 and len(labels) % _SEVERITY_COUNT == 0
    if not (has_valid_shape and labels.dtype.kind in "biuf" and np.isin(labels, range(10)).all()):
        raise build_read_error(label_path, "it does not hold classes from 0 to 9 for five severities", _HINT)
    labels_by_severity = labels.reshape(_SEVERITY_COUNT, -1).astype(np.int64)
    if (labels_by_severity != labels_by_severity[0]).any():
        raise build_read_error(label_path, "its five severities do not have the same labels", _HINT)
    row_count, datasets = labels_by_severity.shape[1], {}
    for path in image_paths:
        images = _map_array(path)
        if (images.dtype, images.shape) != (np.uint8, (len(labels), 32, 32, 3)):
            cause = f"it holds {images.dtype} of shape {images.shape}, not {len(labels):,} uint8 images"
            raise build_read_error(path, cause, _HINT)
        name = f"CIFAR-10-C {path.stem.replace('_', ' ')}, severity {severity}"
        x = images[(severity - 1) * row_count : severity * row_count]
        datasets[name] = Dataset(x, labels_by_severity[0], np.arange(row_count))
    return datasets
