import importlib.util
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import f1_score

import qstrong
from qstrong.data import flip_labels
from qstrong.exceptions import InvalidDataError, InvalidParameterError, MissingDependencyError, UnsupportedModelError

X, Y = make_blobs(240, centers=9 * np.eye(3), random_state=0)
LABELS = flip_labels(Y, 3, 0.1, np.random.default_rng(0))
PRED_PROBS = torch.tensor(X).softmax(1).numpy()
NAMES = np.array(["ant", "bee", "cod"])
TOPICS = [
    ["card", "credit card", "bank card", "debit card"],
    ["flight", "plane ticket", "boarding pass", "flight seat"],
    ["pizza", "pizza order", "food delivery", "dinner order"],
]
PHRASES = list(
    itertools.product(
        ["I need help with", "Something is wrong with", "Please tell me about", "Can you check", "What happened to"],
        ["today", "right now", "this week", "as soon as possible"],
    )
)
TEXTS = [f"{start} my {item} {end}" for items in TOPICS for item in items for start, end in PHRASES]
TEXT_CLASSES = np.arange(240) // 80
TEXT_LABELS = flip_labels(TEXT_CLASSES, 3, 0.1, np.random.default_rng(0))


def test_result_has_the_order_index_and_labels_of_the_input(monkeypatch):
    monkeypatch.setattr(qstrong.QStrongClassifier, "fit", None)  # A table needs no network.
    frame = pd.DataFrame(X, index=[f"row {index}" for index in range(240, 0, -1)])
    issues = qstrong.find_label_issues(NAMES[LABELS], features=frame, random_state=0)
    assert issues.columns.tolist() == ["is_issue", "score", "given", "suggested", "is_checked"]
    assert issues.index.equals(frame.index)
    assert issues["given"].tolist() == NAMES[LABELS].tolist()
    assert issues["suggested"].tolist() == NAMES[Y].tolist()


def test_estimator_gives_the_same_result():
    verified_mask = (LABELS != Y) & (np.arange(240) < 100)
    expected = qstrong.find_label_issues(LABELS, features=X, verified_mask=verified_mask, random_state=0)
    classifier = qstrong.QStrongClassifier(epochs=1, sigma=0.25, random_state=0)
    pd.testing.assert_frame_equal(classifier.fit(X, LABELS, verified_mask=verified_mask).label_issues_, expected)
    assert not expected["is_issue"][verified_mask].any()


@pytest.mark.parametrize("side", [4, 16])
def test_images(side):
    y = np.arange(400) % 4
    images = np.kron(np.eye(4)[y].reshape(-1, 2, 2), np.ones((side // 2, side // 2)))
    labels = flip_labels(y, 4, 0.2, np.random.default_rng(0))
    issues = qstrong.find_label_issues(labels, features=images, epochs=8, sigma=0.25, random_state=0)
    assert f1_score(labels != y, issues["is_issue"]) > 0.97


@pytest.mark.parametrize(
    ("labels", "pred_probs"),
    [
        (NAMES[LABELS], PRED_PROBS.tolist()),
        (NAMES[LABELS], pd.DataFrame(PRED_PROBS, columns=NAMES)[["cod", "ant", "bee"]]),
        (LABELS + 1, pd.DataFrame(PRED_PROBS, columns=["1", "2", "3"])[["3", "1", "2"]]),
        (LABELS + 1, pd.DataFrame(PRED_PROBS)),
        (LABELS + 1, np.column_stack([np.zeros(240), PRED_PROBS])),
        (NAMES[LABELS], pd.DataFrame(PRED_PROBS, columns=NAMES).assign(absent=0.0)),
        (LABELS, torch.tensor(PRED_PROBS, dtype=torch.bfloat16, requires_grad=True)),
        (LABELS, PRED_PROBS.round(2)),
    ],
)
def test_columns_of_pred_probs_are_matched_to_the_classes(labels, pred_probs):
    issues = qstrong.find_label_issues(labels, pred_probs=pred_probs)
    assert issues["suggested"].tolist() == np.unique(labels)[Y].tolist()


def test_pred_probs_admit_few_labels():
    issues = qstrong.find_label_issues([1, 1], pred_probs=[[0.2, 0.8], [0.9, 0.1]])
    assert not issues[["is_checked", "is_issue"]].any(axis=None)


def test_all_rows_can_be_verified():
    issues = qstrong.find_label_issues(LABELS, pred_probs=PRED_PROBS, verified_mask=[True] * 240)
    assert issues["is_checked"].all() and not issues["score"].any()


@pytest.mark.parametrize(
    "inputs",
    [
        {"texts": [None, *TEXTS[1:]]},
        {"features": pd.DataFrame({"message": TEXTS})},
        {"features": pd.DataFrame({"message": TEXTS, "length": X[:, 0]})},
    ],
)
def test_texts_with_tfidf(inputs):
    issues = qstrong.find_label_issues(TEXT_LABELS, **inputs, text_model="tfidf", random_state=0)
    assert f1_score(TEXT_LABELS != TEXT_CLASSES, issues["is_issue"]) > 0.9


@pytest.fixture
def text_model_directory(tmp_path):
    """A model whose word vectors identify the topics."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0} | {f"w{index}": index + 1 for index in range(240)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    weights = torch.tensor(np.vstack([np.zeros(3), X]), dtype=torch.float32)
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)]).save(str(tmp_path), create_model_card=False)
    return str(tmp_path)


def test_text_model_finds_what_tfidf_cannot(text_model_directory):
    texts = [f"w{index}" for index in range(240)]
    issues = qstrong.find_label_issues(LABELS, texts=texts, text_model=text_model_directory, random_state=0)
    assert f1_score(LABELS != Y, issues["is_issue"]) > 0.95
    assert not qstrong.find_label_issues(LABELS, texts=texts, text_model="tfidf", random_state=0)["is_checked"].any()


def test_text_model_errors(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedModelError, match="text_model='tfidf' needs no model"):
        qstrong.find_label_issues(TEXT_LABELS, texts=TEXTS, text_model=str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert qstrong.find_label_issues(TEXT_LABELS, texts=TEXTS)["is_issue"].any()
    with pytest.raises(MissingDependencyError, match=r"qstrong\[text\]"):
        qstrong.find_label_issues(TEXT_LABELS, texts=TEXTS, text_model="some/model")


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({}, InvalidParameterError, "exactly one"),
        ({"features": X, "pred_probs": PRED_PROBS}, InvalidParameterError, "exactly one"),
        ({"features": X, "seed": 0}, InvalidParameterError, "no parameter 'seed'"),
        ({"features": X, "backbone": "conv4"}, InvalidParameterError, "takes images"),
        ({"features": X[1:]}, InvalidDataError, "239 rows"),
        ({"features": X, "verified_mask": [3, 7]}, InvalidDataError, "not a list of row indices"),
        ({"features": pd.DataFrame(X), "verified_mask": pd.Series(Y > 0)[::-1]}, InvalidDataError, "different order"),
        ({"pred_probs": X}, InvalidDataError, "apply softmax"),
        ({"pred_probs": PRED_PROBS * np.nan}, InvalidDataError, "Row 0"),
        ({"pred_probs": PRED_PROBS[:, 0]}, InvalidDataError, "both columns"),
        ({"pred_probs": np.full((240, 2), 0.5)}, InvalidDataError, "2 columns"),
        ({"texts": "one string"}, InvalidDataError, "one string per row"),
        ({"texts": X}, InvalidDataError, "one string per row"),
        ({"texts": [" "] * 240}, InvalidDataError, "empty"),
    ],
)
def test_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        qstrong.find_label_issues(LABELS, **arguments)
