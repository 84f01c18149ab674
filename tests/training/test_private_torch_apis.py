"""The behavior of PyTorch's private APIs on which checkpoints and job fingerprints depend."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def test_tree_map_only_maps_nested_leaves_of_one_type():
    tensor = torch.ones(2)
    tree = {"groups": [{"lr": np.float32(0.5), "betas": (np.int64(1), "text")}], 0: tensor, "none": None}
    actual = tree_map_only(np.generic, lambda scalar: repr(scalar.item()), tree)
    assert actual.pop(0) is tensor
    assert actual == {"groups": [{"lr": "0.5", "betas": ("1", "text")}], "none": None}


def test_tree_leaves_returns_every_output_tensor_in_order():
    first, second = torch.ones(1), torch.zeros(1)
    assert list(map(id, tree_leaves(first))) == [id(first)]
    assert list(map(id, tree_leaves((first, [second])))) == [id(first), id(second)]


def test_dispatch_mode_intercepts_operators_with_their_arguments():
    calls = []

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            calls.append((str(func), args, kwargs, output))
            return output

    x = torch.ones(2, requires_grad=True)
    with RecordingMode():
        result = x.mul(3).add(x, alpha=2)
    x.neg()  # Outside the mode.
    (mul_name, mul_args, _, product), (add_name, add_args, add_kwargs, total) = calls
    assert (mul_name, mul_args[1], add_name, add_kwargs) == ("aten.mul.Tensor", 3, "aten.add.Tensor", {"alpha": 2})
    # The fingerprint follows the data flow by tensor identity.
    assert mul_args[0] is x and add_args[0] is product and total is result
