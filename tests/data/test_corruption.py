import numpy as np
import pytest

from qstrong.data import flip_labels, spoil_inputs
from qstrong.exceptions import InvalidParameterError


def test_flip_labels_changes_an_exact_fraction_uniformly():
    class_indices = np.ones(10_000, dtype=int)
    counts = np.bincount(flip_labels(class_indices, 4, 0.3, np.random.default_rng(0)))
    assert counts[1] == 7000
    assert np.abs(counts[[0, 2, 3]] - 1000).max() < 100
    assert (class_indices == 1).all()
    with pytest.raises(InvalidParameterError, match="between 0 and 1"):
        flip_labels(class_indices, 4, 30, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["noise", "outliers"])
@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf, "0.1", None])
def test_spoil_inputs_rejects_invalid_parameters(name, value):
    with pytest.raises(InvalidParameterError, match=f"{name} must be"):
        spoil_inputs(np.eye(3), **{"noise": 0, "outliers": 0, name: value}, seed=0)
