import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from qstrong import Smoothed, evaluate
from qstrong.data import draw_corruption_offsets, spoil_inputs
from qstrong.evaluation.image_corruptions import generate_image_corruptions
from qstrong.exceptions import QStrongError

pytestmark = pytest.mark.usefixtures("repeatable_noise")


def build_brightness_classifier():
    """Return a classifier that predicts class c for an image whose mean pixel value is about 25c / 255."""
    layer, class_means = nn.Linear(3 * 32 * 32, 10), torch.arange(10) * 25 / 255
    layer.weight.data, layer.bias.data = class_means[:, None].repeat(1, 3_072) / 3_072, -class_means.square() / 2
    return Smoothed(nn.Sequential(nn.Flatten(), layer), 0.05)


@pytest.fixture
def cifar10c_directory(tmp_path):
    """CIFAR-10-C files in which the brightness matches the label only at severity 3."""
    labels = np.tile(np.arange(10, dtype=np.uint8), 5)
    image_classes = np.where(np.arange(50) // 10 == 2, labels, (labels + 1) % 10).astype(np.uint8)
    np.save(tmp_path / "labels.npy", labels)
    np.save(tmp_path / "zoom_blur.npy", np.broadcast_to(25 * image_classes[:, None, None, None], (50, 32, 32, 3)))
    return tmp_path


def test_image_corruptions_have_the_documented_magnitudes():
    rng = np.random.default_rng(0)
    images = np.full((40, 3, 16, 16), 0.4)
    gaussian, shot, impulse, _, _ = dict(generate_image_corruptions(images, rng)).values()
    assert (gaussian.std(), shot.std()) == pytest.approx((0.08, (0.4 / 100) ** 0.5), rel=0.03)
    assert [(impulse == value).mean() for value in (0, 1)] == pytest.approx([0.015, 0.015], rel=0.15)
    for channel_count in (1, 2, 3):
        ramp_image = np.linspace(0.2, 0.8, 16 * channel_count).reshape(1, channel_count, 1, 16).repeat(12, 2)
        *_, contrast, jpeg = dict(generate_image_corruptions(ramp_image, rng)).values()
        np.testing.assert_allclose(contrast.std((2, 3)), 0.4 * ramp_image.std((2, 3)))
        assert 0 < np.abs(jpeg - ramp_image).max() < 0.05


def test_cifar10c_is_read_at_the_requested_severity(cifar10c_directory):
    smoothed, images = build_brightness_classifier(), torch.zeros(2, 3, 32, 32)
    options = {"trials": "corruptions", "cifar10c": cifar10c_directory}
    table = evaluate(smoothed, images, [0, 0], **options).corruptions.set_index("corruption")
    assert table.filter(like="CIFAR", axis=0).to_dict("index") == {
        "CIFAR-10-C zoom blur, severity 3": {"network": 1, "smoothed": 1}
    }
    assert evaluate(smoothed, images, [0, 0], **options, severity=4).corruptions["network"].iloc[-1] == 0
    (cifar10c_directory / "fog.npy").write_bytes((cifar10c_directory / "zoom_blur.npy").read_bytes()[:9_000])
    with pytest.raises(QStrongError, match=r"Cannot read .*fog\.npy"):
        evaluate(smoothed, images, [0, 0], **options)


def test_heavy_tailed_noise_and_outliers_have_the_documented_distributions():
    rng = np.random.default_rng(0)
    noise, outliers = (draw_corruption_offsets((100_000,), *parameters, rng) for parameters in [(0.1, 0), (0, 0.05)])
    # For two degrees of freedom, P(|t| > s) = 1 − s/√(2 + s²).
    assert (np.abs(noise) > 0.5).mean() == pytest.approx(1 - 5 / 27**0.5, rel=0.1)
    assert (np.abs(outliers) == 10).mean() == pytest.approx(0.05, rel=0.1)


def test_input_corruption_preserves_categories_missing_values_and_the_pixel_dtype():
    frame = pd.DataFrame({"mass": [np.nan, *np.random.default_rng(0).normal(0, 100, 999)], "site": "north"})
    original, corrupted = frame.copy(), spoil_inputs(frame, 0, 0.5, seed=0)
    assert frame.equals(original) and corrupted["site"].equals(frame["site"]) and np.isnan(corrupted["mass"][0])
    assert (corrupted["mass"] - frame["mass"]).abs().max() == pytest.approx(1_000, rel=0.1)
    images = spoil_inputs(np.full((9, 8, 8), 100, np.uint8), 0, 0.5, seed=0)
    assert images.dtype == np.uint8 and set(images.flat) == {0, 100, 255}
