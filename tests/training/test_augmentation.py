import numpy as np
import pytest
import torch
from torch import nn

from qstrong import QStrongClassifier
from qstrong.training.augmentation import build_noise_augmenter

CPU = torch.device("cpu")


def test_noise_is_redrawn_on_each_call_and_respects_the_perturbation_mask():
    augmenter = build_noise_augmenter(np.zeros((1, 3), np.float32), (0.5,), np.array([True, True, False]), "none", CPU)
    first, second = (augmenter(torch.tensor([0]), 2_000).inputs[:, 0] for _ in range(2))
    assert not np.isin(first[:, 0], second[:, 0]).all()
    assert first.std(0).tolist() == pytest.approx([0.5, 0.5, 0], abs=0.03)


def test_training_and_certification_add_equal_noise_before_normalization():
    batches = []

    class NormalizingBackbone(nn.Module):
        def forward(self, x):
            batches.append(x.detach().cpu())
            return x / 0.1 if x.ndim == 4 else x

    x, y = np.zeros((64, 1, 4, 4)), np.arange(64) % 2
    classifier = QStrongClassifier(backbone=NormalizingBackbone(), sigma=0.3, epochs=5).fit(x, y)
    training_samples = torch.cat(batches)
    classifier.certify(x[:1], n=100)
    batches.clear()
    classifier.certify(x[:1], n=1_000)
    assert [training_samples.std(), torch.cat(batches).std()] == pytest.approx([0.3, 0.3], abs=0.01)


def test_crop_augmentation_shifts_by_up_to_an_eighth_and_flips():
    image = np.zeros((1, 2, 16, 24), np.float32)
    image[0, 1, 8, 5] = 1
    samples = build_noise_augmenter(image, (1e-6,), None, "crop", CPU)(torch.zeros(2_000, dtype=int), 1).inputs[0]
    pixel_indices = {tuple(index) for index in (samples > 0.5).nonzero()[:, 1:].tolist()}
    assert pixel_indices == {(1, row, column) for row in range(6, 11) for column in (*range(3, 8), *range(16, 21))}
