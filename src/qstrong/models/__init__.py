"""Backbones, the quantum head, the network that combines them, and the classifier of denoised smoothing."""

from qstrong.models.backbones import is_small_input
from qstrong.models.denoised import DenoisedClassifier
from qstrong.models.head import QuantumOutput
from qstrong.models.network import (
    CUSTOM_BACKBONE,
    TABULAR_BACKBONE,
    Architecture,
    QStrongNetwork,
    is_pretrained,
    resolve_backbone,
)
from qstrong.models.pretrained import PretrainedBackbone
from qstrong.models.tabular import TabularBackbone

__all__ = [
    "CUSTOM_BACKBONE",
    "TABULAR_BACKBONE",
    "Architecture",
    "DenoisedClassifier",
    "PretrainedBackbone",
    "QStrongNetwork",
    "QuantumOutput",
    "TabularBackbone",
    "is_pretrained",
    "is_small_input",
    "resolve_backbone",
]
