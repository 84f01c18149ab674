"""`Smoothed.certify(output_path=...)`: the formats, resuming, and refusing the file of another job."""

import itertools
import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils import data

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import OutputConflictError, QStrongError
from qstrong.reporting import read_curves
from qstrong.smoothing.jobs.certificate_file import lock_output_file
from qstrong.smoothing.jobs.journal import get_journal_path
from tests.smoothing.models import build_linear_model
from tests.smoothing.test_datasets import DATASET, SMOOTHED, Stream, X, Y


@pytest.fixture(params=["log.tsv", "log.csv"])
def path(request, tmp_path):
    return tmp_path / "results" / request.param


def read_log(path):
    return pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",")


def read_files(path):
    return {file: file.read_bytes() for file in path.parent.iterdir()}


class FailingDataset(data.TensorDataset):
    def __getitem__(self, index):
        if index == 9:
            raise KeyboardInterrupt
        return super().__getitem__(index)


def interrupt_job(path, wrap=lambda dataset: dataset, **options):
    """Write the chunks of 1, 2 and 4 rows that precede the interruption."""
    with pytest.raises(KeyboardInterrupt):
        SMOOTHED.certify(wrap(FailingDataset(X, Y)), n=1_000, output_path=path, **options)
    assert len(read_log(path)) == 7


def test_tsv_has_the_columns_of_cohen_logs_and_never_rounds_up(tmp_path):
    dataset = data.Subset(data.TensorDataset(torch.cat([X, X[:1] * 0]), torch.cat([Y, Y[:1]])), range(13))
    certificates = SMOOTHED.certify(dataset, n=1_000, seed=0, output_path=tmp_path / "log.tsv")
    header, *lines = (tmp_path / "log.tsv").read_text().splitlines()
    assert header == "idx\tlabel\tpredict\tradius\tcorrect\ttime"
    assert lines[-1].startswith("12\t1\t-1\t0.0\t0\t")
    for line, radius in zip(lines, certificates.radius, strict=True):
        assert 0 <= Fraction(radius) - Fraction(line.split("\t")[3]) < 1e-6
    # Cohen et al.'s analysis reads a log with these defaults, and takes the bitwise AND of `correct`.
    log, radii = pd.read_csv(tmp_path / "log.tsv", delimiter="\t"), [0, 0.3, 0.6]
    assert [(log["correct"] & (log["radius"] >= r)).mean() for r in radii] == certificates.accuracy(
        None, radii
    ).tolist()
    assert log["predict"].tolist() == certificates.label.tolist() and log["time"].dtype == float


def test_csv_has_the_columns_of_the_certificates(tmp_path):
    certificates = SMOOTHED.certify(data.Subset(DATASET, [7, 2]), n=1_000, output_path=tmp_path / "log.csv")
    table = read_log(tmp_path / "log.csv")
    assert list(table) == ["row", *certificates.to_frame(), "job"]
    assert table[["row", "label", "prediction", "correct"]].to_numpy().tolist() == [[7, 1, 0, False], [2, 1, 1, True]]
    assert table["radius"].tolist() == certificates.radius.tolist()


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream], ids=["indexed", "stream"])
def test_resuming_keeps_finished_rows_and_samples_only_the_others(path, wrap):
    interrupt_job(path, wrap)
    first_text, sample_counts, model = path.read_text(), [], build_linear_model([1.0])
    model.register_forward_hook(lambda module, inputs, output: sample_counts.append(len(output)))
    smoothed = Smoothed(model, 0.5, batch_size=100)
    certificates = smoothed.certify(wrap(DATASET), n=1_000, output_path=path)
    assert 0 < sum(sample_counts) - certificates.samples[7:].sum() < 1_000
    assert path.read_text().startswith(first_text)
    assert read_log(path).iloc[:, 0].tolist() == certificates.index.tolist() == list(range(12))
    np.testing.assert_allclose(read_log(path)["radius"], certificates.radius, rtol=1e-5)
    files = read_files(path)
    assert smoothed.certify(wrap(DATASET), n=1_000, output_path=path).to_frame().equals(certificates.to_frame())
    assert read_files(path) == files


