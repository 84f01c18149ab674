"""The standard networks that the benchmarks time, with ten classes and no quantum head."""

import torch
from torch import nn
lazy import torchvision

from qstrong.models.backbones import conv4, mlp, resnet18


def lenet(input_shape, class_count):
    """Return LeNet-5 as used on MNIST in the randomized smoothing literature."""
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, class_count),
    )


class BasicBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(in_channels, out_channels, 1, 2, bias=False), nn.BatchNorm2d(out_channels)])

    def forward(self, x):
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet110(input_shape, class_count):
    """Return the CIFAR-10 ResNet-110 (He et al. 2016) with projection shortcuts, which Cohen et al. certify."""
    channel_counts = [16] * 19 + [32] * 18 + [64] * 18
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        *map(BasicBlock, channel_counts[:-1], channel_counts[1:], strict=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, class_count),
    )


def resnet50(input_shape, class_count):
    """Return torchvision's ResNet-50."""
    return torchvision.models.resnet50(num_classes=class_count)


def vit(input_shape, class_count):
    """Return torchvision's ViT-B/16."""
    return torchvision.models.vit_b_16(num_classes=class_count)


NETWORKS = {
    "mlp": (mlp, (64,)),
    "lenet": (lenet, (1, 28, 28)),
    "conv4": (conv4, (1, 28, 28)),
    "resnet18": (resnet18, (3, 32, 32)),
    "resnet110": (resnet110, (3, 32, 32)),
    "resnet50": (resnet50, (3, 224, 224)),
    "vit": (vit, (3, 224, 224)),
}


def build_network(name):
    """Return a randomly initialized network and the shape of one input."""
    factory, input_shape = NETWORKS[name]
    return factory(input_shape, 10), input_shape
