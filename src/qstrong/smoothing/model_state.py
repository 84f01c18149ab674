"""The state of the caller's model: temporary eval mode, copies on other devices, and detection of changes."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

# A function of a batch and, with `pass_sigma`, of the noise level.
Model = Callable[..., Any]

# Threads may use the same modules, and without the lock the first to finish would restore training mode for all.
_EVAL_MODE_LOCK = threading.RLock()
_SCALAR_TYPES = (bool, int, float, str, type(None))
_INTEGER_DTYPES_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def use_eval_mode(model: Model, device: torch.device) -> Iterator[None]:
    """Run the block in eval mode, without gradients or the caller's autocast, then restore each submodule's mode."""
    with _EVAL_MODE_LOCK, torch.no_grad(), torch.autocast(device.type, enabled=False):
        modes = {module: module.training for module in _iter_modules(model) if hasattr(module, "training")}
        if not any(modes.values()):
            yield
            return
        assert isinstance(model, nn.Module)
        try:
            _set_training_modes(model, dict.fromkeys(modes, False))
            yield
        finally:
            _set_training_modes(model, modes)


def iter_state_tensors(model: Model) -> Iterator[Tensor]:
    """Iterate over the parameters and buffers of a module. A function has none."""
    return itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())


def get_model_device(model: Model) -> torch.device | None:
    """Return the device of the first parameter or buffer, or None if there is none."""
    return next((tensor.device for tensor in iter_state_tensors(model)), None)


def get_input_dtype(model: Model) -> torch.dtype:
    """Return the dtype of the first floating-point parameter or buffer, or float32 if there is none."""
    return next((tensor.dtype for tensor in iter_state_tensors(model) if tensor.is_floating_point()), torch.float32)


def copy_to_device(model: Model, device: torch.device) -> Model:
    """Return a copy of `model` on `device`, or `model` itself if it is already there or has no tensors."""
    if not isinstance(model, nn.Module) or get_model_device(model) in (None, device):
        return model
    model_copy = copy.deepcopy(model).to(device)
    for module in model_copy.modules():  # `to` does not move tensors that are ordinary attributes.
        vars(module).update({name: value.to(device) for name, value in vars(module).items() if torch.is_tensor(value)})
    return model_copy


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has forward hooks, or an instance attribute that overrides `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class ModelSnapshot:
    """A record of a model's parameters, buffers, submodules, hooks and attributes.

    Tensors are compared by value, because their version counters do not register writes through `.data`.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._fingerprint, tensor_attributes = self._collect_attributes()
        self._state_tensors = [tensor.detach().clone() for tensor in iter_state_tensors(model)]
        self._tensor_attributes = [tensor.detach().clone() for tensor in tensor_attributes]

    def is_current(self) -> bool:
        """Return whether nothing recorded has changed."""
        fingerprint, tensor_attributes = self._collect_attributes()
        return (
            fingerprint == self._fingerprint
            and _are_bitwise_equal(tensor_attributes, self._tensor_attributes)
            and self.has_same_state()
        )

    def has_same_state(self) -> bool:
        """Return whether the parameters and buffers are unchanged."""
        return _are_bitwise_equal(list(iter_state_tensors(self._model)), self._state_tensors)

    def restore_state(self) -> None:
        """Reset the parameters and buffers that have changed."""
        for tensor, saved_tensor in zip(iter_state_tensors(self._model), self._state_tensors, strict=False):
            if not _are_bitwise_equal([tensor], [saved_tensor]):
                tensor.data = saved_tensor.clone()

    def _collect_attributes(self) -> tuple[list[Any], list[Tensor]]:
        """Return a fingerprint of the modules, hooks and non-tensor attributes, and the tensor attributes."""
        fingerprint: list[Any] = []
        tensor_attributes = []
        for module in _iter_modules(self._model):
            fingerprint += [id(module), *module._forward_hooks, *module._forward_pre_hooks]
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    tensor_attributes.append(value)
                elif name[0] != "_" or isinstance(value, _SCALAR_TYPES):
                    fingerprint.append(_get_comparison_key(value))
        return fingerprint, tensor_attributes


def _get_comparison_key(value: Any) -> Any:
    """Compare scalars and sequences of scalars by value, and other objects by identity."""
    if isinstance(value, _SCALAR_TYPES):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, _SCALAR_TYPES) for item in value):
        return tuple(value)
    return id(value)


def _iter_modules(model: Model) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _set_training_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    with suppress(NotImplementedError):  # A module from `torch.export` has a fixed mode, and its `train` raises this.
        model.train(modes.get(model, False))
    for module, is_training in modes.items():
        module.training = is_training


def _are_bitwise_equal(actual_tensors: list[Tensor], expected_tensors: list[Tensor]) -> bool:
    return len(actual_tensors) == len(expected_tensors) and all(
        (actual.dtype, actual.device) == (expected.dtype, expected.device)
        and torch.equal(_view_as_integers(actual), _view_as_integers(expected))
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
    )


def _view_as_integers(tensor: Tensor) -> Tensor:
    """Reinterpret floating-point values as integers, so that NaN equals itself."""
    tensor = tensor.to_dense()
    return tensor.view(_INTEGER_DTYPES_BY_SIZE[tensor.itemsize]) if tensor.is_floating_point() else tensor
