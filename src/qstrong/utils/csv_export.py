"""Writing frames as CSV, with protection against formula injection."""

import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠].", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formula(value: Any) -> Any:
    """Return `value` as `format_csv` writes it, before quoting."""
    if not isinstance(value, str):
        return value
    text = re.sub("\r\n?", "\n", value)  # The csv module leaves a carriage return unquoted, where it would end the row.
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def format_csv(frame: pd.DataFrame, header: bool = True, delimiter: str = ",") -> str:
    """Format a frame as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    Args:
        frame: The frame. Its index is not written.
        header: Whether to write the column names.
        delimiter: The field separator.

    Returns:
        The CSV text, with a line feed after each row.

    Examples:
        >>> import pandas as pd
        >>> print(format_csv(pd.DataFrame({"label": ["=1+1", "owl"], "margin": [-0.5, 2.0]})), end="")
        label,margin
        '=1+1,-0.5
        owl,2.0
    """
    escaped = frame.copy(deep=False)
    for index, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            escaped.isetitem(index, pd.Series(list(map(escape_formula, column.tolist())), frame.index, object))
    return escaped.rename(columns=escape_formula).to_csv(index=False, header=header, sep=delimiter, lineterminator="\n")
