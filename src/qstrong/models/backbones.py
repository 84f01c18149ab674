"""The built-in backbones. Each maps a batch of inputs to a (batch, feature_count) tensor.

Layer indices and attribute names are the tensor names of saved models, so they must not change.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn


def is_small_input(input_shape: tuple[int, ...]) -> bool:
    """Return whether an input is a table row or an image under 16 pixels a side."""
    return len(input_shape) == 1 or min(input_shape[1:]) < 16


def mlp(input_shape: tuple[int, ...], feature_count: int) -> nn.Sequential:
    """Build two hidden layers of 256 units on the flattened input."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, feature_count),
    )


def conv4(input_shape: tuple[int, ...], feature_count: int) -> nn.Sequential:
    """Build four convolutions and a hidden layer, for small images of shape (C, H, W)."""
    # The smallest images need their full resolution and few channels. Larger ones are downsampled first, for speed.
    stride, early_channels, late_channels = (1, 16, 32) if is_small_input(input_shape) else (2, 32, 64)
    convolutions = [(early_channels, stride), (early_channels, 1), (late_channels, 2), (late_channels, 1)]
    return _build_convnet(input_shape, convolutions, 128, feature_count)


def slim(input_shape: tuple[int, ...], feature_count: int) -> nn.Sequential:
    """Build Conv-4 at a quarter of the cost. It downsamples earlier, because a large σ destroys fine detail."""
    return _build_convnet(input_shape, [(16, 2), (32, 2), (32, 1), (64, 2)], 256, feature_count)


def resnet18(input_shape: tuple[int, ...], feature_count: int) -> nn.Sequential:
    """Build ResNet-18 (He et al. 2016) with the 3×3 stem that is usual for CIFAR-10, for images of shape (C, H, W)."""
    channel_counts = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *_build_conv_batchnorm(input_shape[0], 64, 3, 1),
        nn.ReLU(),
        *map(_ResidualBlock, channel_counts[:-1], channel_counts[1:], strict=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, feature_count),
    )


# The keys are values of the `backbone` parameter, and are stored in saved models.
BACKBONES: dict[str, Callable[[tuple[int, ...], int], nn.Sequential]] = {
    "mlp": mlp,
    "conv4": conv4,
    "slim": slim,
    "resnet18": resnet18,
}


def _build_convnet(
    input_shape: tuple[int, ...], convolutions: list[tuple[int, int]], hidden_size: int, feature_count: int
) -> nn.Sequential:
    """Build `convolutions`, each given as (out_channels, stride), followed by one hidden layer."""
    network, (channel_count, height, width) = nn.Sequential(), input_shape
    for out_channels, stride in convolutions:
        kernel_size = 3 if network else 2 * stride + 1
        network.extend([*_build_conv_batchnorm(channel_count, out_channels, kernel_size, stride), nn.ReLU()])
        channel_count, height, width = out_channels, math.ceil(height / stride), math.ceil(width / stride)
    if max(height, width) > 8:
        height, width = min(height, 8), min(width, 8)
        network.append(nn.AdaptiveAvgPool2d((height, width)))
    hidden_layer = nn.Linear(channel_count * height * width, hidden_size)
    return network.extend([nn.Flatten(), hidden_layer, nn.ReLU(), nn.Linear(hidden_size, feature_count)])


def _build_conv_batchnorm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return convolution, nn.BatchNorm2d(out_channels)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.body = nn.Sequential(
            *_build_conv_batchnorm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *_build_conv_batchnorm(out_channels, out_channels, 3, 1),
        )
        projection = _build_conv_batchnorm(in_channels, out_channels, 1, stride) if stride > 1 else ()
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))
