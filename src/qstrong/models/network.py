"""The Q-STRONG network, and the architecture from which it is built."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.models.backbones import BACKBONES, mlp
from qstrong.models.head import QuantumHead
from qstrong.models.pretrained import PretrainedBackbone
from qstrong.models.tabular import TabularBackbone
from qstrong.smoothing import BackboneHeadModel
from qstrong.utils.devices import translate_allocation_errors
from qstrong.utils.validation import check_choice, check_integer

# Values of `Architecture.backbone` besides the keys of `BACKBONES`. They are stored in saved models.
TABULAR_BACKBONE = "tabular"
CUSTOM_BACKBONE = "custom"
_PRETRAINED_BACKBONE = "pretrained"


def is_pretrained(backbone: object) -> bool:
    """Return whether `backbone` names a Hugging Face model, which is any string that is not a built-in name."""
    return isinstance(backbone, str) and backbone not in ("auto", TABULAR_BACKBONE, *BACKBONES)


def resolve_backbone(backbone: str | nn.Module, input_shape: tuple[int, ...]) -> str | nn.Module:
    """Return `backbone`, with "auto" replaced by "tabular" or "conv4". Raise if it does not take such inputs."""
    if isinstance(backbone, nn.Module):
        return backbone
    if not isinstance(backbone, str):
        raise InvalidParameterError(f"backbone must be a name or a torch module, not {backbone!r}.")
    is_table = len(input_shape) != 3
    if backbone == "auto":
        return TABULAR_BACKBONE if is_table else "conv4"
    if is_table and backbone not in (TABULAR_BACKBONE, "mlp"):
        raise InvalidParameterError(
            f"For a table the backbone must be 'auto', 'tabular', 'mlp' or a torch module, not {backbone!r}."
        )
    if not is_table and backbone == TABULAR_BACKBONE:
        raise InvalidParameterError("The backbone 'tabular' takes a table, not images. Use 'auto', or 'mlp'.")
    return backbone


@dataclass(frozen=True)
class Architecture:
    """Everything but the weights, and a custom backbone's code, that is needed to build a `QStrongNetwork`.

    Attributes:
        backbone: A key of `BACKBONES`, "tabular", "custom" or "pretrained".
        input_shape: The shape of one input.
        class_count: The number of logits.
        feature_count: The backbone's output size, which is the number m of operators.
        hilbert_dimension: The size K of each operator.
        standardize_input: Whether the MLP starts with BatchNorm, so that its input need not have unit scale.
        pretrained: The `metadata` of a `PretrainedBackbone`.
    """

    backbone: str
    input_shape: tuple[int, ...]
    class_count: int
    feature_count: int
    hilbert_dimension: int
    standardize_input: bool = False
    pretrained: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        built_in_names = (*BACKBONES, TABULAR_BACKBONE, CUSTOM_BACKBONE)
        check_choice("backbone", self.backbone, built_in_names if self.pretrained is None else (_PRETRAINED_BACKBONE,))
        for size in (*self.input_shape, self.class_count, self.feature_count, self.hilbert_dimension):
            check_integer("Each size of an architecture", size)

    @property
    def is_fully_connected(self) -> bool:
        """Whether the backbone is a built-in one without convolutions, whose forward pass is cheap."""
        return self.backbone in ("mlp", TABULAR_BACKBONE)


class QStrongNetwork(BackboneHeadModel):
    """x → backbone → features → quantum head → `.logits` and `.gap`."""

    head: QuantumHead

    def __init__(self, architecture: Architecture, backbone_module: nn.Module | None = None) -> None:
        """`backbone_module` is a custom backbone, which is copied, or a pretrained one with its weights loaded."""
        head = QuantumHead(architecture.feature_count, architecture.hilbert_dimension, architecture.class_count)
        super().__init__(
            _build_backbone(architecture, backbone_module), head, architecture.backbone == TABULAR_BACKBONE
        )
        self.architecture = architecture

    @classmethod
    def from_backbone(
        cls, backbone: str | nn.Module, input_shape: tuple[int, ...], class_count: int, standardize_input: bool = False
    ) -> Self:
        """Build a network with a head sized for `class_count`."""
        backbone = resolve_backbone(backbone, input_shape)
        # A density matrix has K² − 1 real degrees of freedom, which should exceed the number of classes. On a table the
        # eigensolver takes most of the time, so a few classes get a smaller K.
        min_dimension = 4 if backbone == TABULAR_BACKBONE and class_count <= 8 else 8
        hilbert_dimension = min(max(min_dimension, math.isqrt(class_count) + 2), 16)
        sizes = (input_shape, class_count, 4 * hilbert_dimension, hilbert_dimension)
        if isinstance(backbone, nn.Module):
            return cls(Architecture(CUSTOM_BACKBONE, *sizes), backbone)
        if is_pretrained(backbone):
            encoder = PretrainedBackbone.from_pretrained(backbone, input_shape)
            return cls(Architecture(_PRETRAINED_BACKBONE, *sizes, pretrained=encoder.metadata), encoder)
        return cls(Architecture(backbone, *sizes, standardize_input and backbone == "mlp"))

    def split_frozen_encoder(self) -> tuple[PretrainedBackbone | None, BackboneHeadModel]:
        """Return the frozen pretrained encoder, or None, and the trainable network that follows it."""
        if self.architecture.pretrained is None:
            return None, self
        encoder, trainable_backbone = self.backbone.children()
        assert isinstance(encoder, PretrainedBackbone)
        return encoder, BackboneHeadModel(trainable_backbone, self.head)


def _build_backbone(architecture: Architecture, module: nn.Module | None) -> nn.Module:
    input_shape, feature_count = architecture.input_shape, architecture.feature_count
    if architecture.pretrained is not None:
        encoder = module or PretrainedBackbone.from_metadata(architecture.pretrained)
        return nn.Sequential(encoder, _build_standardized_mlp(_infer_output_size(encoder, input_shape), feature_count))
    if module is not None:
        backbone = nn.Sequential(copy.deepcopy(module), nn.Flatten()).to("cpu", torch.float32)
        return backbone.append(nn.Linear(_infer_output_size(backbone, input_shape), feature_count))
    if architecture.standardize_input:
        return _build_standardized_mlp(input_shape[0], feature_count)
    if architecture.backbone == TABULAR_BACKBONE:
        return TabularBackbone(input_shape[0], feature_count)
    return BACKBONES[architecture.backbone](input_shape, feature_count).to(memory_format=torch.channels_last)


def _build_standardized_mlp(input_size: int, feature_count: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(input_size, affine=False), mlp((input_size,), feature_count))


def _infer_output_size(module: nn.Module, input_shape: tuple[int, ...]) -> int:
    """Return the number of features that a custom or pretrained `module` outputs per input."""
    try:
        with torch.no_grad(), translate_allocation_errors():
            return module.eval()(torch.zeros(2, *input_shape)).shape[1]
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"The backbone must map a float32 batch of inputs of shape {input_shape} to one tensor of features: {error}"
        ) from error
