"""A network whose backbone reads σ, with and without smoothing."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from qstrong import GapSchedule, evaluate
from qstrong.estimators.inference import build_smoothed_classifier, compute_network_outputs
from qstrong.models import Architecture, QStrongNetwork
from qstrong.smoothing.backends import FusedBackend


class SigmaBackbone(nn.Module):
    """Outputs features of σ alone, so that every noise sample of a level has the same class."""

    def __init__(self):
        super().__init__()
        self.linear_layer = nn.Linear(1, 4)

    def forward(self, x, sigma):
        return self.linear_layer(0 * x + 10 * sigma)


def test_smoothed_network_receives_each_sigma_and_the_noiseless_network_receives_0():
    network = QStrongNetwork(Architecture("mlp", (1,), class_count=8, feature_count=4, hilbert_dimension=3))
    network.backbone, network.reads_sigma = SigmaBackbone(), True
    x, sigmas = torch.zeros(1, 1), (2.0, 0.1, 0.0)
    expected_classes = [int(network(x, sigma).logits.argmax()) for sigma in sigmas]
    assert len(set(expected_classes)) > 1
    assert compute_network_outputs(network, x.numpy()).logits.argmax() == expected_classes[-1]

    preprocessor = SimpleNamespace(perturbation_mask=None)
    # With the small κ no sample passes the gate, so the second level predicts.
    for kappa, expected_class in zip((2.0, 0.5), expected_classes[:2], strict=True):
        schedule = GapSchedule(sigmas[:2], kappa, beta=0)
        smoothed = build_smoothed_classifier(network, preprocessor, schedule, "float32", "spectral")
        assert smoothed.predict(x, n=100) == expected_class
        assert smoothed._prepared_model.reader.head is network.head
        assert all(isinstance(smoothed._prepared_model.get_backend(sigma), FusedBackend) for sigma in sigmas[:2])
    table = evaluate(smoothed, x, expected_classes[-1:], trials="device").device_noise.set_index("noise")
    np.testing.assert_array_equal(table.loc[["none", "depolarising, p = 0.01"], "accuracy"], 1)
