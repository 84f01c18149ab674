import json
from pathlib import Path

import pandas as pd
import pytest

from qstrong.reproduction import job, metrics, plan

pytestmark = pytest.mark.usefixtures("repeatable_noise")

SMALL_EXPERIMENT_FLAGS = ("--quick", "--rows", 200, "--epochs", 3, "--test-rows", 12, "--backbone", "mlp")


def test_interrupted_experiment_resumes_and_other_settings_are_rejected(qstrong, monkeypatch):
    trained_variants = []

    def fail_on_fourth_trial(classifier, variant, *args):
        trained_variants.append(variant)
        if len(trained_variants) == 4:
            raise OSError("simulated failure")
        return metrics.compute_metrics(classifier, variant, *args)

    monkeypatch.setattr(job, "compute_metrics", fail_on_fourth_trial)
    command = ("reproduce", "digits", *SMALL_EXPERIMENT_FLAGS, "--out", "out")
    assert qstrong(*command).status == 2
    result = qstrong(*command)
    assert len(trained_variants) == 2 * 5 + 1
    assert "seeds 1 (in full: 3)" in result.out and "94.2 / 0.411" in result.out and "no guarantee" in result.out
    assert "inconclusive" in result.out and "holds" not in result.out
    trials = pd.read_csv("out/trials.csv")
    assert trials["variant"].tolist() == 2 * list(plan.VARIANTS) and trials["torch_version"].notna().all()
    assert json.loads(Path("out/settings.json").read_text())["epochs"] == 3
    assert "Dyn+Smooth" in Path("out/report.html").read_text()
    result = qstrong(*command, "--epochs", 4)
    assert result.status == 2 and "Choose another --out" in result.err


def test_manifolds_have_one_estimate_per_dimension_and_outlier_rate(qstrong, monkeypatch):
    monkeypatch.setattr("qstrong.dimension.denoiser._STEPS", 20)
    assert "Two classes on spheres" in qstrong("reproduce", "manifolds", *SMALL_EXPERIMENT_FLAGS).out
    trials = pd.read_csv("runs/reproduce-manifolds-quick/trials.csv")
    assert trials.groupby(["dimension", "noise"])["estimated_dimension"].count().tolist() == [1] * 4
