"""Measure the accuracy that per-sample clipping costs a small image network, with BatchNorm and with GroupNorm.

python -m benchmarks.clipping_accuracy CIFAR10 [--images 10000] [--epochs 4] [--quantile 0.8] [--seeds 3]
"""

import argparse
import itertools
import math
import statistics

import torch
import torch.nn.functional as F
from torch import nn

from qstrong.clipping import QuantileClipper
from qstrong.data import load_training_data
from qstrong.models.backbones import slim

BATCH_SIZE, LEARNING_RATE, GROUP_COUNT = 64, 0.003, 8


def convert_to_tensors(dataset, image_count=None):
    """Return channels-last images in [−2, 2] and their class indices."""
    images = torch.tensor(dataset.x[:image_count]).contiguous(memory_format=torch.channels_last) / 64 - 2
    classes = sorted(set(dataset.y))
    return images, torch.tensor([classes.index(label) for label in dataset.y[:image_count]])


def train_model(images, labels, normalization, quantile, epoch_count, seed):
    torch.manual_seed(seed)
    model = slim(images.shape[1:], 10)
    for index, layer in enumerate(model):
        if normalization == "GroupNorm" and isinstance(layer, nn.BatchNorm2d):
            model[index] = nn.GroupNorm(GROUP_COUNT, layer.num_features)
    model.to(memory_format=torch.channels_last)
    step_count = math.ceil(len(images) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, epoch_count * step_count)
    backward = QuantileClipper(model, quantile).backward if quantile < 1 else lambda losses: losses.mean().backward()
    for _ in range(epoch_count):
        for indices in torch.randperm(len(images)).tensor_split(step_count):
            optimizer.zero_grad()
            backward(F.cross_entropy(model(images[indices]), labels[indices], reduction="none"))
            optimizer.step()
            scheduler.step()
    return model.eval()


@torch.no_grad()
def measure_accuracy(model, images, labels):
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(256)])
    return 100 * (predictions == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", help="the directory of CIFAR-10's batches")
    parser.add_argument("--images", type=int, default=10_000, help="the number of training images")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--quantile", type=float, default=0.8)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    dataset = load_training_data(options.cifar10)
    train, test = convert_to_tensors(dataset, options.images), convert_to_tensors(dataset.test)
    print("| normalization | quantile | mean accuracy, % | by seed |\n" + "| --- " * 4 + "|")
    for normalization, quantile in itertools.product(["BatchNorm", "GroupNorm"], [1, options.quantile]):
        accuracies = [
            measure_accuracy(train_model(*train, normalization, quantile, options.epochs, seed), *test)
            for seed in range(options.seeds)
        ]
        by_seed = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(f"| {normalization} | {quantile} | {statistics.mean(accuracies):.1f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
