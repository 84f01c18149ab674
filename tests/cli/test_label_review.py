"""`labels`, `train` and `run` with text, row contents and verified labels."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qstrong import QStrongClassifier
from qstrong.config import CorruptionConfig
from qstrong.data import Dataset
from qstrong.workflows import fitting

RUN_OPTIONS = ("--epochs", 25, "--sigma", 0.25, "--rows", 6, "--n", 50)
TOPICS = {"card": "my card has not arrived in the post", "fee": "why was a fee charged for this transfer"}


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def write_verified(name, labels):
    pd.DataFrame(labels.items(), columns=["row", "label"]).to_csv(name, index=False)
    return name


@pytest.fixture
def messages(tmp_path):
    """Texts on two topics, with a label error in row 6."""
    rng, topics = np.random.default_rng(0), list(TOPICS) * 60
    texts = [" ".join(rng.choice(TOPICS[topic].split(), 7)) for topic in topics]
    frame = pd.DataFrame({"ticket_id": np.arange(120) + 500, "message": texts, "topic": topics})
    frame.loc[6, "topic"] = "fee"
    frame.to_csv(tmp_path / "messages.csv", index=False)
    return frame


@pytest.mark.parametrize("options", [(), ("--text", "Message")])
def test_labels_finds_the_error_in_text_and_lists_its_cells(qstrong, messages, options):
    result = qstrong("labels", "messages.csv", "--target", "topic", "--text-model", "tfidf", *options)
    first_row = parse_csv(result.out).iloc[0]
    assert first_row[["row", "is_issue", "given", "suggested"]].tolist() == [6, True, "fee", "card"]
    assert first_row.filter(like="input.").to_dict() == {
        "input.ticket_id": 506,
        "input.message": messages["message"][6],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train messages.csv --target topic --out model", "qstrong labels with --text message"),
        ("labels messages.csv --target topic --text topic", "--text topic conflicts"),
        ("labels messages.csv --target topic --text body", "no column 'body' (for --text)"),
        ("labels digits --text message", "--text) do not apply"),
        ("labels messages.csv --target topic --target ticket_id", "several annotators"),
        ("run messages.csv --target topic,ticket_id", "several annotators"),
        ("labels messages.csv --target topic --verified absent.csv", "no file 'absent.csv' (for --verified)"),
        ("labels messages.csv --target topic --report messages.csv --force", "Choose another --report"),
        ("labels messages.csv --target topic --report out --out out", "--report and --out"),
    ],
)
def test_invalid_options_give_one_error(qstrong, messages, arguments, message):
    result = qstrong(*arguments.split())
    assert (result.status, result.out) == (2, "") and message in result.err


def test_unused_text_model_is_reported(qstrong, table):
    assert "--text-model was not used" in qstrong("labels", table, "--target", "kind", "--text-model", "tfidf").err


def test_verified_rows_are_corrected_and_never_flagged(qstrong, table):
    # Row 0 is verified as a class that its features contradict.
    files = write_verified("first.csv", {0: "plain"}), write_verified("second.csv", {4: "plain"})
    result = qstrong("labels", table, "--target", "kind", "--verified", files[0], "--verified", files[1])
    issues = parse_csv(result.out).set_index("row").sort_index()
    assert issues.index[issues["is_verified"]].tolist() == [0, 4]
    assert issues.loc[[0, 4], "given"].tolist() == ["plain", "plain"] and not issues.loc[[0, 4], "is_issue"].any()
    assert "1 corrected, 1 confirmed" in result.err


def test_labels_replaces_its_own_outputs_but_not_the_verified_file(qstrong, table):
    command = ("labels", table, "--target", "kind", "--verified", write_verified("verified.csv", {4: "plain"}))
    for _ in range(2):
        assert qstrong(*command, "--out", "issues.csv", "--report", "review.html").status == 0
    assert "one of the inputs" in qstrong(*command, "--out", "verified.csv", "--force").err
    Path("mine.html").write_text("<title>Mine</title>")
    assert "--force" in qstrong(*command, "--report", "mine.html").err


def test_label_noise_does_not_flip_verified_labels():
    verified_mask = np.arange(20) < 8
    dataset = Dataset(np.zeros((20, 1)), np.arange(20) % 2, np.arange(20), verified_mask=verified_mask)
    corrupted = fitting.corrupt_dataset(dataset, CorruptionConfig(label_noise=1), seed=0)
    np.testing.assert_array_equal(corrupted.y == dataset.y, verified_mask)


def test_verified_file_changes_the_checkpoint_but_not_the_data_identity(qstrong, table, monkeypatch):
    fit, checkpoints = QStrongClassifier.fit, []

    def record_checkpoint(classifier, *args, **kwargs):
        checkpoints.append(fit(classifier, *args, **kwargs).checkpoint_)
        return classifier

    monkeypatch.setattr(QStrongClassifier, "fit", record_checkpoint)
    command = ("train", table, "--target", "kind", "--out", "model", "--epochs", 1, "--sigma", 0.25)
    confirmation, correction = write_verified("a.csv", {4: "plain"}), write_verified("b.csv", {0: "plain"})
    for options in ((), ("--verified", confirmation), ("--verified", correction)):
        assert qstrong(*command, *options).status == 0
    assert len(set(checkpoints)) == 3


def test_run_keeps_its_split_after_a_review(qstrong, table):
    splits = []
    for options in ((), ("--verified", write_verified("verified.csv", dict.fromkeys(range(9), "plain")))):
        assert qstrong("run", table, "--target", "kind", "--out", "out", *RUN_OPTIONS, *options).status == 0
        splits.append(pd.read_csv("out/label-issues.csv").set_index("row").sort_index()["split"])
    assert splits[0].value_counts().to_dict() == {"train": 105, "test": 45} and splits[0].equals(splits[1])
    assert json.loads(Path("out/settings.json").read_text())["verified"] == ["verified.csv"]


def test_run_flags_test_labels_and_scores_verified_ones(qstrong):
    y = np.arange(300) % 3
    x = 8 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(300, 3))
    # The test split lacks class 2, and has an error in row 0 and an unknown class in row 1.
    test_x, test_y = x[y < 2][:100], np.r_[1, 9, y[y < 2][2:100]]
    np.savez("data.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    assert "accuracy 98.00%" in qstrong("run", "data.npz", "--out", "out", *RUN_OPTIONS).out
    issues = pd.read_csv("out/label-issues.csv").set_index("row")
    assert issues.index[issues["is_issue"]].tolist() == ["test/0"] and not issues["is_checked"]["test/1"]
    assert issues.loc["test/0", "input.x0"] == pytest.approx(test_x[0, 0])

    verified = write_verified("verified.csv", {"test/0": 0, "test/1": 1})
    result = qstrong("run", "data.npz", "--out", "out", "--verified", verified, *RUN_OPTIONS)
    assert "100 test rows (2 verified): accuracy 100.00%" in result.out


def test_run_completes_with_one_test_class(qstrong):
    y = np.arange(60) % 2
    x = y[:, None] + np.random.default_rng(0).normal(0, 0.1, (60, 2))
    np.savez("data.npz", x_train=x, y_train=y, x_test=x[::2], y_test=y[::2])
    result = qstrong("run", "data.npz", *RUN_OPTIONS)
    assert result.status == 0 and "AUC" not in result.out


def test_skipped_rows_do_not_shift_the_row_ids(qstrong, table):
    frame = pd.read_csv(table)
    frame.assign(kind=frame["kind"].mask(frame.index < 2)).to_csv(table, index=False)
    assert "--skip-unlabeled" in qstrong("labels", table, "--target", "kind").err
    issues = parse_csv(qstrong("labels", table, "--target", "kind", "--skip-unlabeled").out)
    assert (len(issues), issues["row"][0]) == (148, 4) and issues["row"].equals(issues["input.id"])
