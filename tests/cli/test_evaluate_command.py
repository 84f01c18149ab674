from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.usefixtures("repeatable_noise")


def test_evaluation_appears_in_the_run_report_and_its_files_match_the_output(qstrong, table, monkeypatch):
    monkeypatch.setattr("qstrong.dimension.denoiser._STEPS", 100)
    corruption_flags = ("--input-noise", 0.05, "--outliers", 0.01)
    result = qstrong("run", table, "--target", "kind", "--epochs", 25, "--n", 500, "--evaluate", *corruption_flags)
    assert "Student's t noise of scale 0.05" in result.out and "No attack succeeded" in result.out
    report = Path("runs/table/report.html").read_text()
    assert "The intrinsic dimension is about" in report
    assert "Accuracy under PGD-20" in report and "Drift of the logits" in report and "<script" not in report

    result = qstrong("evaluate", "runs/table/model", table, "--rows", 30, "--radii", 0.5, "--out", "results")
    attacks = pd.read_csv("results/attacks.csv")
    assert attacks["radius"].tolist() == [0, 0.5]
    expected_fields = ["0.5", *(f"{accuracy:.1%}" for accuracy in attacks.iloc[1, 1:])]
    assert expected_fields in map(str.split, result.out.splitlines())
    assert "depolarising" in Path("results/evaluation.html").read_text()
    assert qstrong("evaluate", "runs/table/model", table, "--trial", "device").status == 0
    assert {path.name for path in Path("runs/table-evaluation").glob("*.csv")} == {
        "device-noise.csv",
        "device-certified.csv",
        "drift.csv",
    }

    pd.read_csv(table).drop(columns="kind").to_csv("unlabeled.csv", index=False)
    result = qstrong("evaluate", "runs/table/model", "unlabeled.csv")
    assert result.status == 2 and "a label for every row" in result.err
    assert qstrong("evaluate", "runs/table/model", table, "--trial", "device", "--out", "results").status == 0
    assert {path.name for path in Path("results").iterdir()} == {
        "evaluation.html",
        "device-noise.csv",
        "device-certified.csv",
        "drift.csv",
    }
