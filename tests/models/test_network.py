import pytest
from torch import nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.models import QStrongNetwork


@pytest.mark.parametrize("backbone", [nn.Linear(5, 2), nn.BatchNorm2d(3), nn.Bilinear(3, 3, 2), nn.LSTM(3, 2)])
def test_incompatible_custom_backbone_raises(backbone):
    with pytest.raises(UnsupportedModelError, match=r"inputs of shape \(3,\)"):
        QStrongNetwork.from_backbone(backbone, (3,), 2)
