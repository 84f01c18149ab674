"""The label-noise estimate from a network's own predictions, for images that have no better predictor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qstrong.data import sample_by_class
from qstrong.label_noise.class_significance import find_predictable_classes
from qstrong.label_noise.noise_model import NoiseModel
from qstrong.label_noise.out_of_sample import predict_out_of_sample
from qstrong.label_noise.pipeline import LabelNoisePipeline
from qstrong.label_noise.posterior import RowIndices
from qstrong.label_noise.posterior_weight import compute_posterior_weight

# Per update of a row's network predictions, which is once per epoch.
_EMA_DECAY = 0.7
# Limits on the sample that tests whether a network's accuracy can be more than memorization.
_MAX_REGRESSION_ROW_COUNT = 5_000
_MAX_REGRESSION_ELEMENT_COUNT = 10**8


class NetworkPipeline(LabelNoisePipeline):
    """Estimates the posterior during training. Until the first update, every label is taken as correct.

    Args:
        inputs: Encoded inputs. Indexing them gives float32 arrays.
        labels: The given labels as class indices.
        device: Where to compute.
        verified_mask: The rows whose labels are known to be correct.

    Attributes:
        pred_probs: An exponential moving average of the network's predictions on each row's noise samples, which is 0
            until the row is first predicted.
        posterior_weight: The weight of the posterior, against the given labels, in the training targets.
    """

    def __init__(
        self, inputs: Any, labels: np.ndarray, device: torch.device, verified_mask: np.ndarray | None = None
    ) -> None:
        super().__init__(labels, int(labels.max()) + 1, self._get_network_log_probs, verified_mask, device)
        self._inputs, self._network_generalizes = inputs, False
        self.pred_probs = torch.zeros(len(labels), self.class_count, device=device)
        self.posterior_weight = torch.ones((), device=device)

    def compute_soft_targets(self, row_indices: RowIndices) -> Tensor:
        """Return the posterior, mixed with the given labels if the network is weak."""
        return self.get_one_hot_labels(row_indices).lerp(self.compute_posterior(row_indices), self.posterior_weight)

    def record_predictions(self, row_indices: Tensor, probabilities: Tensor) -> None:
        """Add the network's `probabilities` for these rows to the moving average."""
        self.pred_probs[row_indices] = self.pred_probs[row_indices].lerp(probabilities.nan_to_num(), 1 - _EMA_DECAY)

    def check_generalization(self, is_class_repeated: Tensor) -> None:
        """Record whether the network's predictions beat chance.

        Call it after the first epoch, in which each row is predicted before it is trained on, unless oversampling
        repeats its class. Later predictions can beat chance by memorization.
        """
        is_unseen = self.pred_probs.any(1) & ~is_class_repeated[self.labels]
        is_predictable = find_predictable_classes(self.pred_probs[is_unseen], self.labels[is_unseen])
        self._network_generalizes = bool(is_predictable.any())

    def update_noise_model(self, *, test_separation: bool = False) -> None:
        """Fit the noise model to the network's predictions so far."""
        is_predicted = self.pred_probs.any(1)
        self.fit(is_predicted.nonzero()[:, 0].cpu().numpy(), test_separation=test_separation)
        pred_probs = torch.nn.functional.normalize(self.pred_probs[is_predicted], p=1)
        self.posterior_weight = compute_posterior_weight(pred_probs, self.labels[is_predicted])

    def finalize_estimate(self) -> None:
        """Fit the noise model a last time. Discard it if the network may only have memorized the labels."""
        self.update_noise_model(test_separation=True)
        if not (self._network_generalizes or self._is_predictable_by_kernel_ridge()):
            self.noise_model = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "pred_probs": self.pred_probs,
            "network_generalizes": self._network_generalizes,
            "posterior_weight": self.posterior_weight,
            "noise_model": {} if self.noise_model is None else self.noise_model._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.labels.device
        self.pred_probs, self.posterior_weight = state["pred_probs"].to(device), state["posterior_weight"].to(device)
        self._network_generalizes = state["network_generalizes"]
        if state["noise_model"]:
            self.noise_model = NoiseModel(**{name: tensor.to(device) for name, tensor in state["noise_model"].items()})

    def _get_network_log_probs(self, row_indices: RowIndices) -> Tensor:
        return self.pred_probs[None, row_indices].clamp_min(1e-12).log()

    def _is_predictable_by_kernel_ridge(self) -> bool:
        """Return whether kernel ridge regression on a stratified sample of the rows beats chance for any class."""
        elements_per_row = math.prod(self._inputs.shape[1:])
        max_row_count = min(_MAX_REGRESSION_ROW_COUNT, _MAX_REGRESSION_ELEMENT_COUNT // elements_per_row)
        labels = self.labels.cpu().numpy()
        row_indices, _ = sample_by_class(labels, max_row_count, np.random.default_rng(0))
        pixels, labels = self._inputs[row_indices].reshape(len(row_indices), -1), labels[row_indices]
        log_probs = predict_out_of_sample(labels, None, [pixels], torch.device("cpu"), seed=0).log_probs
        return bool(find_predictable_classes(log_probs[0], torch.tensor(labels)).any())
