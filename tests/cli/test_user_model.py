"""`qstrong certify package.module:factory`. The model's true radius is a distance to a hyperplane."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file, save_model
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from qstrong.data.loading import load_tensor_inputs
from qstrong.workflows.weights import load_weights
from tests.cli.test_torchrun import run_on_cpu_ranks
from tests.smoothing.models import needs_int8

MODULE_SOURCE = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 5 * 6, 2))

def build_estimator():
    from sklearn.tree import DecisionTreeClassifier
    return DecisionTreeClassifier().fit([[0], [20]], ["low", "high"])

def build_with_argument(depth):
    return build()

def load_dataset():
    dataset = torch.utils.data.TensorDataset(torch.ones(9, 3, 5, 6), torch.ones(9, dtype=torch.int64))
    return torch.utils.data.Subset(dataset, range(2, 9))

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(load_dataset())

instance = build()
"""
IMAGES = np.random.default_rng(0).integers(256, size=(12, 5, 6, 3), dtype=np.uint8)
# Class 1 is predicted where the last channel of the pixel at row 0 and column 1 exceeds 0.5.
MARGINS = IMAGES[:, 0, 1, 2] / 255 - 0.5
LABELS = (MARGINS > 0).astype(int)
WEIGHTS = {"1.weight": torch.zeros(2, 90), "1.bias": torch.tensor([0, -0.5])}
WEIGHTS["1.weight"].view(2, 3, 5, 6)[1, 2, 0, 1] = 1
CERTIFY = ("certify", "project.nets:build", "images.npz", "--weights", "weights.pt", "--sigma", 0.25)


class CodeOnLoad:
    def __reduce__(self):
        return Path.touch, (Path("code-was-run"),)


