"""Models and results written by each released format version. Never rewrite an archive: add one.

Commit d5f0b71 wrote both archives of version 1. `format-1-extended.tar.xz` contains the script that generated it,
`generate.py`, and only synthetic data:

- `models/`: classifiers fitted for a few epochs. Large tensors were rounded before saving, and ResNet-18's convolutions
  replaced by a periodic pattern seeded by the tensor's name, so that they compress.
- `inputs/`: CSV files with units, missing values and rare categories; PNG and JPEG files of several sizes and modes.
- `results/`: a `qstrong run` directory, and two files from `qstrong certify --out`.
- `expected/`: the outputs of each loaded model, for an array and for a file, and the tables of `qstrong report`.
  Radii are recorded as a mean and standard deviation over 16 seeds, so the tests do not depend on the noise stream.
  A certified prediction is null where some seed may abstain.
"""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import qstrong
from qstrong.cli import app
from qstrong.data import load_inputs

RELEASED_VERSIONS = [1]
GATED_MODELS = ["spectral-gate", "metric-gate"]
BUILTIN_MODELS = [*GATED_MODELS, "mlp", "normalising-mlp", "bfloat16", "conv4", "slim", "resnet18", "pretrained", "run"]
MODELS = [*BUILTIN_MODELS, "custom"]


@pytest.fixture(scope="module", params=RELEASED_VERSIONS)
def archive_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}-extended.tar.xz"), directory)
    return directory


@pytest.fixture(autouse=True)
def _enter_archive_directory(archive_directory, monkeypatch):
    monkeypatch.chdir(archive_directory)


def read_expected(name):
    return json.loads(Path("expected", f"{name}.json").read_text())


def load_model(name, directory=None):
    backbone = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8)) if name == "custom" else None
    return qstrong.load(directory or read_expected(name)["directory"], backbone=backbone, device="cpu")


def build_array_input(record):
    return pd.DataFrame(record["x"]) if record["dtype"] == "frame" else np.array(record["x"], record["dtype"])


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def find_radius_mismatches(radii, record, sigma):
    """Return the rows whose error exceeds 6 standard deviations.

    The floor covers unanimous rows, whose estimated standard deviation is 0.
    """
    tolerance = 6 * np.maximum(record["radius_std"], 0.05 * np.asarray(sigma))
    return np.flatnonzero(~(np.abs(np.asarray(radii) - record["radius_mean"]) <= tolerance)).tolist()


def assert_certificates_match(table, record):
    assert find_radius_mismatches(table["radius"], record, table["sigma"]) == []
    for actual, expected in zip(table["prediction"], record["certified_predictions"], strict=True):
        assert expected is None or str(actual) == expected


def assert_outputs_match(classifier, x, record):
    np.testing.assert_allclose(classifier.preprocessor_.transform(x), record["encoded"], rtol=1e-6, atol=1e-6)
    assert list(map(str, classifier.predict(x))) == record["predictions"]
    np.testing.assert_allclose(classifier.predict_proba(x), record["probabilities"], atol=1e-4)
    np.testing.assert_allclose(classifier.gap(x), record["gaps"], rtol=1e-3)


