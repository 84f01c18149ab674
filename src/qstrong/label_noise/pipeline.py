"""The interface between a label-noise estimate and the training loop."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from qstrong.label_noise.posterior import LabelPosterior, RowIndices


class LabelNoisePipeline(LabelPosterior, ABC):
    """Supplies the training targets. An estimate that depends on the network overrides the other methods too."""

    @abstractmethod
    def compute_soft_targets(self, row_indices: RowIndices) -> Tensor:
        """Return the (rows, classes) targets of the adaptive loss."""

    def record_predictions(self, row_indices: Tensor, probabilities: Tensor) -> None:
        """Receive the network's `probabilities` for these rows."""

    def check_generalization(self, is_class_repeated: Tensor) -> None:
        """Handle the end of the first epoch. `is_class_repeated` is true for each oversampled class."""

    def update_noise_model(self) -> None:
        """Update the estimate from the predictions so far."""

    def finalize_estimate(self) -> None:
        """Handle the end of training, when every row has predictions."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
