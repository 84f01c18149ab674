"""The hash that names a training job's checkpoint. It covers everything that the training state depends on."""

import copy
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qstrong.data import compute_fingerprint
from qstrong.models import is_pretrained
from qstrong.training.checkpoint import CHECKPOINT_LAYOUT_VERSION
from qstrong.utils.devices import use_seed
from qstrong.utils.io import hash_files

logger = logging.getLogger(__name__)

# Training does not depend on these parameters, so a checkpoint is valid for any values of them.
_CALIBRATION_PARAMETERS = ("radii", "gate", "precision")
_PRETRAINED_FILE_PATTERNS = ("*config.json", "model*.safetensors")


def compute_job_fingerprint(
    encoded_inputs: Any, row_values: np.ndarray, parameters: dict[str, Any], backbone: str | nn.Module
) -> str:
    """Return the same value for equal data, parameters and backbone, whether numbers are Python's or NumPy's."""
    training_parameters = {name: value for name, value in parameters.items() if name not in _CALIBRATION_PARAMETERS}
    return compute_fingerprint(
        encoded_inputs,
        CHECKPOINT_LAYOUT_VERSION,
        row_values.tolist(),
        json.dumps(training_parameters, default=_convert_to_builtin),
        _describe_backbone(backbone, encoded_inputs),
    )


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _describe_backbone(backbone: str | nn.Module, encoded_inputs: Any) -> object:
    if isinstance(backbone, nn.Module):
        return _trace_module(backbone, torch.tensor(encoded_inputs[:2]))
    if is_pretrained(backbone) and (directory := Path(backbone)).is_dir():
        return hash_files(sorted(path for pattern in _PRETRAINED_FILE_PATTERNS for path in directory.glob(pattern)))
    return None


def _trace_module(module: nn.Module, batch: Tensor) -> list[str]:
    """Describe the weights of `module` and the operators that it runs on `batch`, in evaluation and training mode.

    Unlike its outputs, the trace does not depend on rounding. Unlike its source, it covers the functions that it calls.
    """
    module, recorder = copy.deepcopy(module).to("cpu", torch.float32), _OperatorRecorder()
    for tensor in (*module.parameters(), *module.buffers()):
        recorder.get_tensor_id(tensor)
    try:
        with use_seed(0, batch.device), torch.enable_grad():
            for is_training in (False, True):
                with recorder:
                    output = module.train(is_training)(batch)
                recorder.trace.append(f"return {recorder.get_tensor_id(output)}")
    except (RuntimeError, AttributeError, IndexError) as error:
        # QStrongNetwork.from_backbone reports a module that does not accept the inputs.
        logger.debug("The job fingerprint uses a partial trace, because the backbone raised %r.", error)
    return recorder.trace


class _OperatorRecorder(TorchDispatchMode):
    """Records each ATen operator with its arguments. Tensors are numbered, so the trace includes the data flow."""

    def __init__(self) -> None:
        super().__init__()
        self.trace: list[str] = []
        # Tensors hash by identity.
        self._tensor_ids: dict[Tensor, str] = {}

    def get_tensor_id(self, tensor: Tensor) -> str:
        """Return the ID of `tensor`. One that no operator produced is a constant, whose hash is recorded."""
        if tensor not in self._tensor_ids:
            self._tensor_ids[tensor] = f"%{len(self._tensor_ids)}"
            values = tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
            self.trace.append(f"{tensor.shape} {tensor.requires_grad} {hashlib.sha256(values).hexdigest()}")
        return self._tensor_ids[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(Tensor, self.get_tensor_id, (args, kwargs))
        # The repr of an opaque argument, such as a generator, holds its memory address.
        self.trace.append(re.sub("0x[0-9a-fA-F]+", "", f"{func} {arguments} {torch.is_grad_enabled()}"))
        output = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor):
                self._tensor_ids.setdefault(tensor, f"%{len(self._tensor_ids)}")
        return output
