"""A simulated accelerator, which stores its tensors on the CPU and enforces the restrictions of a real one.

As on MPS, it has no float64. As on any accelerator, an operation fails if its tensors are on different devices.
Importing this module registers a PyTorch backend for the rest of the process, so import it only in a subprocess.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from qstrong.smoothing.noise import NoiseStream

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE = torch.device("simulated", 0)
CPU = torch.device("cpu")
aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"The simulated device does not support {values.dtype}.")
        tensor = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE)
        tensor.cpu_values = values.resolve_conj().resolve_neg()
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu_values.tolist()


def run_operator(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if has_device_input and operator is not aten.copy_.default:
        # A device tensor may be indexed by CPU tensors, and a CPU scalar may be combined with any tensor.
        operands = [args[0], *args[2:3]] if operator in INDEXING_OPERATORS else tensors
        if any(not isinstance(operand, DeviceTensor) and operand.ndim for operand in operands):
            raise RuntimeError(f"Expected all tensors to be on the same device in {operator}.")
    target_device = kwargs.get("device") or (DEVICE if has_device_input else CPU)
    if target_device.type == DEVICE.type and kwargs.get("device"):
        kwargs = {**kwargs, "device": CPU}
    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.cpu_values, (args, kwargs))
    result = operator(*cpu_args, **cpu_kwargs)
    if operator._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs["out"] if "out" in kwargs else args[0]
    return tree_map_only(torch.Tensor, DeviceTensor, result) if target_device.type == DEVICE.type else result


class OperatorMode(TorchDispatchMode):
    """Intercept factory operators, which have no `DeviceTensor` argument."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run_operator(operator, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """Intercept the functions that build a tensor from Python data, which bypass `OperatorMode`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if function is torch.tensor and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        return function(*args, **kwargs)


class DeviceNoiseStream(NoiseStream):
    """The simulated device has no random generator."""

    def __init__(self, seed, purpose, device):
        super().__init__(seed, purpose, CPU)
        self._device = device

    def draw_normal(self, shape):
        return super().draw_normal(shape).to(self._device)
