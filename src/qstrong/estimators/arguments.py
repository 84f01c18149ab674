"""Handling of the arguments that `QStrongClassifier` and `find_label_issues` share."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from qstrong.exceptions import InvalidDataError, InvalidParameterError


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    try:
        generator = check_random_state(random_state)
    except ValueError as error:
        raise InvalidParameterError(
            f"random_state must be None, a RandomState or an integer from 0 to 2**32 - 1, not {random_state!r}."
        ) from error
    return int(generator.randint(2**31))


def get_pandas_index(*candidates: Any) -> pd.Index | None:
    """Return the index of the first of `candidates` that is a DataFrame or Series."""
    return next((value.index for value in candidates if isinstance(value, pd.DataFrame | pd.Series)), None)


def check_row_count(name: str, row_count: int, label_count: int) -> None:
    if row_count != label_count:
        raise InvalidDataError(
            f"{name} has {row_count:,} rows, but there are {label_count:,} labels. Pass one label per row."
        )