def test_seeded_job_resumes_to_the_uninterrupted_result(path):
    interrupt_job(path, seed=5)
    resumed = SMOOTHED.certify(data.DataLoader(DATASET, 4, shuffle=True), n=1_000, seed=5, output_path=path)
    assert resumed.to_frame().equals(SMOOTHED.certify(DATASET, n=1_000, seed=5).to_frame())


def test_truncated_rows_are_restored_without_sampling_again(path):
    expected = SMOOTHED.certify(DATASET, n=1_000, output_path=path).radius.tolist()
    content = path.read_bytes()
    line_ends = list(itertools.accumulate(map(len, content.splitlines(keepends=True))))
    for length in (line_ends[0], line_ends[0] + 1, line_ends[3] + 9, line_ends[10] + 1, len(content) - 1):
        path.write_bytes(content[:length])
        assert SMOOTHED.certify(DATASET, n=1_000, output_path=path).radius.tolist() == expected
        assert path.read_bytes() == content


def test_truncated_journal_record_is_sampled_again(path):
    interrupt_job(path)
    first_text = path.read_text()
    with get_journal_path(path).open("a") as journal:
        journal.write('{"row_id": 7, "label": 1, "inp')
    for _ in range(2):
        assert len(SMOOTHED.certify(DATASET, n=1_000, output_path=path)) == len(read_log(path)) == 12
    assert path.read_text().startswith(first_text)


def test_job_extends_to_more_rows_and_restarts_if_the_file_is_deleted(path):
    subset = SMOOTHED.certify(data.Subset(DATASET, range(0, 12, 4)), n=1_000, output_path=path)
    assert SMOOTHED.certify(DATASET, n=1_000, output_path=path).radius[::4].tolist() == subset.radius.tolist()
    assert read_log(path).iloc[:, 0].tolist() == list(range(12))
    path.unlink()
    assert len(SMOOTHED.certify(data.Subset(DATASET, [3]), n=50, output_path=path)) == len(read_log(path)) == 1


def replace_row(tensor, index, value):
    return tensor.index_fill(0, torch.tensor(index), value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"smoothed": Smoothed(build_linear_model([1.000001]), 0.5)}, "another model"),
        ({"smoothed": Smoothed(nn.Sequential(nn.Tanh(), build_linear_model([1.0])), 0.5)}, "another model"),
        ({"smoothed": SMOOTHED.with_sigma(0.5000001)}, "schedule = "),
        ({"smoothed": SMOOTHED.with_sigma(GapSchedule((0.5, 0.25)))}, "schedule = "),
        ({"smoothed": Smoothed(SMOOTHED.model, 0.5, precision="bfloat16")}, "precision = float32, not bfloat16"),
        ({"smoothed": Smoothed(SMOOTHED.model, 0.5, backend="eager")}, "backend = auto, not .*eager"),
        ({"smoothed": Smoothed(SMOOTHED.model, 0.5, mask=[True])}, "another mask"),
        ({"n": 999}, "n = 1000, not 999"),
        ({"alpha": 0.01}, "alpha = 0.001, not 0.01"),
        ({"radii": [0.25]}, "radii = None"),
        ({"seed": 0}, "another seed"),
        ({"x": data.TensorDataset(-X, Y)}, "other data"),
        ({"x": data.TensorDataset(replace_row(X, 5, 0.1), Y)}, "another input in row 5"),
        ({"x": Stream(data.TensorDataset(replace_row(X, 5, 0.1), Y))}, "another input in row 5"),
        ({"x": data.TensorDataset(X, replace_row(Y, 6, 0))}, "label 1 in row 6, not 0"),
        ({"x": data.Subset(DATASET, range(5))}, "row 5, which this data does not include"),
        ({"x": Stream(list(DATASET)[:5])}, "whether it has row 5"),
    ],
)
def test_file_of_another_job_is_refused_and_unchanged(path, changes, message):
    interrupt_job(path)
    files, arguments = read_files(path), {"smoothed": SMOOTHED, "x": DATASET, "n": 1_000, **changes}
    with pytest.raises(OutputConflictError, match=f"{message}.*Choose another output_path=, or delete the file"):
        arguments.pop("smoothed").certify(**arguments, output_path=path)
    assert read_files(path) == files


