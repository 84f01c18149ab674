"""Reading the format of `torch.save` before PyTorch 1.6, in which Cohen et al.'s checkpoints are published.

`torch.load(weights_only=True)` rejects it. The file is five pickles (a magic number, a version, the platform, the
object and its storage keys), then each storage's element count and bytes. Unpickling here creates only containers,
scalars and descriptions of tensors, so the file has no access to code or to PyTorch's objects.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

_SIGNATURE = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads the next pickle of `file`, and records the dtype of each storage that it refers to."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: _TensorView(key, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, _, _, storage_view = pid
        if storage_view is not None:
            raise pickle.UnpicklingError("a view of a storage is not supported")
        self.dtypes[key] = _STORAGE_DTYPES[storage_type]
        return key


def is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the saved object, in which the tensors that are values of nested dictionaries are restored."""
    with path.open("rb") as file:
        for _ in range(3):
            _RestrictedUnpickler(file).load()
        unpickler = _RestrictedUnpickler(file)
        checkpoint, storages = unpickler.load(), {}
        for key in _RestrictedUnpickler(file).load():
            dtype = unpickler.dtypes[key]
            byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
            if byte_count > path.stat().st_size - file.tell():
                raise EOFError(f"storage {key} is truncated")
            content = bytearray(file.read(byte_count))
            storages[key] = torch.frombuffer(content, dtype=dtype).clone() if content else torch.empty(0, dtype=dtype)
    return _restore_tensors(checkpoint, storages)


def _restore_tensors(value: Any, storages: dict[str, Tensor]) -> Any:
    if isinstance(value, _TensorView):
        # `as_strided` checks that the view lies within the storage.
        return storages[value.storage_key].as_strided(value.shape, value.strides, value.offset)
    if isinstance(value, dict):
        return {key: _restore_tensors(item, storages) for key, item in value.items()}
    return value
