import numpy as np
import pandas as pd
import pytest

from qstrong.data import Dataset, apply_verified_labels, format_csv, read_verified_labels
from qstrong.exceptions import InputNotFoundError, InvalidDataError


def build_dataset(labels, rows=None, test=None):
    rows = np.arange(len(labels)) if rows is None else np.array(rows, dtype=object)
    labels = np.array(labels, dtype=object if isinstance(labels[0], str) else None)
    return Dataset(np.zeros((len(labels), 1)), labels, rows, test)


@pytest.fixture
def read_texts(tmp_path):
    def read(dataset, *texts):
        paths = [tmp_path / f"round-{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return read_verified_labels(paths, dataset)

    return read


BIRDS = build_dataset(["owl", "hawk", "owl", "hawk"])


@pytest.mark.parametrize(
    "text",
    [
        "row,label\n0,hawk\n3,hawk\n",
        '\ufeff"row","label"\r\n"0","hawk"\r\n"3","hawk"\r\n',
        "sep=;\r\nRow;Label;\r\n0;Hawk ;\r\n3,00;HAWK;\r\n;;\r\n",
        "label\tcomment\trow\nhawk\tchecked twice\t0.0\n\tunsure\t1\nhawk\t\t3\nhawk\t\t3\n",
    ],
)
def test_spreadsheet_variants_give_the_same_labels(read_texts, text):
    assert read_texts(BIRDS, text) == {0: "hawk", 3: "hawk"}


def test_workbook_is_read(tmp_path):
    pd.DataFrame({"row": [0, 1], "label": [False, True]}).to_excel(tmp_path / "verified.xlsx", index=False)
    assert read_verified_labels([tmp_path / "verified.xlsx"], build_dataset([True, False])) == {0: False, 1: True}


def test_escaped_and_similar_values_round_trip(read_texts):
    labels = ["=1+1", "-x", "'quoted", 'a,"b"', "NA", "007", "7", "AA", "Aa", "total", "sum"]
    rows = ["=a/1.png", "a/b  c.png", "a/b c.png", "a/A.png", "a/a.png", *(f"{label}/1.png" for label in labels[5:])]
    text = format_csv(pd.DataFrame({"row": rows, "label": labels}))
    assert read_texts(build_dataset(labels[::-1], rows), text) == dict(zip(rows, labels, strict=True))


def test_values_that_a_spreadsheet_rewrote_are_matched(read_texts):
    dataset = build_dataset(["007", "1.50", "=x"])
    assert read_texts(dataset, "row;label\n0;1,5\n1;7\n2;=x\n") == {0: "1.50", 1: "007", 2: "=x"}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["row,label\n4,owl\n"], r"no row '4', which row 2 of .* from 0 to 3"),
        (["row,label\n-1,owl\n"], "no row '-1'"),
        (["row;label\n1.000;owl\n"], "no row '1.000'"),
        (["row,label\n,owl\n"], "no row ''"),
        (["row,label\n0,owl\n1,owll\n"], r"'owll' in row 3 .* 'owl', 'hawk'"),
        (["row,label\n0,owl\n0,hawk\n"], r"'owl' in row 2 .* 'hawk' in row 3"),
        (["row,label\n0,owl\n", "row,label\n0,hawk\n"], r"round-0\.csv, and 'hawk' .*round-1\.csv"),
        (["row,given\n0,owl\n"], "needs the columns 'row' and 'label'"),
        (["row,label\n0,\n"], "'label' .* is empty"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(read_texts, texts, message):
    with pytest.raises(InvalidDataError, match=message):
        read_texts(BIRDS, *texts)


def test_ambiguous_label_and_missing_file_are_rejected(read_texts, tmp_path):
    with pytest.raises(InvalidDataError, match="'aa'"):
        read_texts(build_dataset(["AA", "Aa"]), "row,label\n0,aa\n")
    with pytest.raises(InputNotFoundError, match="verified="):
        read_verified_labels([tmp_path / "absent.csv"], BIRDS)


def test_labels_are_applied_to_the_split_that_the_id_names(read_texts):
    dataset = build_dataset([0, 1, 0], test=build_dataset([0, 1, 1]))
    corrected = apply_verified_labels(dataset, read_texts(dataset, "row,label\n0,1\n1,1\n", "row,label\ntest/2,0\n"))
    assert (corrected.y.tolist(), corrected.verified_mask.tolist()) == ([1, 1, 0], [True, True, False])
    assert (corrected.test.y.tolist(), corrected.test.verified_mask.tolist()) == ([0, 1, 0], [False, False, True])
    assert corrected.y.dtype == dataset.y.dtype and dataset.y.tolist() == [0, 1, 0]
    assert corrected.take([2, 0]).verified_mask.tolist() == [False, True]
    assert corrected.notes == ("Applied 3 verified label(s): 2 corrected, 1 confirmed.",)
