"""Unusual paths, options and labels give a result or one error message, never a traceback."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FAST_OPTIONS = ("--epochs", 1, "--sigma", 0.25)
LABELS = np.arange(40) % 2
INPUTS = np.random.default_rng(0).normal(size=(40, 2)) + 4 * LABELS[:, None]


def write_table(path, **columns):
    pd.DataFrame(INPUTS, columns=["a", "b"]).assign(**{"y": LABELS, **columns}).to_csv(path, index=False)


def test_leading_tilde_can_be_part_of_a_file_name(qstrong):
    write_table("./~copy.csv")
    assert qstrong("train", "~copy.csv", "--target", "y", "--out", "model", *FAST_OPTIONS).status == 0
    result = qstrong("predict", "model", "~absent.csv")
    assert result.status == 2 and "There is no file" in result.err


def test_categorical_column_with_only_rare_values_is_trainable(qstrong):
    write_table("data.csv", city=[f"city {index // 2}" for index in range(40)])
    assert qstrong("train", "data.csv", "--target", "y", "--out", "model", *FAST_OPTIONS).status == 0
    assert qstrong("certify", "model", "data.csv", "-n", 20).status == 0


def test_run_matches_test_labels_and_names_unknown_and_absent_classes(qstrong):
    np.savez("data.npz", x_train=INPUTS, y_train=LABELS, x_test=INPUTS, y_test=np.where(LABELS, "new", "0"))
    result = qstrong("run", "data.npz", "-n", 50, "--rows", 5, *FAST_OPTIONS)
    assert result.status == 0 and "has no class 'new'. The 20 row(s)" in result.out
    assert "None of these rows is labeled '1'" in result.out and "never predicts 'new'" not in result.out


@pytest.mark.parametrize(
    ("test_labels", "message"),
    [(np.where(LABELS, np.nan, 0), "row 1 of the test split"), (np.where(LABELS, "u", "v"), "none is among")],
)
def test_run_rejects_unusable_test_labels(qstrong, test_labels, message):
    np.savez("data.npz", x_train=INPUTS, y_train=LABELS, x_test=INPUTS, y_test=test_labels)
    result = qstrong("run", "data.npz", *FAST_OPTIONS)
    assert result.status == 2 and message in result.err


def test_certify_accepts_unknown_and_missing_labels(qstrong):
    write_table("data.csv")
    qstrong("train", "data.csv", "--target", "y", "--out", "model", *FAST_OPTIONS)
    write_table("new.csv", y=["other", *LABELS[1:]])
    result = qstrong("certify", "model", "new.csv", "-n", 20, "--out", "certificates.csv")
    table = pd.read_csv("certificates.csv", dtype={"label": str, "prediction": str})
    assert len(table) == 40 and "has no class 'other'" in result.err
    assert table["correct"].tolist() == (table["label"] == table["prediction"]).tolist()

    np.savez("new.npz", x=INPUTS, y=np.where(LABELS, np.nan, 0))
    result = qstrong("certify", "model", "new.npz", "-n", 20)
    assert result.status == 0 and "correct" not in result.out and "Row 1 has no label" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "digits", "--out", "model", "--image-size", 0), "at least 4 pixels"),
        (("evaluate", "model", "digits", "--seed", 2**64), "Invalid value"),
    ],
)
def test_out_of_range_option_is_rejected(qstrong, arguments, message):
    result = qstrong(*arguments)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("fields", [{"data_fingerprints": 3}, {"classes": {"values": [0, 1]}, "encoding": 3}])
def test_model_metadata_with_invalid_types_needs_force(qstrong, fields):
    write_table("data.csv")
    Path("model.json").write_text(json.dumps({"format": "qstrong-model", **fields}))
    result = qstrong("train", "data.csv", "--target", "y", "--out", ".", *FAST_OPTIONS)
    assert result.status == 2 and "--force" in result.err
