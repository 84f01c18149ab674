import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qstrong.data import split_stratified


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.floats(0, 1))
def test_split_is_a_stratified_partition_that_keeps_every_class(counts, fraction):
    rng = np.random.default_rng(0)
    class_indices = rng.permutation(np.repeat(2 * np.arange(len(counts)), counts))
    train_indices, test_indices = split_stratified(class_indices, fraction, rng)
    assert sorted([*train_indices, *test_indices]) == list(range(len(class_indices)))
    assert set(class_indices[train_indices]) == set(class_indices)
    for label, count in enumerate(counts):
        assert abs((class_indices[test_indices] == 2 * label).sum() - fraction * count) <= 1


def test_split_reaches_the_test_fraction_with_small_classes():
    assert len(split_stratified(np.arange(300) // 3, 0.1, np.random.default_rng(0))[1]) == 30
