"""Interpreting the path of a data source."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """Expand a leading "~" or "~user". Unlike `Path.expanduser`, keep a name such as "~data.csv", and do not raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
