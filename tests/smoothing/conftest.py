import pytest
import torch


@pytest.fixture
def disable_tf32(monkeypatch):
    """TF32 rounds a fused convolution and the original differently, which would change some predictions on a GPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