def assert_model_matches(classifier, expected):
    x = build_array_input(expected["array"])
    assert_outputs_match(classifier, x, expected["array"])
    certificates = classifier.certify(x, n=expected["array"]["n"], seed=0)
    assert_certificates_match(certificates.to_frame(), expected["array"])

    source, target = expected["file"]["source"], classifier.target_name_
    dataset = load_inputs(source, classifier.preprocessor_, target=target, classes=classifier.classes_)
    assert_outputs_match(classifier, dataset.x, expected["file"])

    parameters = classifier.get_params(deep=False)
    assert {name: str(parameters[name]) for name in expected["parameters"]} == expected["parameters"]
    smoothed, calibration = classifier.smoothed_, classifier.smoothed_.calibration
    metadata = {
        "classes": list(map(repr, classifier.classes_.tolist())),
        "schedule": [smoothed.schedule.levels, smoothed.schedule.kappa, smoothed.schedule.beta],
        "precision": smoothed.precision,
        "gap": smoothed.gap,
        "calibration": calibration
        and [calibration.accuracy, calibration.best_fixed_sigma, calibration.best_fixed_accuracy, calibration.radii],
        "radii": classifier.radii_,
        "coverage": classifier.coverage_,
        "label_noise": classifier.label_noise_,
        "epoch_count": len(classifier.history_),
        "units": certificates.units,
        "held_fixed": certificates.held_fixed,
    }
    assert json.loads(json.dumps(metadata)) == expected["metadata"]


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
@pytest.mark.parametrize(("kind", "as_input"), [("table", pd.DataFrame), ("images", np.uint8)])
def test_default_model_matches_recorded_outputs(version, kind, as_input, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    expected = json.loads((tmp_path / f"{kind}.json").read_text())
    classifier, x = qstrong.load(tmp_path / kind, device="cpu"), as_input(expected["x"])
    np.testing.assert_allclose(classifier.predict_proba(x), expected["probabilities"], atol=1e-4)
    np.testing.assert_allclose(classifier.gap(x), expected["gaps"], rtol=1e-3)
    certificates = classifier.certify(x, n=2_000, seed=0)
    assert certificates.prediction.tolist() == expected["predictions"]
    np.testing.assert_allclose(certificates.radius, expected["radii"], atol=0.15)
    smoothed = classifier.smoothed_
    metadata = [
        str(smoothed.schedule),
        smoothed.precision,
        certificates.units,
        classifier.coverage_,
        len(classifier.history_),
    ]
    assert metadata == expected["meaning"]
    assert (smoothed.calibration is not None) == expected["calibrated"]


@pytest.mark.parametrize("name", MODELS)
def test_loaded_model_matches_recorded_outputs(name):
    assert_model_matches(load_model(name), read_expected(name))


@pytest.mark.parametrize("name", MODELS)
def test_resaved_model_matches_recorded_outputs(name, tmp_path):
    load_model(name).save(tmp_path / "model")
    assert_model_matches(load_model(name, tmp_path / "model"), read_expected(name))


@pytest.mark.parametrize("name", GATED_MODELS)
def test_radius_tolerance_detects_ignored_gate(name):
    classifier, record = load_model(name), read_expected(name)["array"]
    schedule = classifier.smoothed_.schedule
    classifier.smoothed_ = classifier.smoothed_.with_sigma(replace(schedule, kappa=schedule.levels[0], beta=0))
    certificates = classifier.certify(build_array_input(record), n=record["n"], seed=0)
    assert find_radius_mismatches(certificates.radius, record, certificates.sigma)


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_commands_match_recorded_outputs(name):
    expected = read_expected(name)
    record = expected["file"]

    def read_output(command, *options):
        output = run_command(command, expected["directory"], record["source"], "--device", "cpu", *options)
        table = pd.read_csv(io.StringIO(output), dtype={"row": str, "prediction": str})
        assert table["row"].tolist() == record["rows"]
        return table

    predictions = read_output("predict")
    assert predictions["prediction"].tolist() == record["predictions"]
    np.testing.assert_allclose(predictions["probability"], np.max(record["probabilities"], 1), atol=1e-4)
    assert_certificates_match(read_output("certify", "-n", record["n"], "--seed", 0), record)


def test_format_1_mlp_keeps_its_tensor_names_and_values(tmp_path):
    load_model("mlp").save(tmp_path)
    (original_path,) = Path(read_expected("mlp")["directory"]).glob("*.safetensors")
    (resaved_path,) = tmp_path.glob("*.safetensors")
    expected = {**load_file(original_path), "head.energy_scale": torch.ones(())}
    torch.testing.assert_close(load_file(resaved_path), expected, rtol=0, atol=0)


def test_report_matches_recorded_tables():
    for arguments, expected_output in read_expected("reports"):
        expected_table = expected_output.split("\n\n")[0].replace("out of reach", "not certifiable")
        expected_table = expected_table.replace("results/", "")  # Names are shortened.
        assert " ".join(expected_table.split()) in " ".join(run_command("report", *arguments).split())
