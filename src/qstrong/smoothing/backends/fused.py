"""The backend with operator fusion."""

from typing import Any

import torch
from torch import Tensor, nn

from qstrong.config import Precision
from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends.base import AUTOCAST_DTYPES, Backend
from qstrong.smoothing.backends.fusion import fuse_model
from qstrong.smoothing.model_state import Model


class FusedBackend(Backend):
    """Runs a copy of a float32 module in which convolutions and linear layers are fused with adjacent operators."""

    name = "fused"

    def __init__(self, model: Model, input_dtype: torch.dtype, precision: Precision) -> None:
        if not isinstance(model, nn.Module):
            raise UnsupportedModelError(f"Fusion needs a torch module, not a {type(model).__name__}.")
        if input_dtype != torch.float32:
            raise UnsupportedModelError(f"Fusion needs a float32 model, not a {input_dtype} one.")
        self._float32_forward = fuse_model(model, torch.float32)
        self._autocast_dtype = AUTOCAST_DTYPES.get(precision)
        self._autocast_forward = None if self._autocast_dtype is None else fuse_model(model, self._autocast_dtype)

    def run_batch(self, batch: Tensor) -> Any:
        if self._autocast_forward is None:
            return self._float32_forward(batch)
        with torch.autocast(batch.device.type, self._autocast_dtype):  # This covers the layers that were not fused.
            return self._autocast_forward(batch)

    def run_full_precision(self, batch: Tensor) -> Any:
        return self._float32_forward(batch)
