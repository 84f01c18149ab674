"""The per-class metrics, majority baseline and file radii that `run` and `train` print."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from benchmarks.class_imbalance import generate_rows
from qstrong import load
from qstrong.data import sample_by_class


def write_table(x, y):
    pd.DataFrame(x).add_prefix("x").assign(kind=np.where(y, "rare", "common")).to_csv("data.csv", index=False)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(1, 500))
def test_stratified_weights_reproduce_the_class_sizes(class_sizes, row_count):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    indices, weights = sample_by_class(labels, row_count, np.random.default_rng(0))
    assert len(set(indices)) == len(indices) == min(row_count, len(labels))
    assert weights.sum() == pytest.approx(len(labels))
    if row_count >= len(class_sizes):
        np.testing.assert_allclose(np.bincount(labels[indices], weights), class_sizes)


def test_run_reports_class_metrics_and_weighted_accuracy(qstrong):
    rng = np.random.default_rng(0)
    x, y = generate_rows(1_600, 32, rng)
    x[:, 0] -= 3 * y  # The classes overlap, so recall and precision differ from 1.
    np.savez("data.npz", x_train=x[:800], y_train=y[:800], x_test=x[800:], y_test=y[800:])
    result = qstrong("run", "data.npz", "--epochs", 25, "--rows", 80, "--n", 300, "--sigma", 0.25)
    probabilities, test_y = load("runs/data/model").predict_proba(x[800:])[:, 1], y[800:]
    predictions = probabilities > 0.5
    assert f"accuracy {np.mean(predictions == test_y):.2%}" in result.out
    assert f"AUC {roc_auc_score(test_y, probabilities):.3f}" in result.out
    assert f"Majority baseline: {1 - test_y.mean():.2%}" in result.out and "stratified by class" in result.out
    cells = [1, test_y.sum(), f"{recall_score(test_y, predictions):.1%}", f"{precision_score(test_y, predictions):.1%}"]
    assert re.search(" +".join(map(str, [*cells, test_y.sum()])), result.out)

    certificates = pd.read_csv("runs/data/certificates.csv")
    assert certificates.groupby("label")["weight"].sum().tolist() == pytest.approx(np.bincount(test_y))
    accuracy_line = rf"\n +0 +{np.average(certificates['correct'], weights=certificates['weight']):.1%}\n"
    report = qstrong("report", "runs/data").out
    assert re.search(accuracy_line, result.out) and re.search(accuracy_line, report)
    assert f"Majority baseline: {1 - test_y.mean():.2%}" in report


@pytest.mark.parametrize("command", [("run", "--n", 200), ("train", "--out", "model")])
def test_never_predicted_class_is_reported(qstrong, command):
    write_table(np.random.default_rng(0).integers(2, size=(400, 1)) / 2, np.arange(400) < 20)
    result = qstrong(command[0], "data.csv", "--target", "kind", "--epochs", 10, *command[1:])
    assert "never predicts 'rare'" in result.out and "no more accurate than the majority baseline" in result.out
    assert "Majority baseline: 95.00%" in result.out and "cannot check the labels" in result.out


def test_run_reports_certified_accuracy_on_original_pixels(qstrong, tmp_path):
    for split, side in (("train", 8), ("test", 2)):
        for index in range(20):
            path = tmp_path / "images" / split / f"class-{index % 2}" / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (side, side), 40 + 150 * (index % 2) + index).save(path)
    result = qstrong("run", "images", "--epochs", 30, "--n", 200, "--sigma", 0.25, "--full")
    certificates = pd.read_csv("runs/images/certificates.csv")
    largest_radius = float(re.findall(r"\n +([\d.]+) +[\d.]+%", result.out.partition("file radius")[2])[-1])
    assert 0 < largest_radius <= certificates["file_radius"].max() <= certificates["radius"].max() / 4
    assert "file radius" in (tmp_path / "runs/images/report.html").read_text()
