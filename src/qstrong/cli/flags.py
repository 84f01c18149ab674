"""Rendering the library's parameter names as command-line flags."""

import shlex
from typing import Any

_FLAG_NAMES = {"output_path": "out", "random_state": "seed", "trials": "trial"}
_COMMA_SEPARATED_PARAMETERS = ("radii", "sigma")


def format_flag(name: str, value: Any = None) -> str:
    """Return the shell text that sets the parameter `name` to `value`, or only its flag if `value` is None or True.

    A list repeats the flag for each item, unless the flag takes comma-separated numbers.
    """
    flag = "--" + _FLAG_NAMES.get(name, name).replace("_", "-")
    if value is None or value is True:
        return flag
    values = [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
    if name in _COMMA_SEPARATED_PARAMETERS:
        values = [",".join(values)]
    return " ".join(f"{flag} {shlex.quote(text)}" for text in values) or flag
