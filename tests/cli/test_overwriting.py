"""Which existing files each command replaces, and what its outputs disclose."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from qstrong.estimators import storage
from qstrong.exceptions import OutputConflictError
from qstrong.reproduction import job
from qstrong.training import checkpoint
from qstrong.workflows import fitting
from qstrong.workflows.outputs.policy import OverwritePolicy

FAST_OPTIONS = "--epochs 1 --sigma 0.25"
TRAIN = f"train table.csv --target kind {FAST_OPTIONS}"
RUN = f"run table.csv --target kind {FAST_OPTIONS} -n 50 --rows 5"
EVALUATE = "evaluate model table.csv --rows 5 -n 20"
REPRODUCE = "reproduce digits --quick --rows 100 --epochs 1 --test-rows 5 --backbone mlp"
FILE_COMMANDS = {
    "predict model table.csv": "table.csv",
    "certify model table.csv -n 20": "table.csv",
    "labels table.csv --target kind": "table.csv",
    "dimension table.csv": "table.csv",
    "report log.csv": "log.csv",
}
DIRECTORY_COMMANDS = {
    TRAIN: ["model.json"],
    RUN: [
        "certificates.csv",
        "label-issues.csv",
        "curve.png",
        "report.html",
        "review.html",
        "settings.json",
        "model/model.json",
    ],
    EVALUATE: [
        "evaluation.html",
        "attacks.csv",
        "corruptions.csv",
        "device-noise.csv",
        "device-certified.csv",
        "drift.csv",
    ],
    REPRODUCE: ["settings.json", "trials.csv", "report.html"],
}


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def remove_json_keys(path, *keys):
    values = {key: value for key, value in json.loads(Path(path).read_text()).items() if key not in keys}
    if "checksum" in values:
        values["checksum"] = storage._compute_checksum(values)
    Path(path).write_text(json.dumps(values))


def forbid_call(*args, **kwargs):
    raise AssertionError("The computation started before the output was checked.")


@pytest.fixture
def cli(qstrong, table, monkeypatch):
    """Run a command that must succeed or, given `expected_error`, fail with that text and change no file."""
    monkeypatch.setattr("qstrong.dimension.denoiser._STEPS", 2)
    write_file("log.csv", "radius,correct\n0.5,1\n0.1,0\n")

    def run_command(command, expected_error=None):
        files_before, result = read_files(), qstrong(*command.split())
        assert result.status == (2 if expected_error else 0), result.err
        if expected_error:
            assert expected_error in result.err and read_files() == files_before
        return result

    return run_command


@pytest.fixture
def model(cli):
    cli(f"{TRAIN} --out model")


@pytest.fixture
def trial_calls(monkeypatch):
    """Cache the trials of `reproduce` by variant, and record every call."""
    calls, records, run_trial = [], {}, job._run_trial

    def run_cached_trial(plan, splits, variant, noise, *args):
        calls.append(variant)
        if variant not in records:
            records[variant] = run_trial(plan, splits, variant, noise, *args)
        return [record | {"noise": noise} for record in records[variant]]

    monkeypatch.setattr(job, "_run_trial", run_cached_trial)
    return calls


@pytest.mark.parametrize("command", FILE_COMMANDS)
def test_unrecognized_file_is_replaced_only_with_force(cli, model, command):
    write_file("out", "row,prediction\n1,2\n")
    cli(f"{command} --out out", expected_error="--force")
    cli(f"{command} --out out --force")
    cli(f"{command} --out out")
    for other_command in FILE_COMMANDS.keys() - {command}:
        cli(f"{other_command} --out out", expected_error="--force")
    if not command.startswith("report"):
        table = pd.read_csv("out")
        table.insert(2, "reviewer", "A")
        table.to_csv("out", index=False)
        cli(f"{command} --out out", expected_error="--force")


def test_force_never_replaces_an_input(cli, model):
    for index, (command, input_name) in enumerate(FILE_COMMANDS.items()):
        input_names = [input_name, "model/model.json"] if " model " in command else [input_name]
        for name in input_names:
            symlink, hard_link = (Path(f"{kind}-{index}-{Path(name).name}") for kind in ("symlink", "hard-link"))
            symlink.symlink_to(name)
            hard_link.hardlink_to(name)
            for alias in (name, Path(name).resolve(), f"model/../{name}", symlink, hard_link):
                cli(f"{command} --out {alias} --force", expected_error="one of the inputs")


def test_recognized_output_is_not_replaced_if_it_is_an_input(cli):
    cli("labels table.csv --target kind --out issues.csv")
    cli("labels issues.csv --target given --out issues.csv --force", expected_error="one of the inputs")


def test_input_inside_output_directory_is_never_replaced(cli, model):
    for command, name in [(RUN, "certificates.csv"), (RUN, "label-issues.csv"), (EVALUATE, "drift.csv")]:
        write_file(f"project/{name}", Path("table.csv").read_text())
        cli(
            f"{command.replace('table.csv', f'project/{name}')} --out project --force",
            expected_error="one of the inputs",
        )


def test_output_inside_input_directory_does_not_replace_images(cli):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)):
        Path(f"images/{'ab'[index % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{'ab'[index % 2]}/{index}.png")
    cli("labels images --out images/a/0.png --force", expected_error="one of the inputs")
    for _ in range(2):
        cli("labels images --out images/issues.csv")
    run_command = f"run images {FAST_OPTIONS} -n 50 --rows 2 --out images/a"
    cli(run_command)
    cli(f"{run_command} --force", expected_error="one of the input images")


@pytest.mark.parametrize("command", DIRECTORY_COMMANDS)
def test_unrecognized_files_in_directory_require_force(cli, model, trial_calls, monkeypatch, command):
    unrecognized_text = '{"format": "mine", "about": "qstrong-model"}'
    with monkeypatch.context() as patch:
        for name in ("workflows.fitting.load_dataset", "cli.analysis_commands.load", "reproduction.job._run_trial"):
            patch.setattr(f"qstrong.{name}", forbid_call)
        for index, name in enumerate(DIRECTORY_COMMANDS[command]):
            write_file(f"out-{index}/{name}", unrecognized_text)
            cli(f"{command} --out out-{index}", expected_error="--force")
    for name in (*DIRECTORY_COMMANDS[command], "notes.txt"):
        write_file(f"out/{name}", unrecognized_text)
    cli(f"{command} --out out --force")
    cli(f"{command} --out out")
    assert [path.name for path, content in read_files("out").items() if content == unrecognized_text.encode()] == [
        "notes.txt"
    ]


@pytest.mark.parametrize(
    ("command", "name"),
    [(RUN, "out/report.html"), (TRAIN, "out/model.json"), ("labels table.csv --target kind", "out")],
)
def test_file_created_during_computation_is_not_replaced(qstrong, table, monkeypatch, command, name):
    function = fitting.load_dataset if command.startswith("labels") else fitting.fit_classifier

    def create_file_and_call(*args, **kwargs):
        write_file(name, "mine")
        return function(*args, **kwargs)

    monkeypatch.setattr(fitting, function.__name__, create_file_and_call)
    assert "--force" in qstrong(*command.split(), "--out", "out").err
    assert read_files().keys() == {Path(table), Path(name)} and Path(name).read_text() == "mine"


@pytest.mark.parametrize("command", [TRAIN, RUN])
def test_model_of_other_data_or_target_requires_force(cli, monkeypatch, command):
    table = pd.read_csv("table.csv")
    cli(f"{command} --out out")
    cli(f"{command} --out out --seed 1 --label-noise 0.1 --drop site")
    cli(f"{command} --out out")
    table.to_csv("copy.tsv", sep="\t", index=False)
    cli(f"{command.replace('table.csv', 'copy.tsv')} --out out")
    table.loc[4, "kind"] = table.loc[1, "kind"]
    table.to_csv("table.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit_classifier", forbid_call)
        cli(f"{command} --out out", expected_error="on other data")
        cli(
            f"{command.replace('table.csv', 'copy.tsv').replace('kind', 'site')} --out out",
            expected_error="for the target 'kind'",
        )
    cli(f"{command} --out out --force")


def test_legacy_run_is_replaced_only_by_same_command(cli):
    cli(f"{RUN} --out out")
    remove_json_keys("out/settings.json", "format")
    remove_json_keys("out/model/model.json", "data_fingerprints")
    page = Path("out/report.html").read_text()
    write_file("out/report.html", page.replace('<meta name="generator" content="qstrong">', ""))
    pd.read_csv("table.csv").eval("mass = mass + 500").to_csv("other.csv", index=False)
    cli(f"{RUN.replace('table.csv', 'other.csv')} --out out", expected_error="on other rows")
    cli("report out --out out/report.html --force", expected_error="one of the inputs")
    cli("report log.csv --out out/report.html", expected_error="--force")
    cli(f"{RUN} --out out")


def test_evaluation_page_with_legacy_title_is_replaced(cli, model):
    command = f"{EVALUATE} --trial device --out out"
    cli(command)
    page = Path("out/evaluation.html").read_text()
    legacy_page = page.replace("Robustness evaluation on", "Trials on").replace('name="generator"', "")
    write_file("out/evaluation.html", legacy_page)
    cli(command)
    assert Path("out/evaluation.html").read_text().count("Robustness evaluation on") == 2


def test_policy_names_keyword_arguments_outside_command_line(tmp_path):
    write_file(tmp_path / "notes.txt", "mine")
    with pytest.raises(OutputConflictError, match="another out=, or replace it with force=True"):
        OverwritePolicy([], force=False).check_file(tmp_path / "notes.txt", lambda path: False)


def test_format_1_model_is_matched_by_exact_medians(cli):
    command = "train table.csv --target kind --epochs 1 --out out"
    cli(command)
    metadata, frame = json.loads(Path("out/model.json").read_text()), pd.read_csv("table.csv")
    for column in metadata["encoding"]["columns"]:
        if "centre" in column:
            column["centre"] = frame[column["name"]].quantile(0.5, interpolation="lower")
    write_file("out/model.json", json.dumps({**metadata, "data_fingerprints": []}))
    cli(command)


def test_image_model_without_fingerprints_is_matched_by_training_accuracy(cli):
    labels = np.arange(100) % 2
    images = (0.1 * np.random.default_rng(0).random((100, 1, 4, 4)) + 0.8 * labels.reshape(-1, 1, 1, 1)).astype("f")
    np.savez("same.npz", x=images, y=labels)
    np.savez("other.npz", x=1 - images, y=labels)
    options = "--backbone mlp --epochs 30 --sigma 0.25 --out out"
    cli(f"train same.npz {options}")
    remove_json_keys("out/model.json", "data_fingerprints")
    cli(f"train other.npz {options}", expected_error="on other rows")
    cli(f"train same.npz {options}")


def test_certify_resumes_only_an_unchanged_file_of_the_same_job(cli, model):
    command = "certify model table.csv -n 20 --out out.csv"
    cli(command)
    assert "150 of them from an earlier run" in cli(f"{command} --force").err
    complete_table = pd.read_csv("out.csv")
    write_file("out.csv", complete_table[:5].to_csv(index=False) + "checked up to here")
    cli(command, expected_error="--force")
    complete_table[:5].drop(columns="label").to_csv("out.csv", index=False)
    cli(command, expected_error="columns differ")
    cli(f"{command} --alpha 0.01 --force")
    assert pd.read_csv("out.csv")["alpha"].tolist() == [0.01] * 150


def test_reproduce_identifies_its_data_by_content(cli, trial_calls, tmp_path):
    images, labels = np.random.default_rng(0).random((150, 1, 4, 4), dtype="f"), np.arange(150) % 2
    np.savez("data.npz", x=images, y=labels)
    command = f"{REPRODUCE} --out out --data"
    cli(f"{command} {tmp_path / 'data.npz'}")
    trial_count = len(trial_calls)
    assert not any(str(tmp_path).encode() in content for content in read_files("out").values())
    cli(f"{command} {shutil.copy('data.npz', 'copy.npz')}")

    remove_json_keys("out/settings.json", "format", "data_fingerprint")
    legacy_settings = json.loads(Path("out/settings.json").read_text()) | {"data": str(tmp_path / "data.npz")}
    write_file("out/settings.json", json.dumps(legacy_settings))
    cli(f"{command} data.npz")
    assert len(trial_calls) == trial_count

    np.savez("data.npz", x=1 - images, y=labels)
    cli(f"{command} data.npz", expected_error="--force")
    cli(f"{command} data.npz --force")
    assert len(trial_calls) == 2 * trial_count


def test_outputs_contain_no_absolute_paths(cli, tmp_path, pretrained_directory):
    images = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    np.savez("images.npz", x=images, y=np.arange(20) % 2)
    data, output = tmp_path / "images.npz", tmp_path / "out"
    cli(f"run {data} --backbone {pretrained_directory} {FAST_OPTIONS} -n 50 --rows 2 --out {output}/a")
    cli(f"evaluate {output}/a/model {data} --trial device --rows 3 --out {output}/evaluation")
    shutil.copytree(output / "a", output / "b")
    report = cli(f"report {output}/a/certificates.csv {output}/b/certificates.csv {output}/b --out {output}/both.html")
    assert report.out.splitlines()[0].split() == ["radius", "a/certificates.csv", "b/certificates.csv", "b"]
    assert [path for path, content in read_files(output).items() if str(tmp_path.parent).encode() in content] == []


@pytest.mark.parametrize("command", [TRAIN, RUN])
def test_leftover_checkpoints_are_deleted_except_in_the_shared_directory(cli, qstrong, monkeypatch, command):
    save_checkpoint = checkpoint.write_atomically

    def save_and_interrupt(path, content):
        save_checkpoint(path, content)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_WRITES", 0)
    for directory in ("out", "runs"):
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "write_atomically", save_and_interrupt)
            qstrong(*command.split(), "--out", directory, "--epochs", 2)
        (leftover,) = Path(directory).iterdir()
        temporary_file = shutil.copy(leftover, leftover.with_name(f".{leftover.name}.{'0' * 32}.partial"))
        write_file(f"{directory}/checkpoint-mine.pt", "mine")
        cli(f"{command} --out {directory}")
        expected = {Path(directory, "checkpoint-mine.pt"), *((leftover, temporary_file) if directory == "runs" else ())}
        assert set(Path(directory).rglob("*checkpoint*")) == expected


def test_parent_of_a_missing_directory_does_not_bypass_the_policy(cli):
    cli("labels table.csv --target kind --out missing/../table.csv", "missing does not exist")
    cli(f"{TRAIN} --out missing/..", "missing does not exist")
