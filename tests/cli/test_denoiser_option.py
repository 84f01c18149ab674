"""`qstrong certify --denoiser`."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.models.diffusion_models import build_pipeline

MODULE_SOURCE = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))

def build_inverter():
    return lambda x: 1 - x

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([torch.ones(3, 8, 8), torch.full((3, 8, 8), 255.0)])
"""
# Class 1 is predicted where the mean pixel exceeds 0.5.
WEIGHTS = {"1.weight": torch.tensor([[0.0], [1 / 192]]).repeat(1, 192), "1.bias": torch.tensor([0, -0.5])}
IMAGES = np.stack([np.full((8, 8, 3), value, np.uint8) for value in (25, 230)])
OPTIONS = ("--weights", "weights.pt", "--sigma", 0.25, "-n", 20, "--batch-size", 32)
CERTIFY = ("certify", "denoised_nets:build", "images.npz", *OPTIONS)


@pytest.fixture(autouse=True)
def _create_project(qstrong, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("denoised_nets.py").write_text(MODULE_SOURCE)
    np.savez("images.npz", x=IMAGES, y=[0, 1])
    torch.save(WEIGHTS, "weights.pt")
    build_pipeline().save_pretrained("ddpm")
    capsys.readouterr()
    yield
    sys.modules.pop("denoised_nets", None)


@pytest.mark.parametrize(("denoiser", "expected"), [("ddpm", [0, 1]), ("denoised_nets:build_inverter", [1, 0])])
def test_denoiser_runs_before_the_model_with_its_weights(qstrong, denoiser, expected):
    result = qstrong(*CERTIFY, "--denoiser", denoiser)
    assert result.status == 0, result.err
    table = pd.read_csv(io.StringIO(result.out))
    assert table["prediction"].tolist() == expected and table["label"].tolist() == [0, 1]


def test_log_resumes_only_with_the_same_denoiser(qstrong):
    command = (*CERTIFY, "--out", "log.tsv")
    assert qstrong(*command, "--denoiser", "ddpm", "--max", 1).status == 0
    log = Path("log.tsv").read_text()
    build_pipeline().save_pretrained("other")
    for flags in ((), ("--denoiser", "other")):
        assert qstrong(*command, *flags).status == 2 and Path("log.tsv").read_text() == log
    assert "all 2 rows, 1 of them from an earlier run" in qstrong(*command, "--denoiser", "ddpm").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("saved-model", "images.npz"), "--denoiser needs a model of the form package.module:factory"),
        (("denoised_nets:build", "digits", *OPTIONS), "images of shape (3, 8, 8)"),
        (("denoised_nets:build", "floats.npz", *OPTIONS), "ranges from 25 to 25"),
        (("denoised_nets:build", "denoised_nets:Stream", *OPTIONS), "ranges from 255 to 255"),
        ((*CERTIFY[1:], "--precision", "int8", "--calibration-data", "floats.npz"), "ranges from 25 to 230"),
        ((*CERTIFY[1:], "--out", "ddpm/model_index.json", "--force"), "one of the inputs"),
    ],
)
def test_invalid_use_is_rejected(qstrong, arguments, message):
    np.savez("floats.npz", x=IMAGES.transpose(0, 3, 1, 2).astype(np.float32), y=[0, 1])
    result = qstrong("certify", *arguments, "--denoiser", "ddpm")
    assert result.status == 2 and message in result.err