def serialize_in_legacy_format(checkpoint):
    torch.save(checkpoint, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def _create_project(qstrong, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project").mkdir()
    Path("project/nets.py").write_text(MODULE_SOURCE)
    np.savez("images.npz", x_train=255 - IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    torch.save({"epoch": 90, "arch": "linear", "state_dict": WEIGHTS}, "weights.pt")
    yield
    for name in ("project", "project.nets"):
        sys.modules.pop(name, None)


def test_log_of_selected_rows_is_sound_and_extends_to_all_rows(qstrong):
    command = (*CERTIFY, "-n", 5_000, "--seed", 0, "--out", "log.tsv")
    result = qstrong(*command, "--skip", 3, "--max", 9)
    assert (result.status, result.out) == (0, "") and "pixels in [0, 1]" in result.err
    first_lines = Path("log.tsv").read_text().splitlines()
    assert [line.split("\t")[0] for line in first_lines] == ["idx", "0", "3", "6"]
    assert "all 12 rows, 3 of them from an earlier run" in qstrong(*command).err
    assert set(first_lines) < set(Path("log.tsv").read_text().splitlines())
    log = pd.read_csv("log.tsv", sep="\t")
    np.testing.assert_array_less(log["radius"], abs(MARGINS))
    np.testing.assert_array_less(abs(MARGINS) - 0.05, log["radius"])
    assert log["label"].tolist() == LABELS.tolist() and log["correct"][abs(MARGINS) > 0.05].all()
    assert "log.tsv: 12 inputs" in qstrong("report", "log.tsv").out


@needs_int8
def test_int8_log_resumes_only_with_the_same_calibration_data(qstrong):
    command = (*CERTIFY, "-n", 2_000, "--seed", 0, "--precision", "int8", "--out", "log.tsv", "--calibration-data")
    assert qstrong(*command, "images.npz", "--max", 4).status == 0
    np.savez("dark.npz", x=IMAGES // 8)
    assert "other int8 scales" in qstrong(*command, "dark.npz").err
    assert "all 12 rows, 4 of them from an earlier run" in qstrong(*command, "images.npz").err
    np.testing.assert_allclose(pd.read_csv("log.tsv", sep="\t")["radius"], abs(MARGINS) - 0.03, atol=0.04)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--precision", "int8"), "need each other"),
        (("--calibration-data", "images.npz"), "need each other"),
        (("--precision", "int8", "--calibration-data", "copy.npz"), "must not depend on a certified"),
        (("--precision", "int8", "--calibration-data", "images.npz", "--backend", "eager"), "Omit --backend"),
    ],
)
def test_invalid_int8_flags_are_rejected(qstrong, flags, message):
    np.savez("copy.npz", x=IMAGES[:5:-1])
    result = qstrong(*CERTIFY, *flags)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_file_of_another_job_is_replaced_only_with_force_and_an_input_never(qstrong):
    command = (*CERTIFY, "-n", 50, "--out", "log.csv")
    qstrong(*command)
    text = Path("log.csv").read_text()
    torch.save({name: -tensor for name, tensor in WEIGHTS.items()}, "weights.pt")
    assert "another model. Choose another --out, or replace it with --force" in qstrong(*command).err
    assert Path("log.csv").read_text() == text
    assert qstrong(*command, "--force").status == 0
    assert not pd.read_csv("log.csv")["correct"].any()
    assert "12 of them from an earlier run" in qstrong(*command).err
    Path("weights.pt").rename("weights.csv")
    assert "one of the inputs" in qstrong(*CERTIFY, "--weights", "weights.csv", "--out", "weights.csv", "--force").err


@pytest.mark.parametrize(("factory", "expected_rows"), [("load_dataset", [2, 4, 6]), ("Stream", [0, 2, 4])])
def test_data_may_come_from_a_factory(qstrong, factory, expected_rows):
    command = (*CERTIFY[:2], f"project.nets:{factory}", *CERTIFY[3:], "-n", 50, "--skip", 2, "--max", 6)
    table = pd.read_csv(io.StringIO(qstrong(*command).out))
    assert table["row"].tolist() == expected_rows and table["correct"].all()
    qstrong(*command, "--out", "log.tsv")
    assert "3 of them from an earlier run" in qstrong(*command, "--out", "log.tsv").err


def test_factory_may_return_an_estimator_and_integers_keep_their_units(qstrong):
    np.savez("rows.npz", x=np.array([[7], [14]], np.uint8), y=["low", "high"])
    result = qstrong("certify", "project.nets:build_estimator", "rows.npz", "--sigma", 2, "-n", 5_000, "--seed", 0)
    table = pd.read_csv(io.StringIO(result.out))
    assert table["correct"].all() and table["radius"].between([2.6, 3.5], [3, 4]).all()


def test_image_directory_is_read_as_by_torchvision(qstrong):
    for index, image in enumerate(IMAGES):
        path = Path("photos", ["10", "9", "cat"][index % 3], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    (dataset, _), expected = load_tensor_inputs("photos"), ImageFolder("photos", ToTensor())
    np.testing.assert_array_equal(np.asarray(dataset.x), torch.stack([x for x, _ in expected]))
    assert dataset.y.tolist() == expected.targets
    command = (*CERTIFY[:2], "photos", *CERTIFY[3:], "-n", 50, "--out", "log.tsv")
    assert "no class '2'" in qstrong(*command).err
    assert "12 of them from an earlier run" in qstrong(*command).err
    assert pd.read_csv("log.tsv", sep="\t")["idx"][0] == "10/0.png"
    Image.fromarray(IMAGES[0, :4]).save("photos/cat/small.png")
    assert "one size" in qstrong(*command).err


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pth", torch.save),
        ("w.safetensors", save_file),
        ("w.pth.tar", lambda tensors, path: torch.save({"net": {f"module.{k}": v for k, v in tensors.items()}}, path)),
        ("w.pt", lambda tensors, path: torch.save({k.replace(".", ".module."): v for k, v in tensors.items()}, path)),
    ],
)
def test_checkpoint_formats_load(name, save):
    save(WEIGHTS, name)
    model = nn.Sequential(nn.Flatten(), nn.Linear(90, 2))
    load_weights(model, Path(name))
    torch.testing.assert_close(dict(model.state_dict()), WEIGHTS)


def test_format_before_pytorch_1_6_loads():
    source, target = (nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 4).half()) for _ in range(2))
    source[:2](torch.randn(5, 2, 4, 4))
    tensors = source.state_dict(keep_vars=True)
    tensors["2.weight"] = torch.randn(5, 6).half()[1:4, 2:].T
    checkpoint = {"epoch": 3, "state_dict": tensors, "optimizer": {"steps": [torch.ones(0), torch.ones(2)]}}
    Path("legacy.pth.tar").write_bytes(serialize_in_legacy_format(checkpoint))
    load_weights(target, Path("legacy.pth.tar"))
    torch.testing.assert_close(target.state_dict(), tensors, rtol=0, atol=0)


