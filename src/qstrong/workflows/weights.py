"""Loading a user's checkpoint into a module, without running code from the file."""

import pickle
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from qstrong.exceptions import CorruptModelError, InputNotFoundError, UnsupportedModelError
from qstrong.utils.messages import format_items
from qstrong.workflows.legacy_checkpoint import is_legacy_checkpoint, read_legacy_checkpoint

# The keys under which training scripts store a state dict. Cohen et al.'s checkpoints use the first.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
# DataParallel, DistributedDataParallel and torch.compile add these components to the name of a tensor.
_WRAPPER_NAMES = {"module", "_orig_mod"}
# Unpickling a corrupt file raises almost any built-in error.
_READ_ERRORS = (
    AttributeError,
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
)


def load_weights(model: nn.Module, path: Path) -> None:
    """Load every parameter and buffer of `model` from `path`. Raise if the file has others, or lacks any."""
    stored_tensors, model_tensors = _read_state_dict(path), model.state_dict(keep_vars=True)
    if not stored_tensors.keys() <= model_tensors.keys():
        model_names = {_remove_wrapper_names(name): name for name in model_tensors}
        renamed = {model_names.get(_remove_wrapper_names(name), name): value for name, value in stored_tensors.items()}
        stored_tensors = renamed if len(renamed) == len(stored_tensors) else stored_tensors
    try:
        missing_names, unexpected_names = model.load_state_dict(stored_tensors, strict=False)
    except RuntimeError as error:
        causes = [line.strip() for line in str(error).splitlines()]
        raise UnsupportedModelError(f"{path} does not fit the model: {causes[min(1, len(causes) - 1)]}") from error
    # safetensors stores a tied parameter under only one of its names.
    loaded_ids = {id(model_tensors[name]) for name in stored_tensors.keys() & model_tensors.keys()}
    missing_names = [name for name in missing_names if id(model_tensors.get(name)) not in loaded_ids]
    mismatches = {"it lacks": missing_names, "the model has no": unexpected_names}
    if causes := [f"{phrase} {format_items(names, 3)}" for phrase, names in mismatches.items() if names]:
        raise UnsupportedModelError(f"{path} does not fit the model: {', and '.join(causes)}.")


def _remove_wrapper_names(name: str) -> str:
    return ".".join(component for component in name.split(".") if component not in _WRAPPER_NAMES)


def _read_state_dict(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise InputNotFoundError(f"There is no weights file {path}.")
    checkpoint = _read_checkpoint(path)
    if isinstance(checkpoint, Mapping):
        nested = (checkpoint[key] for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), Mapping))
        checkpoint = next(nested, checkpoint)
    is_mapping = isinstance(checkpoint, Mapping)
    if not (
        is_mapping
        and all(isinstance(name, str) for name in checkpoint)
        and any(isinstance(value, Tensor) for value in checkpoint.values())
    ):
        content = f"the keys {format_items(checkpoint, 10)}" if is_mapping else f"a {type(checkpoint).__name__}"
        raise CorruptModelError(
            f"{path} holds {content}. It must be a state dict, or have one under {format_items(_STATE_DICT_KEYS)}."
        )
    return checkpoint


def _read_checkpoint(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if is_legacy_checkpoint(path):
            return read_legacy_checkpoint(path)
        # PyTorch warns about a TorchScript archive or a pickle protocol before it rejects the file.
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except _READ_ERRORS as error:
        raise CorruptModelError(
            f"Cannot load {path} ({type(error).__name__}): it is corrupt, or it holds Python objects or TorchScript, "
            "whose loading can run code. Save only model.state_dict(), with torch.save or as .safetensors."
        ) from error
