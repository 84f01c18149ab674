"""Formatting values and parameter names for error messages and notes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

type OptionFormatter = Callable[[str, Any], str]


def format_items(items: Iterable[Any], max_count: int = 30) -> str:
    """Return the first `max_count` items quoted and comma-separated, and the number of the others."""
    quoted = [repr(str(item)[:200]) for item in items]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else "")


def _format_keyword_argument(name: str, value: Any) -> str:
    return f"{name}=" if value is None else f"{name}={value!r}"


_OPTION_FORMATTER: ContextVar[OptionFormatter] = ContextVar("option_formatter", default=_format_keyword_argument)


def format_option(name: str, value: Any = None) -> str:
    """Return how the caller sets the parameter `name`: as a keyword argument, or as a flag on the command line."""
    return _OPTION_FORMATTER.get()(name, value)


@contextmanager
def use_option_formatter(formatter: OptionFormatter) -> Iterator[None]:
    """Make `format_option` call `formatter(name, value)` within the block."""
    token = _OPTION_FORMATTER.set(formatter)
    try:
        yield
    finally:
        _OPTION_FORMATTER.reset(token)