@pytest.mark.parametrize(
    "build_model",
    [
        lambda shift: lambda batch: torch.cat([-batch, batch + shift], 1),
        lambda shift: LogisticRegression(alpha=1 + shift).fit(X.double().numpy(), Y.numpy()),
        lambda shift: DecisionTreeClassifier().fit([[0], [100 + 1_000 * shift]], [0, 1]),
        lambda shift: FixedThresholdClassifier(LogisticRegression(), threshold=0.5 + shift / 1e3).fit(
            X.numpy(), Y.numpy()
        ),
    ],
    ids=["function", "linear estimator", "tree", "threshold"],
)
def test_model_without_parameters_is_identified_on_resuming(tmp_path, build_model):
    for _ in range(2):
        Smoothed(build_model(0), 0.5).certify(DATASET, n=50, output_path=tmp_path / "log.tsv")
    with pytest.raises(OutputConflictError, match="another model"):
        Smoothed(build_model(0.1), 0.5).certify(DATASET, n=50, output_path=tmp_path / "log.tsv")


def test_rounding_differences_do_not_prevent_resuming(path):
    radii = [
        Smoothed(lambda batch, scale=scale: torch.cat([-batch, batch], 1) * scale, 0.5)
        .certify(DATASET, n=500, output_path=path)
        .radius.tolist()
        for scale in (1, 1 + 1e-5)
    ]
    assert radii[0] == radii[1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: get_journal_path(path).unlink(),
        lambda path: get_journal_path(path).write_text("[]\n"),
        lambda path: path.write_text(path.read_text() + "checked up to here"),
        lambda path: path.write_text(path.read_text() + path.read_text().splitlines(keepends=True)[1]),
        lambda path: path.write_text(path.read_text().replace("0.", "9.", 1)),
        lambda path: path.write_bytes(b"\xff" * 200_000 + b"\n"),
    ],
)
def test_edited_or_foreign_file_is_refused_and_unchanged(path, edit):
    interrupt_job(path)
    edit(path)
    files = read_files(path)
    with pytest.raises(OutputConflictError):
        SMOOTHED.certify(DATASET, n=1_000, output_path=path)
    assert read_files(path) == files


def test_locked_file_is_refused(path):
    with lock_output_file(path), pytest.raises(OutputConflictError, match="Another job"):
        SMOOTHED.certify(DATASET, n=20, output_path=path)


def test_string_labels_are_escaped_and_resume(path):
    labels = np.array(["=1+1", 'a\t"b",\nc'])[(X[:, 0] > 0).int()]
    smoothed = Smoothed(LogisticRegression().fit(X.numpy(), labels), 0.1)
    for row_count in (5, 12):
        certificates = smoothed.certify(data.StackDataset(X[:row_count], labels[:row_count]), n=50, output_path=path)
    assert certificates.prediction.tolist() == certificates.y.tolist() == labels.tolist()
    assert read_log(path)["label"].str.lstrip("'").tolist() == labels.tolist() != read_log(path)["label"].tolist()
    assert read_log(path)["correct"].all()


def test_array_is_written_to_csv_without_labels(tmp_path):
    for _ in range(2):
        certificates = SMOOTHED.certify(X.numpy(), n=500, output_path=str(tmp_path / "log.csv"))
    assert read_log(tmp_path / "log.csv")["radius"].tolist() == certificates.radius.tolist()


