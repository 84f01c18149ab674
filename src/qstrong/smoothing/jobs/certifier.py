"""What a job needs from `Smoothed`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from qstrong.smoothing.certificates import Certificates
from qstrong.smoothing.prepared_model import PreparedModel

type ProgressCallback = Callable[[float], None]


class Certifier(NamedTuple):
    """A smoothed classifier that stays prepared, and therefore fixed, for a whole job.

    Attributes:
        template: Certificates of no input, with the classes and the settings.
        certify_batch: Takes inputs, a seed or None, and a callback that receives progress in units of inputs.
    """

    model: PreparedModel
    template: Certificates
    certify_batch: Callable[[Tensor, int | None, ProgressCallback], Certificates]
