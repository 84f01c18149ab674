"""The interface of an inference backend."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from qstrong.smoothing.outputs import OutputReader

AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Backend(ABC):
    """Runs a model, or the backbone of a `BackboneHeadModel`, on float32 batches that already include the noise.

    The constructor fixes the precision, must not modify the model, and raises if it does not support the model. Both
    methods are called inside `use_eval_mode`, may overwrite `batch`, and must compute each row independently.
    """

    name: ClassVar[str]

    @abstractmethod
    def run_batch(self, batch: Tensor) -> Any:
        """Return the model's output at the sampling precision. Certificates are computed from this output."""

    @abstractmethod
    def run_full_precision(self, batch: Tensor) -> Any:
        """Return the output of the same computation in the model's own dtype, for the equivalence check."""

    def list_variants(self) -> list[Backend]:
        """Return one backend for each code path that the batch size selects. The equivalence check runs them all."""
        return [self]

    def adapt_reader(self, reader: OutputReader) -> OutputReader:
        """Return the reader of this backend's outputs, given `reader`, which is that of the model's."""
        return reader
