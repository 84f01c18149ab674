"""A base classifier in two stages, which sampling runs with different batch sizes and precisions."""

from typing import Any

import torch
from torch import Tensor, nn

from qstrong.smoothing.model_state import Model, has_hooks
from qstrong.smoothing.sigma_argument import bind_sigma

_DEFAULT_SIGMA = 0.0


class BackboneHeadModel(nn.Module):
    """Compute head(backbone(x)), for a head that needs float32 and much larger batches than suit the backbone.

    If `reads_sigma` is set, the backbone is called as backbone(x, sigma). Otherwise `sigma` is ignored. The head never
    receives it. Sampling runs the stages separately unless a subclass overrides `forward` or `compute_features`.
    """

    def __init__(self, backbone: nn.Module, head: nn.Module, reads_sigma: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.reads_sigma = reads_sigma

    def forward(self, x: Tensor, sigma: float | Tensor = _DEFAULT_SIGMA) -> Any:
        features = self.compute_features(x, sigma)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(features.to(x.dtype))

    def compute_features(self, x: Tensor, sigma: float | Tensor = _DEFAULT_SIGMA) -> Tensor:
        """Return the backbone's output."""
        return self.backbone(x, sigma) if self.reads_sigma else self.backbone(x)


def split_backbone_and_head(model: Model, sigma: float | None) -> tuple[Model, nn.Module | None]:
    """Return a backbone and a head that compute model(x, sigma), or model(x) if `sigma` is None, from x alone.

    If `model` cannot be split, the backbone computes all of it and the head is None.
    """
    if (
        isinstance(model, BackboneHeadModel)
        and type(model).forward is BackboneHeadModel.forward
        and getattr(model.compute_features, "__func__", None) is BackboneHeadModel.compute_features
        and not has_hooks(model)
    ):
        backbone_sigma = _DEFAULT_SIGMA if sigma is None else sigma
        return bind_sigma(model.backbone, backbone_sigma if model.reads_sigma else None), model.head
    return bind_sigma(model, sigma), None
