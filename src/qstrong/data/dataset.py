"""The container that every reader returns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data.lazy_array import LazyArray
from qstrong.data.pixel_conversion import PixelConversion


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs with their labels, as returned by `load_training_data` and `load_inputs`.

    Attributes:
        x: The inputs: a DataFrame, or an array. A large array may be memory-mapped or computed on demand.
        y: The labels with their original values, or None if the source has none.
        rows: Each row's ID in output files: an image's relative path, else the zero-based index of the data row.
        test: The source's predefined test split, or None.
        target: The name of the label column, if the source is a table.
        notes: Messages for the user about data that the reader excluded or changed.
        conversion: How `x` was computed from the pixels of image files, or None if no pixel was changed. Its
            `compute_file_radius(radius)` converts a radius on the model input to a radius on each file's pixels.
        cells: For a training table, its cells as read, without the target and the dropped columns. Unlike `x`, it has
            the excluded columns, such as IDs.
        verified_mask: Whether a person has verified each row's label, or None if no verified labels were applied.

    Examples:
        >>> from qstrong.data import load_training_data
        >>> dataset = load_training_data("digits")
        >>> len(dataset), dataset.x.shape, dataset.y[:3].tolist()
        (1797, (1797, 8, 8), [0, 1, 2])
    """

    x: Any
    y: np.ndarray | None
    rows: np.ndarray
    test: Dataset | None = None
    target: str | None = None
    notes: tuple[str, ...] = ()
    conversion: PixelConversion | None = None
    cells: pd.DataFrame | None = None
    verified_mask: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Any) -> Dataset:
        """Select rows by index. A large selection from an on-disk array is not loaded into memory.

        Args:
            indices: Integer indices, a boolean mask or a slice.

        Returns:
            A dataset of the selected rows, which keep their IDs in `rows`.

        Examples:
            >>> from qstrong.data import load_training_data
            >>> subset = load_training_data("digits").take([12, 3])
            >>> subset.rows.tolist(), subset.y.tolist()
            ([12, 3], [2, 3])
        """
        row_indices = np.arange(len(self))[indices]
        if isinstance(self.x, pd.DataFrame):
            x = self.x.iloc[row_indices]
        elif isinstance(self.x, np.memmap | LazyArray):
            x = LazyArray(self.x.__getitem__, row_indices).materialize_if_small()
        else:
            x = self.x[row_indices]
        return replace(
            self,
            x=x,
            y=None if self.y is None else self.y[row_indices],
            rows=self.rows[row_indices],
            conversion=None if self.conversion is None else self.conversion.take(row_indices),
            cells=None if self.cells is None else self.cells.iloc[row_indices],
            verified_mask=None if self.verified_mask is None else self.verified_mask[row_indices],
        )

    def add_notes(self, *notes: str) -> Dataset:
        """Return a copy of the dataset with `notes` appended to its notes."""
        return replace(self, notes=(*self.notes, *notes))
