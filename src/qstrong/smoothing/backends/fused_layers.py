"""Inference-only layers that combine several operators, using the fused kernels of oneDNN or cuDNN if available."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from qstrong.smoothing.device_policy import supports_cudnn, supports_onednn

# These operators are private to PyTorch. tests/smoothing/test_private_apis.py checks each of them.
_ONEDNN = torch.ops.mkldnn


class FusedLayer(nn.Module):
    """A copy of the weight and bias of `layer`, run in `dtype`, with an optional folded BatchNorm and ReLU."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = layer.weight.detach().clone()
        self.bias = self.weight.new_zeros(len(self.weight)) if layer.bias is None else layer.bias.detach().clone()
        self.dtype = dtype
        self.has_relu = False
        self.uses_onednn = supports_onednn(dtype, self.weight.device)
        self._packed_parameters: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def fold_batch_norm(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        """Fold `norm`, which follows this layer and is in eval mode, into the weight and bias."""
        assert norm.running_mean is not None and norm.running_var is not None
        # `fuse_linear_bn_weights` does not accept the None parameters of a BatchNorm with affine=False.
        scale = torch.ones_like(norm.running_mean) if norm.weight is None else norm.weight
        shift = torch.zeros_like(norm.running_mean) if norm.bias is None else norm.bias
        fuse_weights = fuse_linear_bn_weights if self.weight.ndim == 2 else fuse_conv_bn_weights
        weight, bias = fuse_weights(self.weight, self.bias, norm.running_mean, norm.running_var, norm.eps, scale, shift)
        self.weight, self.bias = weight.detach(), bias.detach()

    def has_finite_parameters(self) -> bool:
        """Return whether the weight and bias, with any folded BatchNorm, are finite."""
        return bool(self.weight.isfinite().all() and self.bias.isfinite().all())

    def _get_packed_parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight in the kernel's memory layout, and the bias. Both are cached per input shape."""
        if x.shape[1:] not in self._packed_parameters:
            packed_weight = self._pack_weight(self.weight.to(self.dtype), x)
            self._packed_parameters[x.shape[1:]] = packed_weight, self.bias.to(self.dtype)
        return self._packed_parameters[x.shape[1:]]

    def _pack_weight(self, weight: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError


class FusedConv(FusedLayer):
    """Computes relu(conv(x) + residual) in channels-last format. The ReLU and the residual are optional."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__(layer, dtype)
        self.conv_arguments: tuple[Any, ...] = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.uses_cudnn = supports_cudnn(self.weight)

    def _pack_weight(self, weight: Tensor, x: Tensor) -> Tensor:
        weight = weight.to(memory_format=torch.channels_last)
        # With one input channel the layout is ambiguous, and oneDNN packs for a kernel that is four times slower.
        if self.uses_onednn and x.shape[1] > 1:
            return _ONEDNN._reorder_convolution_weight(weight, *self.conv_arguments, [max(len(x), 32), *x.shape[1:]])
        return weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype, memory_format=torch.channels_last)
        weight, bias = self._get_packed_parameters(x)
        if self.uses_onednn and residual is None:
            return _ONEDNN._convolution_pointwise(
                x, weight, bias, *self.conv_arguments, "relu" if self.has_relu else "none", [], ""
            )
        if self.uses_onednn and residual is not None:
            activation = "relu" if self.has_relu else None
            return _ONEDNN._convolution_pointwise.binary(
                x, residual.to(self.dtype), weight, bias, *self.conv_arguments, "add", None, activation, [], None
            )
        padding, stride, dilation, groups = self.conv_arguments
        if self.has_relu and self.uses_cudnn and residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, groups)
        if self.has_relu and self.uses_cudnn and residual is not None:
            residual = residual.to(self.dtype, memory_format=torch.channels_last)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, stride, padding, dilation, groups)
        output = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        output = output if residual is None else output.add_(residual)
        return output.relu_() if self.has_relu else output


class FusedLinear(FusedLayer):
    """Computes relu(linear(x)). The ReLU is optional.

    If `flattens_input` is set, `x` is a feature map. The weight is then permuted to channels-last order, so that
    flattening `x` needs no copy.
    """

    flattens_input = False

    def _pack_weight(self, weight: Tensor, x: Tensor) -> Tensor:
        if self.flattens_input:
            weight = permute_to_channels_last(weight, x.shape[1:])
        return _ONEDNN._reorder_linear_weight(weight.contiguous(), 1024) if self.uses_onednn else weight

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._get_packed_parameters(x)
        x = x.movedim(1, -1).flatten(1) if self.flattens_input else x
        if weight.is_mkldnn:
            activation = "relu" if self.has_relu else "none"
            return _ONEDNN._linear_pointwise(x.to(self.dtype), weight, bias, activation, [], "")
        output = F.linear(x.to(self.dtype), weight, bias)
        return output.relu_() if self.has_relu else output


def permute_to_channels_last(weight: Tensor, feature_shape: torch.Size) -> Tensor:
    """Reorder the columns of a linear layer's `weight` to match a channels-last feature map of `feature_shape`."""
    return weight.unflatten(1, feature_shape).movedim(1, -1).flatten(1)


def max_pool_2x2(x: Tensor) -> Tensor:
    """Compute `F.max_pool2d(x, 2)` without its argmax indices, which dominate its cost on a CPU."""
    row_maxima = torch.maximum(x[..., :-1:2, :], x[..., 1::2, :])
    return torch.maximum(row_maxima[..., :-1:2], row_maxima[..., 1::2])
