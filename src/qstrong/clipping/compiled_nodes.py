"""Running the backward of a `torch.compile` graph more than once, as the fallback path does.

A compiled backward may overwrite its *donated buffers*, the saved tensors that no other code can reach. PyTorch then
refuses to retain the graph. If each run receives copies of these buffers, that check can be disabled.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from qstrong.clipping.autograd_graph import Node, get_node_name
from qstrong.exceptions import UnsupportedModelError


def allow_repeated_backward(nodes: Iterable[Node]) -> AbstractContextManager[Any]:
    """Make the compiled `nodes` copy their donated buffers, and return a context in which they can run repeatedly."""
    buffers = [
        node._raw_saved_tensors[index - node._forward_cls.num_symints_saved_for_bw]
        for node in nodes
        if get_node_name(node) == "CompiledFunctionBackward"
        for index in node._forward_cls.metadata.bw_donated_idxs or ()
    ]
    if not buffers:
        return nullcontext()
    for buffer in buffers:
        if buffer.unpack_hook is not None:
            raise UnsupportedModelError(
                "A compiled backward overwrites tensors that are saved by checkpointing or other saved-tensor hooks; "
                "move the checkpoint inside the compiled function, or set torch._functorch.config.donated_buffer=False."
            )
        buffer.register_hooks(Tensor.detach, copy_donated_buffer)
    config: Any = torch._functorch.config
    return config.patch(donated_buffer=False)  # This is local to the thread, and ends with the `with` block.


def copy_donated_buffer(buffer: Tensor) -> Tensor:
    """Return a copy with the same strides. `clone` would remove the padding that the compiled code expects."""
    return buffer.new_empty(0).set_(
        buffer.untyped_storage().clone(), buffer.storage_offset(), buffer.shape, buffer.stride()
    )
