"""Built-in datasets, which are loaded by name and downloaded on first use."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
lazy import pooch
lazy from sklearn.datasets import load_digits

from qstrong.data.dataset import Dataset
from qstrong.data.readers.array_files import CIFAR_ARCHIVE, read_cifar, read_idx
from qstrong.exceptions import InputNotFoundError
from qstrong.utils.messages import format_items
from qstrong.utils.progress import track_progress

_RETRY_COUNT = 3

# For each dataset: its base URL, and its files with their SHA-256 checksums.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {CIFAR_ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}


class _DownloadProgress(ExitStack):
    """Adapts `track_progress` to pooch's protocol. pooch sets `total` on each attempt, and never for a cached file."""

    def __init__(self, file_name: str) -> None:
        super().__init__()
        self._description = f"Downloading {file_name}"

    def _start_bar(self, byte_count: int) -> None:
        self.close()
        self.update = self.enter_context(track_progress(self._description, byte_count or None))

    total = property(fset=_start_bar)

    def reset(self) -> None:
        """pooch calls this and then `update(total)` to fill the bar, which needs no reset."""


def _download_dataset(name: str) -> Path:
    """Return the cache directory of the dataset `name`, after downloading any missing or corrupt file."""
    base_url, checksums = DOWNLOADS[name]
    cache_directory = Path(pooch.os_cache("qstrong")) / name
    cache = pooch.create(cache_directory, base_url, registry=checksums, retry_if_failed=_RETRY_COUNT)
    for file_name in checksums:
        try:
            with _DownloadProgress(file_name) as progress:
                cache.fetch(file_name, progressbar=progress)
        except (OSError, ValueError) as error:
            cause = "checksum mismatch" if type(error) is ValueError else type(error).__name__
            raise InputNotFoundError(
                f"Cannot download {base_url}{file_name} to {cache_directory} ({cause}). Check the connection, or get "
                f"{format_items(checksums)} another way and pass their directory instead of {name!r}."
            ) from error
    return cache_directory


def _load_digits_dataset() -> Dataset:
    digits = load_digits()
    return Dataset((digits.images / 16).astype(np.float32), digits.target, np.arange(len(digits.target)))


BUILTIN_LOADERS: dict[str, Callable[[], Dataset]] = {
    "digits": _load_digits_dataset,
    "mnist": lambda: read_idx(_download_dataset("mnist")),
    "cifar10": lambda: read_cifar(_download_dataset("cifar10") / CIFAR_ARCHIVE),
}
