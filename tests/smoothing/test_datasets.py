"""`Smoothed.certify` on a `Dataset` or `DataLoader`. The true radius of the model is the magnitude of its input."""

import numpy as np
import pytest
import torch
from torch.utils import data

from qstrong import Smoothed
from qstrong.exceptions import InvalidDataError
from qstrong.smoothing.jobs import job
from tests.smoothing.models import build_linear_model

SMOOTHED = Smoothed(build_linear_model([1.0]), 0.5)
X = (torch.linspace(0.3, 0.9, 12) * torch.tensor([1, -1] * 6))[:, None]
# The labels of rows 4 and 7 disagree with the model.
Y = torch.tensor([1, 0, 1, 0, 0, 0, 1, 1, 1, 0, 1, 0])
DATASET = data.TensorDataset(X, Y)


class ListDataset(data.Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


class Stream(data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def check_certificates(certificates, expected_indices):
    assert certificates.index.tolist() == expected_indices
    assert certificates.y.tolist() == Y[expected_indices].tolist()
    assert certificates.correct().tolist() == [index not in (4, 7) for index in expected_indices]
    true_radii = X[expected_indices, 0].abs().numpy()
    np.testing.assert_array_less(certificates.radius, true_radii)
    np.testing.assert_array_less(true_radii - 0.1, certificates.radius)


@pytest.mark.parametrize(
    ("source", "expected_indices"),
    [
        (DATASET, list(range(12))),
        (data.Subset(DATASET, [7, 2, -1]), [7, 2, 11]),
        (data.Subset(data.Subset(DATASET, torch.arange(1, 12, 2)), np.array([3, 0])), [7, 1]),
        (data.DataLoader(DATASET, batch_size=5, shuffle=True, drop_last=True), list(range(12))),
        (data.DataLoader(data.Subset(DATASET, range(0, 12, 4)), batch_size=2, shuffle=True), [0, 4, 8]),
        (data.DataLoader(DATASET, sampler=data.SubsetRandomSampler([9, 4, 6])), [4, 6, 9]),
        (data.DataLoader(DATASET, sampler=[9, 4, 6]), [9, 4, 6]),
        (data.DataLoader(DATASET, batch_sampler=[[5, 1], [3]]), [1, 3, 5]),
        (data.DataLoader(DATASET, sampler=data.DistributedSampler(DATASET, 3, 1, shuffle=False)), [1, 4, 7, 10]),
        (Stream(list(DATASET)), list(range(12))),
        (data.DataLoader(Stream(list(DATASET)), batch_size=5), list(range(12))),
        (data.DataLoader(Stream(list(DATASET)), batch_size=None), list(range(12))),
        (ListDataset([{"pixel_values": x.numpy(), "label": np.array([y])} for x, y in DATASET]), list(range(12))),
        (ListDataset([(x, int(y), "path") for x, y in DATASET]), list(range(12))),
    ],
)
def test_rows_keep_their_indices_and_labels(source, expected_indices):
    check_certificates(SMOOTHED.certify(source, n=10_000, seed=0), expected_indices)


def test_rows_of_one_chunk_keep_their_indices_and_labels(repeatable_noise):
    check_certificates(SMOOTHED.certify(data.Subset(DATASET, range(11, -1, -1)), n=10_000), list(range(11, -1, -1)))


def test_collate_function_is_applied_to_each_row_alone():
    def collate_in_descending_order(examples):
        x, y = data.default_collate(sorted(examples, key=lambda example: -example[0]))
        return x / 100, y

    loader = data.DataLoader(data.TensorDataset(100 * X, Y), batch_size=12, collate_fn=collate_in_descending_order)
    check_certificates(SMOOTHED.certify(loader, n=10_000, seed=0), list(range(12)))


def test_stream_may_reuse_its_buffer(repeatable_noise):
    buffer = torch.zeros(1)
    check_certificates(SMOOTHED.certify(Stream((buffer.copy_(x), y) for x, y in DATASET), n=10_000), list(range(12)))


def test_rows_are_read_in_chunks_of_bounded_size(monkeypatch):
    monkeypatch.setattr(job, "_MAX_CHUNK_BYTES", 4 * X[0].nbytes)
    events = []

    def classify(batch):
        events.append("call ")
        return torch.cat([-batch, batch], 1)

    Smoothed(classify, 0.5).certify(Stream(events.append("r") or X[0] for _ in range(40)), n=20)
    assert max(map(len, "".join(events).split("call "))) == 4


def test_unlabeled_rows_need_labels_for_accuracy():
    certificates = SMOOTHED.certify(data.TensorDataset(X), n=1_000, seed=0)
    assert certificates.y is None and "correct" not in certificates.to_frame()
    assert certificates.accuracy(Y) == 10 / 12
    with pytest.raises(InvalidDataError, match="no labels"):
        certificates.accuracy()


@pytest.mark.parametrize("seed", [None, 0])
def test_equal_inputs_get_independent_noise(seed):
    radii = SMOOTHED.certify(data.TensorDataset(torch.full((100, 1), 0.4)), n=2_000, seed=seed).radius
    # By the delta method, an independent radius has a standard deviation of 0.016.
    assert 0.010 < radii.std() < 0.022
    assert (np.diff(radii) == 0).mean() < 0.2


def test_seeded_row_does_not_depend_on_the_other_rows():
    all_rows, subset = (SMOOTHED.certify(rows, n=500, seed=1) for rows in (DATASET, data.Subset(DATASET, [9, 2])))
    assert subset.radius.tolist() == all_rows.radius[[9, 2]].tolist()
    assert SMOOTHED.certify(DATASET, n=500, seed=2).radius.tolist() != all_rows.radius.tolist()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ListDataset([]), "no rows"),
        (Stream([]), "no rows"),
        (data.Dataset(), "__len__"),
        (data.Subset(DATASET, [1, 3, -11]), "row '1' more than once"),
        (data.Subset(DATASET, [12]), "12 is not an index"),
        (data.DataLoader(DATASET, sampler=data.RandomSampler(DATASET, True, 13)), "with replacement"),
        (data.DataLoader(DATASET, batch_size=None), "batch_size=None"),
        (data.DataLoader(DATASET, collate_fn=lambda examples: (X, Y)), "one row per example"),
        (data.DataLoader(DATASET, collate_fn=lambda examples: (X, Y[:3])), "one label for each"),
        (ListDataset([X[0], X[0], X[0] * torch.nan]), "Row 2 holds NaN"),
        (ListDataset([X[0], X[0] * 1e5]), "float32 is too coarse"),
        (ListDataset([X[0], X[:2, 0]]), r"Row 1 is torch.float32 of shape \(2,\)"),
        (ListDataset([np.ones(1, np.uint8)]), "Row 0 .* integers"),
        (ListDataset([(X[0], torch.tensor([0.0, 1.0]))]), "one-hot"),
        (ListDataset([(X[0], "cat")]), "another type"),
        (ListDataset([(X[0], 1), X[0]]), "has a label"),
        (ListDataset([{"photo": X[0]}]), "'photo'"),
    ],
)
def test_invalid_data_raises_with_the_cause(source, message):
    with pytest.raises(InvalidDataError, match=message):
        SMOOTHED.certify(source, n=20)
