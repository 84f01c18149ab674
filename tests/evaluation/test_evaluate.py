import numpy as np
import pytest
import torch
from torch import nn

from qstrong import Smoothed, evaluate
from qstrong.exceptions import QStrongError
from tests.smoothing.models import build_linear_model

pytestmark = pytest.mark.usefixtures("repeatable_noise")


def test_all_evaluations_agree_on_clean_accuracy_and_preserve_the_rng_state(classifier_and_data):
    classifier, frame, labels = classifier_and_data
    expected_rng_state = torch.get_rng_state()
    evaluation = evaluate(classifier, frame, labels, rows=40)
    assert torch.equal(expected_rng_state, torch.get_rng_state())
    clean_accuracy = classifier.score(frame.iloc[evaluation.rows], labels[evaluation.rows])
    assert evaluation.attacks["network"][0] == evaluation.corruptions["network"][0] == clean_accuracy
    assert evaluation.device_noise["accuracy"][0] == clean_accuracy
    assert (evaluation.attacks["certified"] <= evaluation.attacks["smoothed"]).all()
    assert evaluation.attacks["smoothed"].is_monotonic_decreasing
    np.testing.assert_allclose(evaluation.drift["gap"], classifier.gap(frame.iloc[evaluation.rows]), rtol=1e-3)
    assert not evaluation.corruptions["corruption"].str.contains("JPEG").any()


def test_unknown_labels_count_as_incorrect_and_warn_at_the_call_site():
    with pytest.warns(UserWarning, match="1 inputs have labels") as caught_warnings:
        evaluation = evaluate(Smoothed(nn.Identity(), 0.1), torch.eye(2), [0, 7], trials="corruptions")
    assert evaluation.corruptions.loc[0, ["network", "smoothed"]].tolist() == [0.5, 0.5]
    assert caught_warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"y": [0]}, "one label for each"),
        ({"y": ["a", "b"]}, "the classes are"),
        ({"model": nn.Linear(2, 2)}, "Smoothed"),
        ({"model": Smoothed(lambda batch: batch, 1)}, "Omit 'device' from trials="),
        ({"trials": ["weather"]}, "Each value of trials="),
        ({"radii": [-1]}, "radii"),
        ({"cifar10c": "."}, "3×32×32"),
        ({"cifar10c": ".", "trials": ["attacks"]}, "cifar10c='.' requires 'corruptions'"),
        ({"severity": 6}, "severity"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, expected_message):
    with pytest.raises(QStrongError, match=expected_message):
        evaluate(**{"model": Smoothed(build_linear_model([1.0, 0]), 1), "X": torch.eye(2), "y": [1, 0], **overrides})
