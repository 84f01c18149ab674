"""The commands, end to end."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from qstrong import QStrongClassifier, load
from qstrong.config import RunConfig
from qstrong.smoothing.jobs import certificate_file
from qstrong.workflows import run_files

FAST_OPTIONS = ("--epochs", 25, "--n", 500)


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def model(qstrong, table):
    assert qstrong("train", table, "--target", "kind", "--out", "model", "--epochs", 25).status == 0
    return "model"


def test_run_summary_matches_saved_files(qstrong):
    result = qstrong("run", "--epochs", 6, "--rows", 60, "--n", 500, "--label-noise", 0.2)
    assert "a random 60 of the 539 test rows at n = 500 and α = 0.001" in result.out
    has_several_levels = len(load("runs/digits/model").smoothed_.schedule.levels) > 1
    assert ("gap schedule" in result.out) == ("best fixed σ" in result.out) == has_several_levels
    certificates = pd.read_csv("runs/digits/certificates.csv")
    accuracy = np.average(certificates["correct"] & (certificates["radius"] >= 0.125), weights=certificates["weight"])
    assert accuracy > 0.7
    assert f"{accuracy:.1%}" == next(
        line.split()[1] for line in result.out.splitlines() if line.split()[:1] == ["0.125"]
    )
    issues = pd.read_csv("runs/digits/label-issues.csv")
    issue_fractions = issues.groupby("split")["is_issue"].mean()
    assert issue_fractions["train"] == pytest.approx(0.2, abs=0.02) and issue_fractions["test"] < 0.05
    assert set(issues.query("split == 'test'")["row"]) >= set(certificates["row"])
    assert Path("runs/digits/curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(parse_csv(qstrong("predict", "runs/digits/model", "digits").out)) == 1797


def test_run_on_table_prints_feature_bounds_and_escapes_text(qstrong, table):
    result = qstrong("run", table, "--target", "kind", *FAST_OPTIONS)
    for phrase in ("'id'", "mass alone may change by", "the categories of site", "These features alone predict"):
        assert phrase in result.out
    assert "By class (recall and precision of predict, certified accuracy at radius r):\n" in result.out
    page = Path("runs/table/report.html").read_text()
    assert "<th>mass alone may change by</th>" in page
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    for name in ("certificates.csv", "label-issues.csv"):
        cells = pd.read_csv(Path("runs/table", name), dtype=str).stack().dropna()
        assert cells.str.startswith("'=").any() and not cells.str.startswith("=").any()


def test_image_directory_with_pretrained_backbone(qstrong, pretrained_directory, monkeypatch):
    rng = np.random.default_rng(0)
    for index in range(40):
        color = np.array([200, 30, 30] if index % 2 else [30, 30, 200])
        path = Path("images", "red" if index % 2 or index == 6 else "blue", f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((color + rng.integers(40, size=(10 + index, 12, 3))).astype(np.uint8)).save(path)
    options = ("images", "--backbone", pretrained_directory, "--image-size", 8)
    assert parse_csv(qstrong("labels", *options).out)["row"][0] == "red/6.png"
    monkeypatch.setattr(RunConfig, "pretrained_seconds", 0.5)
    assert "chosen to take this backbone" in qstrong("run", *options).out
    assert 'class="thumbnail"' in Path("runs/images/report.html").read_text()
    assert Path("runs/images/review.html").read_text().count("data:image/png") == 40
    assert (
        parse_csv(qstrong("certify", "runs/images/model", "images/red/1.png", "--n", 50).out)["prediction"][0] == "red"
    )


def test_repeated_or_interrupted_run_preserves_existing_output(qstrong, table, monkeypatch):
    qstrong("run", table, "--target", "kind", *FAST_OPTIONS)
    files_before = read_files("runs/table")
    assert "table-2" in qstrong("run", table, "--target", "kind", *FAST_OPTIONS).out

    def raise_interrupt(report):
        raise KeyboardInterrupt

    monkeypatch.setattr(run_files, "render_run_page", raise_interrupt)
    assert qstrong("run", table, "--target", "kind", "--out", "runs/table", "--seed", 1, *FAST_OPTIONS).status == 130
    assert read_files("runs/table") == files_before


def test_labels_ranks_label_error_first(qstrong, table):
    issues = parse_csv(qstrong("labels", table, "--target", "kind", "--epochs", 1).out)
    assert len(issues) == 150 and issues["score"].is_monotonic_decreasing
    assert issues["row"][issues["is_issue"]].tolist() == [4]


def test_predict_adds_the_probability_of_every_class(qstrong, table, model):
    for _ in range(2):
        assert qstrong("predict", model, table, "--probabilities", "--out", "predictions.csv").status == 0
    predictions = pd.read_csv("predictions.csv")
    probabilities = predictions[[f"probability.{label}" for label in load(model).classes_]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert probabilities.max(axis=1).equals(predictions["probability"])
    assert (probabilities.idxmax(axis=1) == "probability." + predictions["prediction"].str.lstrip("'")).all()


def test_predict_omits_radius_and_certify_reads_labels(qstrong, table, model):
    predicted = parse_csv(qstrong("predict", model, table).out)
    certified = parse_csv(qstrong("certify", model, table, "--n", 200).out)
    assert list(predicted) == ["row", "prediction", "probability"]
    assert certified["correct"].mean() > 0.95
    assert (predicted["prediction"] == certified["prediction"]).mean() > 0.95


def test_certify_resumes_after_truncated_record(qstrong, table, model, monkeypatch):
    command = ("certify", model, table, "--n", 200, "--out", "certs.csv")
    append, call_indices = certificate_file.append_durably, iter(range(100))

    def append_truncated_record(path, text):
        if next(call_indices) == 2:
            append(path, text[:30])
            raise KeyboardInterrupt
        append(path, text)

    with monkeypatch.context() as patch:
        patch.setattr(certificate_file, "append_durably", append_truncated_record)
        qstrong(*command)
    partial_text = Path("certs.csv").read_text()
    assert "7 of them from an earlier run" in qstrong(*command).err
    complete_text = Path("certs.csv").read_text()
    assert complete_text.startswith(partial_text[: partial_text.rindex("\n")])
    assert parse_csv(complete_text)["row"].tolist() == list(range(150))

    lines = complete_text.splitlines(keepends=True)
    for edited_text in ["".join(lines[:3] + lines[2:]), complete_text + "a,note\n"]:
        Path("certs.csv").write_text(edited_text)
        assert qstrong(*command).status == 2
        assert Path("certs.csv").read_text() == edited_text
    Path("certs.csv").write_text("".join([lines[0], *lines[:5:-1], *lines[1:3]]))
    assert "147 of them from an earlier run" in qstrong(*command).err
    resumed_lines = Path("certs.csv").read_text().splitlines(keepends=True)
    assert resumed_lines[:3] + resumed_lines[6:] == lines[:3] + lines[6:] and len(resumed_lines) == len(lines)
    Path("certs.csv").write_text(complete_text)

    pd.read_csv(table).assign(mass=1).to_csv("other.csv", index=False)
    for other_command in [(*command, "--alpha", 0.01), ("certify", model, "other.csv", *command[3:])]:
        assert qstrong(*other_command).status == 2
    qstrong("train", table, "--target", "kind", "--out", model, "--epochs", 1)
    assert qstrong(*command).status == 2
    assert Path("certs.csv").read_text() == complete_text


@pytest.mark.filterwarnings("always::qstrong.exceptions.UncertifiableRadiusWarning")
def test_run_warns_about_uncertifiable_radius_and_keeps_its_table_row(qstrong, table):
    options = ("--epochs", 1, "--sigma", 0.25, "-n", 500, "--rows", 4, "--radii", "0.25,1", "--stop-early")
    result = qstrong("run", table, "--target", "kind", *options)
    (warning,) = result.err.splitlines()
    assert warning.startswith("Warning: ") and "adius 1 " in warning and "n = 500 " in warning
    assert "not certifiable" in result.out


def test_settings_file_has_released_keys_and_all_estimator_parameters(qstrong, table):
    qstrong("run", table, "--target", "kind", "--epochs", 2, "--sigma", 0.25, "-n", 50, "--rows", 4, "--seed", 3)
    settings = json.loads(Path("runs/table/settings.json").read_text())
    released_keys = (
        "data target drop keep image_size label_noise input_noise outliers augmentation backbone batch_size "
        "consistency device effort epochs gate learning_rate loss precision progress quantile radii random_state "
        "scale sigma steering weight_decay rows n alpha full evaluate schedule qstrong torch"
    )
    assert settings.keys() >= {*released_keys.split(), *QStrongClassifier().get_params(deep=False)}
    expected = {"data": table, "target": "kind", "epochs": 2, "sigma": [0.25], "n": 50, "rows": 4, "random_state": 3}
    assert {key: settings[key] for key in expected} == expected


def test_model_is_not_overwritten_and_invalid_device_is_not_reported_as_corruption(qstrong, table, model):
    files_before = read_files(model)
    for command in ("predict", "certify"):
        assert "part of one" in qstrong(command, model, table, "--out", "model/model.json").err
        for device in ("abacus", "meta"):
            assert qstrong(command, model, table, "--device", device).err.startswith("Error: The device")
    assert read_files(model) == files_before


def test_report_compares_certificates_with_cohen_log(qstrong, table, model):
    qstrong("certify", model, table, "--n", 200, "--radii", "0,0.1", "--out", "certs.csv")
    rows = ["idx\tlabel\tpredict\tradius\tcorrect\ttime", "0\t3\t3\t0.3\t1\t1", "1\t3\t3\t0.05\t1\t1"]
    Path("log").write_text("\n".join([*rows, "2\t7\t-1\t0.0\t0\t1", "3\t7\t1\t0.9\t0\t1"]))
    lines = qstrong("report", "certs.csv", "log", "--radii", "0,0.2,5", "--out", "both.html").out.splitlines()
    assert [line.split()[-1] for line in lines[1:4]] == ["50.0%", "25.0%", "0.0%"]
    assert "not sampled" in lines[2] and "not certifiable" in lines[3]
    assert lines[-1] == "log: 4 inputs, radii in the input's own units. Majority baseline: 50.00%"
    page = Path("both.html").read_text()
    assert "certs.csv" in page and "Majority baseline: 34.00%" in page


def test_report_without_correct_predictions_or_labels(qstrong):
    Path("image").write_text("radius,correct\n0.5,0\n")
    result = qstrong("report", "image", "--out", "page.html")
    assert result.out.split("\n\n")[0].split() == ["radius", "image", "0", "0.0%"]
    assert "baseline" not in result.out + Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run missing.csv", "no file or directory"),
        ("run table.csv", "--target"),
        ("run --sigma 0", "sigma must be"),
        ("run --sigma x", "--sigma takes numbers"),
        ("run --n 5", "n ≥ 10"),
        ("run --rows 0", "rows must be"),
        ("run --device abacus", "device"),
        ("run --out table.csv", "is a file, not a directory"),
        ("run nan.npz", "NaN"),
        ("run one.npz", "one class"),
        ("predict nowhere table.csv", "no model"),
        ("predict . table.csv", "not a model"),
        ("labels table.csv --target kind --out table.csv", "one of the inputs"),
        ("report table.csv", "'radius' and 'correct'"),
    ],
)
def test_bad_input_prints_one_message_and_exits_with_status_2(qstrong, table, arguments, cause):
    np.savez("nan.npz", x=np.full((20, 2), np.nan), y=np.arange(20) % 2)
    np.savez("one.npz", x=np.ones((20, 2)), y=np.zeros(20))
    files_before = read_files(".")
    result = qstrong(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert read_files(".") == files_before


def test_help_does_not_import_torch():
    code = "import sys, qstrong.cli; assert not {'torch', 'numpy'} & set(sys.modules); qstrong.cli.main()"
    assert "certify" in subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True).stdout


def test_commands_import_no_optional_library_until_they_need_it():
    code = "import sys, qstrong.workflows.run, qstrong.workflows.user_model; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"diffusers", "openpyxl", "qiskit", "timm", "torchvision", "transformers"}.isdisjoint(modules)


def test_report_does_not_import_torch(tmp_path):
    (tmp_path / "log.csv").write_text("label,radius,correct\na,0.5,1\n")
    code = "import atexit, sys, qstrong.cli; atexit.register(lambda: print('torch' in sys.modules)); qstrong.cli.main()"
    command = [sys.executable, "-c", code, "report", tmp_path / "log.csv", "--out", tmp_path / "page.html"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("\nFalse\n")
