"""A model directory: `model.json` and the safetensors file that it names. Reading one never executes code from it."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
from torch import Tensor

from qstrong.exceptions import CorruptModelError, InputNotFoundError, InvalidDataError, OutputConflictError
from qstrong.training.checkpoint import delete_checkpoints
from qstrong.utils.io import check_parent_directories, lock_directory, write_atomically

FORMAT = "qstrong-model"
FORMAT_VERSION = 2
_METADATA_FILE_NAME = "model.json"
_WEIGHTS_FILE_PATTERN = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
# Matches a truncated file too, so that a corrupt model can be replaced.
_FORMAT_HEADER_PATTERN = re.compile(rb'\s*\{\s*"format":\s*"%s"' % FORMAT.encode())


def serialize_model(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, bytes]:
    """Return the content of each file of a model directory by name: first the weights, then `model.json`."""
    weights = safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    )
    weights_file_name = _compute_weights_file_name(weights)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "weights": weights_file_name}
    fields = json.loads(json.dumps({**header, **metadata}, default=_convert_to_json_value))
    text = json.dumps({**fields, "checksum": _compute_checksum(fields)}, indent=1) + "\n"
    return {weights_file_name: weights, _METADATA_FILE_NAME: text.encode()}


def write_model(directory: Path, files: dict[str, bytes], check_destination: Callable[[], None] | None = None) -> None:
    """Write the result of `serialize_model`. A previous model stays loadable until `model.json` is replaced.

    `check_destination` runs under the directory's lock, instead of the check for another program's `model.json`.
    """
    check_parent_directories(directory / _METADATA_FILE_NAME)
    with lock_directory(directory):
        if check_destination is not None:
            check_destination()
        elif (directory / _METADATA_FILE_NAME).exists() and not is_model_metadata(directory / _METADATA_FILE_NAME):
            raise OutputConflictError(
                f"{directory / _METADATA_FILE_NAME} is not a qstrong model, and saving would overwrite it. "
                "Choose another path."
            )
        for name, content in files.items():
            write_atomically(directory / name, content)
        for path in find_weight_files(directory):
            if path.name not in files:
                path.unlink()
        delete_leftover_files(directory)


def find_weight_files(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if _WEIGHTS_FILE_PATTERN.fullmatch(path.name)]


def delete_leftover_files(directory: Path) -> None:
    """Delete checkpoints, and the temporary files of interrupted saves. The caller holds the directory's lock."""
    for pattern in (".weights-*.partial", f".{_METADATA_FILE_NAME}.*.partial"):
        for path in directory.glob(pattern):
            path.unlink()
    delete_checkpoints(directory)


def is_model_metadata(path: Path) -> bool:
    """Return whether the `format` field of the JSON file `path` is a qstrong model's."""
    content = path.read_bytes()
    try:
        metadata = json.loads(content)
    except RecursionError, ValueError:
        return bool(_FORMAT_HEADER_PATTERN.match(content))
    return isinstance(metadata, dict) and metadata.get("format") == FORMAT


def read_model(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata and the tensors. It takes no lock, so `directory` may be read-only.

    A concurrent save can delete the weights that an already parsed `model.json` names; the read is then retried.
    """
    while True:
        revision = _get_revision(directory / _METADATA_FILE_NAME)
        try:
            return _read_model_once(directory)
        except OSError, CorruptModelError:
            if _get_revision(directory / _METADATA_FILE_NAME) == revision:
                raise


def _get_revision(path: Path) -> list[tuple[int, int]] | None:
    """Return a value that changes whenever `path`, or the target of that symlink, is replaced."""
    try:
        return [(status.st_ino, status.st_ctime_ns) for status in (path.lstat(), path.stat())]
    except OSError:
        return None


def _read_model_once(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not directory.exists():
        raise InputNotFoundError(f"There is no model at {directory}. Pass the directory to which the model was saved.")
    if not (directory / _METADATA_FILE_NAME).is_file():
        nested_directory = directory / "model"
        hint = f" Did you mean {nested_directory}?" if (nested_directory / _METADATA_FILE_NAME).is_file() else ""
        raise CorruptModelError(
            f"{directory} is not a model: it is not a directory with a {_METADATA_FILE_NAME}.{hint}"
        )
    try:
        metadata = json.loads((directory / _METADATA_FILE_NAME).read_bytes())
    except (RecursionError, ValueError) as error:
        raise build_corruption_error(directory, f"{_METADATA_FILE_NAME} is not JSON: {error}") from None
    match metadata:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise CorruptModelError(f"{directory} has format version {version}, from a newer qstrong. Upgrade qstrong.")
        case {"format": format_name, "format_version": 1 | 2, "weights": str(file_name)} if format_name == FORMAT:
            if not (_WEIGHTS_FILE_PATTERN.fullmatch(file_name) and (directory / file_name).is_file()):
                raise build_corruption_error(directory, f"its weights file {file_name} is missing")
            if metadata.get("checksum") != _compute_checksum(metadata):
                raise build_corruption_error(directory, f"{_METADATA_FILE_NAME} does not match its checksum")
            weights = (directory / file_name).read_bytes()
            if _compute_weights_file_name(weights) != file_name:
                raise build_corruption_error(directory, f"{file_name} does not match its checksum")
            try:
                return metadata, safetensors.torch.load(weights)
            except safetensors.SafetensorError as error:
                raise build_corruption_error(directory, str(error)) from None
    raise build_corruption_error(
        directory, f"{_METADATA_FILE_NAME} lacks a valid format, format_version or weights key"
    )


def build_corruption_error(directory: Path, cause: str) -> CorruptModelError:
    return CorruptModelError(f"The model at {directory} is corrupt: {cause}. Restore it from a backup, or retrain it.")


def _compute_checksum(metadata: dict[str, Any]) -> str:
    """Return the SHA-256 of the parsed values, so that line endings and indentation do not affect it."""
    fields = {key: value for key, value in metadata.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _compute_weights_file_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, pd.Interval):  # A label from pd.cut.
        return {"left": value.left, "right": value.right, "closed": value.closed}
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, np.ndarray | np.generic | range):
        return np.asarray(value).tolist()
    raise InvalidDataError(f"Cannot save the model: {value!r} is not JSON serializable. Use a number or a string.")