def test_tied_weights_load_from_safetensors():
    source, target = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(source, "tied.safetensors")
    load_weights(target, Path("tied.safetensors"))
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        ({"state_dict": WEIGHTS, "callback": CodeOnLoad()}, "can run code"),
        (nn.Linear(2, 2), "can run code"),
        (serialize_in_legacy_format({"state_dict": WEIGHTS, "callback": CodeOnLoad()}), "can run code"),
        (serialize_in_legacy_format(WEIGHTS)[:-1], "corrupt"),
        (b"", "corrupt"),
        (b"version https://git-lfs\n", "corrupt"),
        ([1.0], "holds a list"),
        ({"encoder": WEIGHTS}, "the keys 'encoder'"),
        ({"1.weight": WEIGHTS["1.weight"]}, "it lacks '1.bias'"),
        ({**WEIGHTS, "2.bias": torch.ones(1)}, "the model has no '2.bias'"),
        ({**WEIGHTS, "1.bias": torch.ones(3)}, "size mismatch for 1.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_invalid_checkpoint_is_refused_without_running_its_code(qstrong, checkpoint, cause):
    if isinstance(checkpoint, bytes):
        Path("weights.pt").write_bytes(checkpoint)
    else:
        torch.save(checkpoint, "weights.pt")
    result = qstrong(*CERTIFY)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err and not Path("code-was-run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("project.nets:build images.npz", "needs --sigma"),
        ("project.absent:build images.npz --sigma 1", "Cannot import project.absent"),
        ("project.nets:absent images.npz --sigma 1", "no attribute absent"),
        ("project/nets.py:build images.npz --sigma 1", "not a file"),
        ("project.nets:instance images.npz --sigma 1", "a function or a class"),
        ("project.nets:build_with_argument images.npz --sigma 1", "'depth'"),
        ("project.nets:load_dataset images.npz --sigma 1", "model must be"),
        ("project.nets:build project.nets:build --sigma 1", "must return a PyTorch Dataset"),
        ("project.nets:build images.npz --sigma 1 --weights absent.pt", "no weights file"),
        ("project.nets:build_estimator images.npz --sigma 1 --weights weights.pt", "needs a torch module"),
        ("project.nets:build table.csv --sigma 1", "is a table"),
        ("project.nets:build digits --sigma 1 --weights weights.pt", "shape (1, 8, 8)"),
        ("project.nets:build images.npz --sigma 1 --weights weights.pt --out log", "--out log must end in .tsv"),
        ("project.nets images.npz --sigma 1", "package.module:factory"),
    ],
)
def test_bad_input_prints_one_message_and_exits_with_status_2(qstrong, table, arguments, cause):
    result = qstrong("certify", *arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_skip_and_max_apply_to_a_saved_model(qstrong, table):
    qstrong("train", table, "--target", "kind", "--out", "model", "--epochs", 1, "--sigma", 0.25)
    result = qstrong("certify", "model", table, "-n", 20, "--skip", 20, "--max", 60)
    assert pd.read_csv(io.StringIO(result.out))["row"].tolist() == [0, 20, 40]


def test_two_ranks_write_the_rows_of_one_process(qstrong):
    command = (*CERTIFY, "-n", 500, "--seed", 0, "--skip", 2, "--max", 10)
    qstrong(*command, "--out", "one.csv", "--device", "cpu")
    assert run_on_cpu_ranks(*command, "--out", "two.csv").stderr.count("has all 5 rows") == 1
    assert Path("two.csv").read_text() == Path("one.csv").read_text()


def test_training_split_of_an_image_directory_is_read_on_request():
    for split, image in zip(("train", "test"), IMAGES, strict=False):
        Path("images", split, "a").mkdir(parents=True)
        Image.fromarray(image).save(f"images/{split}/a/0.png")
    assert load_tensor_inputs("images", use_training_split=True)[0].rows.tolist() == ["train/a/0.png"]
    assert load_tensor_inputs("images")[0].rows.tolist() == ["test/a/0.png"]
