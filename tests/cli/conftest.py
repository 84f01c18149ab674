import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from qstrong.cli import main

# A spreadsheet formula and an HTML script, which every output must escape.
CLASS_NAMES = ["=cmd|'/c calc'!A1", "<script>document.title='run'</script>", "plain"]


@pytest.fixture
def qstrong(monkeypatch, capsys, tmp_path):
    """Run the command line in a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["qstrong", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=captured.out, err=captured.err)

    return run_command


@pytest.fixture
def table(tmp_path):
    """Three classes separable by `mass`, with an ID, a categorical column, missing values and a label error (row 4)."""
    rng, y = np.random.default_rng(0), np.arange(150) % 3
    frame = pd.DataFrame(
        {
            "id": np.arange(150),
            "mass": (3_000 + 1_000 * y + rng.normal(0, 100, 150)).round(),
            "<b>$length": np.where(np.arange(150) % 20, rng.normal(40, 5, 150).round(1), np.nan),
            "site": rng.choice(["north", "south"], 150),
            "kind": np.array(CLASS_NAMES)[y],
        }
    )
    frame.loc[4, "kind"] = "plain"
    frame.to_csv(tmp_path / "table.csv", index=False)
    return "table.csv"
