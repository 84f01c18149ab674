"""Checkpoints, from which interrupted training resumes."""

import io
import pickle
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from qstrong.exceptions import CorruptModelError
from qstrong.utils.distributed import get_distributed_context
from qstrong.utils.io import RUNS_DIRECTORY, lock_directory, write_atomically

# Part of the job fingerprint. Increment it when the keys or the meaning of the saved state change.
CHECKPOINT_LAYOUT_VERSION = 8
_SECONDS_BETWEEN_WRITES = 30
# A checkpoint, its temporary file, or an older release's temporary file, whose name omits its destination.
_CHECKPOINT_FILE_PATTERN = re.compile(
    r"checkpoint-[0-9a-f]{15}\.pt|(\.checkpoint-[0-9a-f]{15}\.pt)?\.[0-9a-f]{32}\.partial"
)


class Checkpoint:
    """The training state at `path`. With `path=None`, nothing is loaded or saved.

    Attributes:
        seed: The saved seed if there is one, so that a resumed fit has the same validation split, or else `seed`.
        state: The saved state, or an empty dictionary.
    """

    def __init__(self, path: Path | None, seed: int) -> None:
        self.path, self._last_write_time = path, time.monotonic()
        content = get_distributed_context().broadcast_object(path.read_bytes() if path and path.exists() else None)
        try:
            saved = {} if content is None else torch.load(io.BytesIO(content), "cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise CorruptModelError(f"The checkpoint {path} is corrupt. Delete it to restart training.") from error
        self.seed: int = saved.get("seed", seed)
        self.state: dict[str, Any] = saved.get("state", {})

    def save_if_due(self, state: dict[str, Any], is_last_epoch: bool) -> None:
        """On rank 0, save `state` if the write interval has elapsed, or if it is final and a checkpoint exists.

        Training that is shorter than the interval therefore leaves no file.
        """
        if self.path is None or get_distributed_context().rank:
            return
        is_due = time.monotonic() - self._last_write_time >= _SECONDS_BETWEEN_WRITES
        if is_due or (is_last_epoch and self.path.exists()):
            # torch.load(weights_only=True) rejects NumPy scalars, which parameters such as learning_rate can be.
            state = tree_map_only(np.generic, lambda scalar: scalar.item(), state)
            torch.save({"seed": self.seed, "state": state}, buffer := io.BytesIO())
            with lock_directory(self.path.parent):
                write_atomically(self.path, buffer.getvalue())
            self._last_write_time = time.monotonic()


def delete_checkpoints(directory: Path, checkpoint_path: Path | None = None) -> None:
    """Delete the checkpoints in `directory` and their temporary files. The caller holds the directory's lock.

    Jobs share `runs/`, so only `checkpoint_path`, that of the finished job, is deleted there.
    """
    is_shared = directory.resolve() == RUNS_DIRECTORY.resolve()
    for path in directory.iterdir():
        is_finished_job = checkpoint_path is not None and checkpoint_path.name in path.name
        if _CHECKPOINT_FILE_PATTERN.fullmatch(path.name) and (is_finished_job or not is_shared):
            path.unlink(missing_ok=True)
