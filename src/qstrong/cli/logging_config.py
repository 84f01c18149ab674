"""Notes, warnings and errors on standard error. Standard output carries only results."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_package_logger, _cli_logger = logging.getLogger("qstrong"), logging.getLogger("qstrong.cli")


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which progress bars and non-zero ranks redirect while a command runs."""

    def __init__(self) -> None:
        super().__init__()
        # Python's registry of emitted warnings is reset whenever a library changes the warning filters.
        self._emitted_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno == logging.WARNING:
            if message in self._emitted_warnings:
                return
            self._emitted_warnings.add(message)
        print(_LEVEL_PREFIXES.get(record.levelno, "") + message, file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the command line's INFO records, the library's WARNING records and Python warnings within the block."""
    handler = _StderrHandler()
    saved_state = _package_logger.level, _package_logger.propagate, _cli_logger.level, warnings.showwarning
    _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.WARNING)
    _package_logger.propagate = False
    _cli_logger.setLevel(logging.INFO)
    # `logging.captureWarnings` uses the same hook, but adds the file name and the source line to the message.
    warnings.showwarning = _log_warning
    try:
        yield
    finally:
        package_level, _package_logger.propagate, cli_level, warnings.showwarning = saved_state
        _package_logger.setLevel(package_level)
        _cli_logger.setLevel(cli_level)
        _package_logger.removeHandler(handler)


def log_notes(*notes: str) -> None:
    """Log each of `notes` as one INFO record."""
    for note in notes:
        _cli_logger.info("%s", note)


def _log_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    _cli_logger.warning("%s", message)
