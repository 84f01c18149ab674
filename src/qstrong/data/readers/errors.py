"""Translating the exceptions that libraries raise on a corrupt or unreadable file."""

import lzma
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qstrong.exceptions import InvalidDataError, QStrongError

type ErrorTypes = tuple[type[Exception], ...]

# Only file access and decompression raise these, so a block that catches them may include qstrong's code.
IO_ERRORS: ErrorTypes = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
# Pillow, openpyxl, pyarrow and NumPy document no exception types for malformed files, and raise all of these. So do
# bugs: a block that catches them must contain only the library's calls.
DECODER_ERRORS: ErrorTypes = (
    *IO_ERRORS,
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
)


def build_read_error(path: Path | str, cause: str, hint: str) -> InvalidDataError:
    return InvalidDataError(f"Cannot read {path}: {cause}. {hint}")


@contextmanager
def translate_read_errors(path: Path | str, hint: str, error_types: ErrorTypes) -> Iterator[None]:
    """Raise an InvalidDataError that names `path` instead of an exception of one of `error_types`."""
    try:
        yield
    except QStrongError, MemoryError:
        raise
    except error_types as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise build_read_error(path, cause or type(error).__name__, hint) from error