@pytest.mark.parametrize(
    ("smoothed", "x", "name", "message"),
    [
        (SMOOTHED, DATASET, "log.txt", "must end in .tsv"),
        (SMOOTHED, X, "log.tsv", "labeled data"),
        (Smoothed(LogisticRegression().fit([[0], [1]], [-1, 1]), 0.5), DATASET, "log.tsv", "an abstention"),
    ],
)
def test_format_that_cannot_hold_the_rows_is_refused(tmp_path, smoothed, x, name, message):
    with pytest.raises(QStrongError, match=message):
        smoothed.certify(x, n=20, output_path=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_report_knows_that_a_log_stopped_early(path):
    SMOOTHED.certify(DATASET, n=1_000, radii=[0, 0.25], output_path=path)
    assert read_curves(path)[0].target_radii == (0, 0.25)
    path.write_text("idx\tlabel\tpredict\tradius\tcorrect\ttime\n0\t1\t1\t7.5\t1\t1\n")
    assert read_curves(path)[0].target_radii is None


TORCHRUN_SCRIPT = """
import os, time, torch, torch.distributed as dist
from torch.utils import data
from qstrong import Smoothed
from qstrong.exceptions import QStrongError

rank, read_indices = int(os.environ["RANK"]), set()
smoothed = Smoothed(lambda x: torch.cat([-x, x], 1), 0.5, device="cpu")

class SlowDataset(data.TensorDataset):
    def __getitem__(self, index):
        read_indices.add(index)
        time.sleep(0.02)
        return super().__getitem__(index)

class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        return iter(self.rows)

def certify(x, name):
    try:
        text = str(smoothed.certify(x, n=500, seed=0, output_path=name).radius.tolist())
    except QStrongError as error:
        text = str(error)
    with open(f"{name}.{rank}", "w") as file:
        file.write(text)

dataset = SlowDataset(torch.linspace(0.3, 0.5, 40)[:, None], torch.ones(40, dtype=torch.int64))
certify(data.DataLoader(dataset, sampler=data.DistributedSampler(dataset, 2, rank)), "resumed.tsv")
assert 1 < len(read_indices) < 40, read_indices
certify(dataset, "foreign.tsv")
dist.init_process_group("gloo")
certify(Stream(dataset), "stream.csv")
certify(Stream(data.Subset(dataset, range(rank, 40, 2))), "sharded.csv")
dist.barrier()
dist.destroy_process_group()
"""


def test_two_ranks_divide_the_rows_and_both_get_the_result(tmp_path):
    dataset = data.TensorDataset(torch.linspace(0.3, 0.5, 40)[:, None], torch.ones(40, dtype=torch.int64))
    smoothed = Smoothed(lambda x: torch.cat([-x, x], 1), 0.5)
    smoothed.certify(data.Subset(dataset, range(5)), n=500, seed=0, output_path=tmp_path / "resumed.tsv")
    first_text = (tmp_path / "resumed.tsv").read_text()
    (tmp_path / "foreign.tsv").write_text(first_text)
    (tmp_path / "job.py").write_text(TORCHRUN_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [*launcher, "--nproc-per-node=2", "job.py"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr

    expected = smoothed.certify(dataset, n=500, seed=0).radius
    assert (tmp_path / "resumed.tsv").read_text().startswith(first_text)
    for name in ("resumed.tsv", "stream.csv"):
        assert [(tmp_path / f"{name}.{rank}").read_text() for rank in (0, 1)] == [str(expected.tolist())] * 2
        assert read_log(tmp_path / name).iloc[:, 0].tolist() == list(range(40))
        np.testing.assert_allclose(read_log(tmp_path / name)["radius"], expected, rtol=1e-5)
    for name, message in [("foreign.tsv", "no valid journal"), ("sharded.csv", "Rank 1 has other data")]:
        assert all(message in (tmp_path / f"{name}.{rank}").read_text() for rank in (0, 1))
