import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs

from qstrong import QStrongClassifier
from qstrong.exceptions import InvalidDataError
from qstrong.training import select_noise_levels
from qstrong.training.augmentation import build_noise_augmenter
from qstrong.training.distillation import add_synthetic_rows, generate_synthetic_rows
from qstrong.training.validation_split import split_with_oversampling


def test_predictions_resolve_detail_that_the_training_noise_erases():
    x = np.random.default_rng(0).uniform(-2, 2, (3_000, 1))
    y = np.floor(x[:, 0] / 0.5) % 2
    classifier = QStrongClassifier(sigma=2, epochs=40, random_state=0).fit(x[:1_000], y[:1_000])
    assert classifier.score(x[1_000:], y[1_000:]) > 0.93


def test_probabilities_of_overlapping_classes_are_close_to_the_bayes_posterior():
    x, y = make_blobs(2_600, centers=[[0] * 8, [1.5] + [0] * 7], random_state=0)
    classifier = QStrongClassifier(sigma=0.25, random_state=0).fit(x[:600], y[:600])
    expected = 1 / (1 + np.exp(1.5 * (0.75 - x[600:, 0])))
    assert np.abs(classifier.predict_proba(x[600:])[:, 1] - expected).mean() < 0.11


def test_synthetic_rows_keep_indicators_binary_and_values_in_range():
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.normal(size=2_500), rng.integers(2, size=2_500)]).astype(np.float32)
    variants = generate_synthetic_rows(table, rng)
    assert variants.shape == (9, 2_500, 2) and np.isin(variants[..., 1], (0, 1)).all()
    assert np.abs(variants[..., 0]).max() <= np.abs(table[:, 0]).max() + 1e-5
    assert (variants[..., 0] != table[:, 0]).mean() == pytest.approx(0.15, abs=0.02)


def test_each_synthetic_row_gets_its_teacher_probabilities():
    rows = np.arange(12, dtype=np.float32)[:, None]  # Four real rows, then two variants of each.
    augmenter = build_noise_augmenter(rows, (0.0,), None, "none", torch.device("cpu"))
    augmenter = add_synthetic_rows(augmenter, torch.from_numpy(rows[4:]), torch.tensor([False, True, True, True]))
    row_indices = torch.arange(400) % 4
    inputs, _, teacher_probs = augmenter(row_indices, 1)
    assert (inputs[0, :, 0] % 4).long().equal(row_indices)
    assert teacher_probs.equal(inputs[0] * (inputs[0] >= 4))
    assert set(range(12)) - set(inputs.flatten().tolist()) == {4, 8}


@pytest.mark.parametrize(("distance", "expected_top"), [(1, 1), (8, 2), (100, 4)])
@pytest.mark.parametrize("scale", [1, 64])
def test_noise_levels_follow_the_class_distance_and_the_column_scale(distance, expected_top, scale):
    labels = (np.arange(2_000) < 100).astype(int)
    rows = np.random.default_rng(0).normal(size=(2_000, 3))
    rows[:, 0] += distance * labels
    levels, radii = select_noise_levels(scale * rows, labels, np.ones(3, bool))
    assert (levels[0], levels[-1]) == (scale * expected_top, scale / 32)
    assert radii[:3] == pytest.approx((0, 0.05 * scale, 0.1 * scale))
    assert radii[-1] == 2 * levels[0]


def test_smallest_level_rises_for_a_large_column_but_does_not_blur_the_others():
    x, y = make_blobs(100, centers=6 * np.eye(3), random_state=0)
    assert select_noise_levels(x * [0.3, 0.3, 50], y, np.ones(3, bool)).sigmas[-1] == 1 / 8
    with pytest.raises(InvalidDataError, match="float32 is too coarse"):
        QStrongClassifier(scale=1, epochs=1).fit(x * [1, 1, 3_000], y)


def test_validation_split_oversamples_a_small_class_and_weights_undo_it():
    labels = np.repeat([0, 1, 2], [5_000, 150, 3])
    train_indices, validation_indices, weights = split_with_oversampling(labels, 0.05, np.random.default_rng(0))
    assert np.bincount(labels[validation_indices]).tolist() == [250, 30, 3]
    assert np.bincount(labels[validation_indices], weights) == pytest.approx([5_000, 150, 3])
    assert np.intersect1d(train_indices, validation_indices).tolist() == [5_150, 5_151, 5_152]
    assert len(np.union1d(train_indices, validation_indices)) == len(labels)


def test_calibration_keeps_a_class_of_four_rows():
    y = np.repeat([0, 1, 2], [100, 100, 4])
    x = np.array([-1, 1, 0])[y, None] + np.random.default_rng(0).normal(size=(204, 1)) / 20
    classifier = QStrongClassifier(random_state=0).fit(x, y)
    assert classifier.certify(x[-4:], n=1_000).prediction.tolist() == [2] * 4


def test_small_class_keeps_its_votes_at_a_large_sigma():
    y = (np.arange(1_500) < 75).astype(int)
    x = np.random.default_rng(0).normal(size=(1_500, 1)) / 2 + 2 * y[:, None]
    classifier = QStrongClassifier(sigma=1, scale=1, epochs=25, random_state=0).fit(x, y)
    # Under the noise, the Bayes boundary for the true class sizes is at 2.84.
    assert classifier.certify([[0.0], [2.3]], n=2_000).prediction.tolist() == [0, 1]
