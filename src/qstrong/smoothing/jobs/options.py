"""The settings of a certification job."""

from dataclasses import dataclass

from qstrong.config import SamplingConfig
from qstrong.utils.validation import check_integer


@dataclass(frozen=True)
class CertificationOptions:
    """The arguments of `certify` that identify a job."""

    sampling: SamplingConfig
    target_radii: tuple[float, ...] | None
    seed: int | None

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_integer("seed", self.seed, minimum=0)
