import numpy as np
import pandas as pd
import pytest
import torch

from qstrong.evaluation import device_certification, device_noise, evaluate
from qstrong.evaluation.context import EvaluationContext


def test_zero_noise_reproduces_the_base_classifier_logits(classifier_and_data, monkeypatch):
    monkeypatch.setattr(device_noise, "_ERROR_PROBABILITIES", (0,))
    monkeypatch.setattr(device_noise, "_PARAMETER_NOISE_SCALES", (0,))
    monkeypatch.setattr(device_noise, "_SHOT_COUNTS", (10**12,))
    rng = np.random.default_rng(0)
    context = EvaluationContext.from_model(*classifier_and_data, 20, rng)
    logits_by_noise_model = dict(device_noise.generate_noisy_logits(context, rng))
    assert len(logits_by_noise_model) == 5
    for logits in logits_by_noise_model.values():
        torch.testing.assert_close(logits[0], context.compute_logits(context.inputs), rtol=1e-3, atol=1e-3)


def test_certified_accuracy_is_reported_for_each_device(classifier_and_data, monkeypatch):
    monkeypatch.setattr(device_certification, "_ERROR_PROBABILITIES", (0.5,))
    monkeypatch.setattr(device_certification, "_SHOT_COUNTS", (10**6,))
    evaluation = evaluate(*classifier_and_data, trials=["device"], rows=30, radii=[1_000], n=200)
    ideal, erasing, many_shots = evaluation.device_certified["certified"]
    assert ideal == many_shots > 0.9 and erasing < 0.6
    assert evaluation.min_shots == 10**6 and "within 1 point is 1000000" in str(evaluation)
    classifier, frame, _ = classifier_and_data
    np.testing.assert_allclose(
        evaluation.hamiltonian_radii, classifier.certify_hamiltonian(frame.iloc[evaluation.rows])
    )


@pytest.mark.parametrize(
    ("accuracies", "expected"), [([0.9, 0.89, 0.88], 10), ([0.9, 0.85, 0.9], 100), ([0.88, 0.9, 0.9], None)]
)
def test_min_shot_count_needs_every_larger_count_to_suffice(accuracies, expected):
    columns = {"error_probability": [0, 0.1, 0, 0, 0], "shots": pd.array([None, None, 100, 10, 1], "Int64")}
    table = pd.DataFrame(columns | {"certified": [0.9, 0.1, *accuracies]})
    assert device_certification.find_min_shot_count(table) == expected
