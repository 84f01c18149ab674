"""Content hashes that identify the data of a resumable job."""

import hashlib
from typing import Any

from qstrong.data.lazy_array import iter_row_slices


def compute_fingerprint(array: Any, *metadata: object) -> str:
    """Hash an array's values together with `metadata`.

    Args:
        array: A NumPy array, a memory-mapped array, or the result of `Preprocessor.transform_lazily`.
        *metadata: Objects whose `repr` is included in the hash.

    Returns:
        The first 15 hexadecimal digits of the SHA-256 digest.

    Examples:
        >>> import numpy as np
        >>> compute_fingerprint(np.eye(3), "seed 0") == compute_fingerprint(np.eye(3), "seed 1")
        False
    """
    digest = hashlib.sha256(repr(metadata).encode())
    for block in iter_row_slices(array.shape):
        digest.update(array[block].tobytes())
    return digest.hexdigest()[:15]
