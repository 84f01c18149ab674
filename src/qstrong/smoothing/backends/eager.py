"""The reference backend."""

from typing import Any

import torch
from torch import Tensor

from qstrong.config import Precision
from qstrong.exceptions import InvalidParameterError
from qstrong.smoothing.backends.base import AUTOCAST_DTYPES, Backend
from qstrong.smoothing.model_state import Model


class EagerBackend(Backend):
    """Calls the unmodified `model` on inputs cast to `input_dtype`, under autocast if `precision` has 16 bits."""

    name = "eager"

    def __init__(self, model: Model, input_dtype: torch.dtype, precision: Precision) -> None:
        self._model, self._input_dtype, self.autocast_dtype = model, input_dtype, AUTOCAST_DTYPES.get(precision)
        if self.autocast_dtype is not None and input_dtype not in (torch.float32, self.autocast_dtype):
            raise InvalidParameterError(f"The precision {precision!r} needs a float32 model, not a {input_dtype} one.")

    def run_batch(self, batch: Tensor) -> Any:
        if self.autocast_dtype is None:
            return self.run_full_precision(batch)
        with torch.autocast(batch.device.type, self.autocast_dtype):
            return self.run_full_precision(batch)

    def run_full_precision(self, batch: Tensor) -> Any:
        return self._model(batch.to(self._input_dtype).contiguous())
