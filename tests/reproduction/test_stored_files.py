"""The format of settings.json, trial files and trials.csv. Keys are literals here so that renaming one fails."""

import dataclasses
import json

import pytest

from qstrong import reproduce
from qstrong.exceptions import InvalidDataError, InvalidParameterError, OutputConflictError
from qstrong.reproduction import job
from qstrong.reproduction.plan import FULL_PLANS

LEGACY_SETTINGS = {
    "experiment": "digits",
    "backbone": "conv4",
    "attack_radius": 0.5,
    "rows": 1000,
    "test_rows": 50,
    "epochs": 15,
    "seeds": 1,
    "noises": [0.0, 0.4],
    "dimensions": [],
    "trained": ["CE", "Huber", "Huber as printed", "DynClip", "qstrong"],
    "data": None,
}
LEGACY_METRICS = {
    "accuracy": 0.9,
    "attacked": 0.5,
    "schedule": "σ = 0.25, 0.125; κ = 0.3, β = -1",
    "claimed": 0.3,
    "sound": 0.2,
    "claimed_small_gap": 0.2,
    "sound_small_gap": 0.1,
    "drift_correlation": -0.5,
    "generalisation_gap": 0.01,
    "gradient_norm": 1.0,
    "step_ratio": 1.5,
    "qstrong_version": "0.1.0",
    "torch_version": "2.0.0",
}


def build_legacy_records(variant, noise_rate, seed):
    variants = ["DynClip", "Dyn+Smooth"] if variant == "DynClip" else [variant]
    return [{"noise": noise_rate, "seed": seed, "variant": name, **LEGACY_METRICS} for name in variants]


@pytest.fixture
def legacy_directory(tmp_path):
    """The settings and trial files of `reproduce("digits", quick=True)`, in the format of release 0.1."""
    (tmp_path / "settings.json").write_text(json.dumps(LEGACY_SETTINGS))
    (tmp_path / "trials").mkdir()
    for variant in LEGACY_SETTINGS["trained"]:
        for noise_rate in LEGACY_SETTINGS["noises"]:
            path = tmp_path / "trials" / f"{variant.replace(' ', '-')}-{noise_rate}-all-0.json"
            path.write_text(json.dumps(build_legacy_records(variant, noise_rate, 0)))
    return tmp_path


@pytest.fixture
def trained_seeds(monkeypatch):
    """Replace training with fixed records in the current format, and list the seed of each trial that runs."""
    seeds = []

    def run_fake_trial(plan, splitter, variant, noise_rate, seed, *args):
        seeds.append(seed)
        return [record | {"sigmas": [0.5, 0.25]} for record in build_legacy_records(variant, noise_rate, seed)]

    monkeypatch.setattr(job, "_run_trial", run_fake_trial)
    return seeds


def test_every_plan_field_is_stored_in_the_settings():
    plan = FULL_PLANS["digits"]
    assert tuple(plan.to_settings().values()) == dataclasses.astuple(plan)


def test_legacy_directory_resumes_with_only_the_missing_trials(legacy_directory, trained_seeds):
    result = reproduce("digits", legacy_directory, quick=True, seeds=2)
    assert trained_seeds == [1] * 10
    expected_columns = ["noise", "seed", "variant", *LEGACY_METRICS]
    assert result.trials.columns.tolist() == expected_columns
    assert (legacy_directory / "trials.csv").read_text().splitlines()[0].split(",") == expected_columns
    assert "qstrong selected σ = 0.25, 0.125; κ = 0.3, β = -1; σ = 0.5, 0.25." in result.text
    settings = json.loads((legacy_directory / "settings.json").read_text())
    assert settings.items() >= (LEGACY_SETTINGS | {"seeds": 2}).items()


def test_other_settings_are_rejected_with_the_python_parameter_names(legacy_directory):
    with pytest.raises(OutputConflictError, match=r"Choose another out=, .* force=True"):
        reproduce("digits", legacy_directory, quick=True, epochs=2)


def test_corrupt_trial_file_is_named(legacy_directory):
    (legacy_directory / "trials" / "CE-0.0-all-0.json").write_text("[{")
    with pytest.raises(InvalidDataError, match=r"CE-0\.0-all-0\.json is corrupt"):
        reproduce("digits", legacy_directory, quick=True)


def test_invalid_arguments_write_no_files(tmp_path):
    with pytest.raises(InvalidParameterError, match=r"data='points\.csv' does not apply"):
        reproduce("manifolds", tmp_path, data="points.csv")
    assert not any(tmp_path.iterdir())
