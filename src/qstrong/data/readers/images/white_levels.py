"""The sample value that is white, for files whose header gives only the size of the sample's container."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qstrong.data.readers.images.samples import INTEGER, UINT16
from qstrong.exceptions import InvalidDataError

_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
# Read on a 16-bit scale, 12-bit data would be almost black.
_MAX_AMBIGUOUS_UINT16 = 4095


class Peak(NamedTuple):
    """The largest sample in the files of one sample type, and the file that has it."""

    value: float
    path: Path


def infer_white_levels(peaks: Mapping[str, Peak]) -> dict[str, int]:
    """Return the white level of each container type in a training set: that of the smallest bit depth that holds it.

    Together with files of other types, 16-bit files get no entry, so that a few dark ones are not brightened.
    """
    return {
        sample_type: next(2**depth - 1 for depth in _BIT_DEPTHS if peak.value < 2**depth)
        for sample_type, peak in peaks.items()
        if sample_type == INTEGER or (sample_type == UINT16 and len(peaks) == 1)
    }


def resolve_white_levels(peaks: Mapping[str, Peak], training_levels: Mapping[str, int]) -> dict[str, int]:
    """Return the white level of each container type: the training set's, if it has one. Raise if it is ambiguous."""
    white_levels = {UINT16: 65535, INTEGER: 255, **training_levels}
    for sample_type in white_levels.keys() & peaks.keys():
        (value, path), white_level = peaks[sample_type], white_levels[sample_type]
        is_too_dark = sample_type == UINT16 and UINT16 not in training_levels and 0 < value <= _MAX_AMBIGUOUS_UINT16
        if value > white_level or is_too_dark:
            raise InvalidDataError(
                f"The pixel range of {path} is ambiguous: the {sample_type} images have a maximum value of "
                f"{value:.0f}, but would be read with white at {white_level}. Save them with the bit depth and range "
                "of the other training images."
            )
    return white_levels
