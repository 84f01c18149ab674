"""Inference backends: implementations of the base classifier's forward pass.

`EagerBackend` is the reference. Any other `Backend` is used only while it passes the equivalence check against it.
The exception is `QuantizedBackend`, which is a classifier of its own.
"""

from qstrong.smoothing.backends.base import Backend
from qstrong.smoothing.backends.compiled import CompiledBackend
from qstrong.smoothing.backends.eager import EagerBackend
from qstrong.smoothing.backends.fused import FusedBackend
from qstrong.smoothing.backends.quantized import QuantizedBackend

__all__ = ["Backend", "CompiledBackend", "EagerBackend", "FusedBackend", "QuantizedBackend"]
