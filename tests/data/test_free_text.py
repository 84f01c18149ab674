import uuid

import numpy as np
import pandas as pd
import pytest

from qstrong.data import deserialize_preprocessor, find_text_columns, fit_encoding, load_inputs, load_training_data
from qstrong.exceptions import InvalidDataError

ROW_COUNT = 200
WORDS = [
    "my",
    "card",
    "has",
    "not",
    "arrived",
    "yet",
    "and",
    "the",
    "payment",
    "was",
    "declined",
    "twice",
    "please",
    "help",
    "with",
    "refund",
]
NAMES = ["Ada", "Bo", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hal", "Ivy", "Jo", "Kai", "Lee", "Mo", "Noor", "Oz", "Pia"]


def generate_phrases(words, length, separator=" "):
    return list(map(separator.join, np.random.default_rng(0).choice(words, (ROW_COUNT, length))))


SENTENCES = generate_phrases(WORDS, 8)
TEXT_COLUMNS = {
    "sentences": SENTENCES,
    "short phrases": generate_phrases(WORDS, 3),
    "title case": [sentence.title() for sentence in SENTENCES],
    "duplicated": SENTENCES[:50] * 4,
    "mostly missing": [*SENTENCES[:20], *[None, "N/A"] * 90],
    "with boilerplate": [*SENTENCES[:80], *["no comment"] * 120],
    "with order numbers": [f"{sentence} #{index}" for index, sentence in enumerate(SENTENCES)],
    "Chinese": generate_phrases(list("我的卡还没有到付款被拒绝了请帮忙"), 16, ""),
}
OTHER_COLUMNS = {
    "names": generate_phrases(NAMES, 2),
    "names with titles": [f"Mrs. {name}" for name in generate_phrases(NAMES, 4)],
    "Chinese names": generate_phrases(list("王李张刘陈杨黄赵"), 3, ""),
    "addresses": [f"{index} North {name} Street, New York, NY 100{index}" for index, name in enumerate(NAMES * 2)],
    "French addresses": [f"{index} rue de la {name}, 75002 Paris" for index, name in enumerate(NAMES * 2)],
    "UUIDs": [str(uuid.uuid5(uuid.NAMESPACE_OID, str(index))) for index in range(ROW_COUNT)],
    "paths": generate_phrases(WORDS, 8, "/"),
    "timestamps": pd.date_range("2024-01-01", periods=ROW_COUNT).strftime("%a %d %b %Y at %H:%M"),
    "long category names": SENTENCES[:20] * 10,
    "few long category names": SENTENCES[:4] * 2,
    "declared categories": pd.Categorical(SENTENCES),
    "lists": [sentence.split() for sentence in SENTENCES],
    "numbers": np.arange(ROW_COUNT),
}


@pytest.fixture
def frame():
    return pd.DataFrame({"message": SENTENCES, "amount": np.arange(ROW_COUNT) % 7, "kind": ["a", "b"] * 100})


@pytest.mark.parametrize("cells", TEXT_COLUMNS.values(), ids=TEXT_COLUMNS)
def test_free_text_is_recognized(cells):
    assert find_text_columns(pd.DataFrame({"amount": 1, 7: cells})) == [7]


@pytest.mark.parametrize("cells", OTHER_COLUMNS.values(), ids=OTHER_COLUMNS)
def test_other_columns_are_not_free_text(cells):
    assert find_text_columns(pd.DataFrame({"column": cells})) == []


def test_reader_excludes_free_text_unless_requested(frame, tmp_path):
    frame.to_csv(path := tmp_path / "messages.csv", index=False)
    dataset = load_training_data(path, target="kind")
    assert list(dataset.x) == ["amount"]
    assert "'message': it is free text" in dataset.notes[0]
    dataset = load_training_data(path, target="kind", with_text=True)
    assert dataset.x["message"].tolist() == SENTENCES
    assert find_text_columns(dataset.x) == ["message"]
    assert load_training_data(path, target="kind", keep=["message"]).x["message"].dtype == "category"
    with pytest.raises(InvalidDataError, match=r"no column left.*qstrong labels with text='message'"):
        load_training_data(path, target="kind", drop=["amount"])


def test_preprocessor_does_not_use_free_text(frame, tmp_path, caplog):
    x = frame.drop(columns="kind")
    preprocessor = deserialize_preprocessor(fit_encoding(x).to_json())
    assert "free text in 'message'" in caplog.text
    assert preprocessor.held_fixed == ()
    expected = fit_encoding(x[["amount"]]).transform(x[["amount"]])
    frame.to_csv(path := tmp_path / "messages.csv", index=False)
    for inputs in (x, x.to_numpy(), load_inputs(path, preprocessor).x):
        np.testing.assert_array_equal(preprocessor.transform(inputs), expected)
    with pytest.raises(InvalidDataError, match=r"free text in 'message'.*find_label_issues"):
        fit_encoding(x[["message"]])
