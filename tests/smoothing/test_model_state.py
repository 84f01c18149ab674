"""Changes to the base classifier are detected, and sampling leaves its state unchanged."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qstrong import Smoothed
from qstrong.exceptions import UnsupportedModelError
from qstrong.models.backbones import conv4
from tests.smoothing.models import SHAPE, CustomForwardModel, build_linear_model

pytestmark = pytest.mark.usefixtures("device", "disable_tf32")


def test_attribute_and_weight_changes_invalidate_the_cache():
    model = CustomForwardModel(lambda module, x: module.sign * module.fc(x.flatten(1))[:, :2])
    model.sign, x = 1.0, 5 * torch.randn(1, *SHAPE)
    smoothed = Smoothed(model, 0.01)
    initial_label = smoothed.predict(x)
    model.sign = -1.0
    assert smoothed.predict(x) == 1 - initial_label
    model.fc.weight.data.neg_()
    model.fc.bias.data.neg_()
    assert smoothed.predict(x) == initial_label


def test_device_copy_is_validated_and_never_cached(monkeypatch):
    monkeypatch.setattr("qstrong.smoothing.model_state.get_model_device", lambda model: torch.device("meta"))
    model, x = (
        CustomForwardModel(lambda module, x: module.options["sign"] * module.linear_layer(x - module.mean)),
        torch.ones(1, 1),
    )
    model.options, model.linear_layer, model.mean = {"sign": 1}, build_linear_model([1.0]), torch.zeros(1, 1)
    smoothed = Smoothed(model, 0.1)
    initial_label = smoothed.predict(x)
    model.options["sign"] = -1
    assert smoothed.predict(x) == 1 - initial_label
    stateful_model = CustomForwardModel(lambda module, x: x + 0 * module.norm.num_batches_tracked.add_(1))
    with pytest.raises(UnsupportedModelError, match="changes its own weights or buffers"):
        Smoothed(stateful_model, 0.5).certify(torch.ones(1, 2), n=100)


def test_weight_change_invalidates_the_cache_without_affecting_the_first_input():
    model = nn.Sequential(build_linear_model([1.0], bias=-50.0), nn.ReLU(), build_linear_model([0.0, -1.0], bias=1.0))
    smoothed, inputs = Smoothed(model, 0.5), torch.tensor([[0.0], [100.0]])
    assert smoothed.predict(inputs).tolist() == [1, 0]
    model[2].weight.data.neg_()
    assert smoothed.predict(inputs).tolist() == [1, 1]


def test_attribute_change_invalidates_the_cache_without_affecting_earlier_inputs():
    model = nn.Sequential(nn.Hardtanh(-10, 10), build_linear_model([1.0], -4.0))
    smoothed = Smoothed(model, 0.5)
    smoothed.predict(torch.zeros(1, 1))
    model[0].max_val = 3
    assert smoothed.predict(torch.tensor([[0.0], [6.0]])).tolist() == [0, 0]


def test_outer_autocast_does_not_change_the_classifier(device):
    smoothed, x = Smoothed(lambda z: F.linear(z, z.new_tensor([[1.0], [1.001]])), 0.1), torch.ones(1, 1)
    with torch.autocast(device, torch.bfloat16):
        assert smoothed.predict(x) == 1


def test_unpickled_classifier_is_reproducible_across_threads():
    smoothed, x = Smoothed(conv4(SHAPE, 4), 0.5), torch.randn(2, *SHAPE)
    expected = smoothed.certify(x, n=100, seed=0).radius
    assert expected.max() > 0
    unpickled = [pickle.loads(pickle.dumps(smoothed)) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        for radius in pool.map(lambda instance: instance.certify(x, n=100, seed=0).radius, unpickled * 3):
            np.testing.assert_array_equal(radius, expected)


def test_concurrent_calls_do_not_update_a_model_in_training_mode():
    model = nn.Sequential(nn.BatchNorm1d(2))
    jobs = [(Smoothed(model, 0.25, batch_size=20), n) for n in (200, 4_000, 500, 4_000)]
    with ThreadPoolExecutor(2) as pool:
        radii = list(pool.map(lambda job: job[0].certify(torch.tensor([[5.0, 0.0]]), n=job[1]).radius[0], jobs))
    assert min(radii) > 0.4
    assert model.training and model[0].num_batches_tracked == 0
