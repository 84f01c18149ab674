"""The names and formats of `qstrong report`."""

from pathlib import Path

import pytest

HEADER = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n"
LOGS = ("logs/low/test/log.tsv", "logs/high/test/log.tsv")


@pytest.fixture(autouse=True)
def _write_logs(qstrong):
    for path, rows in zip(LOGS, ["0 1 1 0.25 1 9|1 2 2 0.75 1 9|", "0 1 -1 0.0 0 9|1 2 2 1.5 1 9|"], strict=True):
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(HEADER + rows.replace(" ", "\t").replace("|", "\n"))


def test_default_names_are_the_shortest_that_differ(qstrong):
    assert qstrong("report", *LOGS).out.split()[1:3] == ["low/test/log.tsv", "high/test/log.tsv"]
    assert qstrong("report", LOGS[0]).out.split()[1] == "log.tsv"


@pytest.mark.parametrize("names", [["--names", "a, b"], ["--names", "a", "--names", "b"]])
def test_markdown_table_has_names_best_values_and_average_radii(qstrong, names):
    options = ("--radii", "0,0.5,1,2", "--format", "markdown", "--no-intervals", "--out", "page.html")
    assert qstrong("report", *LOGS, *names, *options).out.splitlines()[:4] == [
        "| run | r = 0 | r = 0.5 | r = 1 | r = 2 | average radius |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
        "| a | **100.0** | **50.0** | 0.0 | 0.0 | 0.5 |",
        "| b | 50.0 | **50.0** | **50.0** | 0.0 | **0.75** |",
    ]
    assert "*100.0 (15.8 to 100.0)" in Path("page.html").read_text()


def test_latex_table_has_confidence_intervals(qstrong):
    # With 2 of 2 inputs correct, the lower bound is √0.025.
    lines = qstrong("report", *LOGS, "--names", "a,b", "--radii", 0, "--format", "latex").out.splitlines()
    assert lines[4].startswith(r"a & \textbf{100.0} (15.8 to 100.0) & 0.5 (0 to 3.67)")


@pytest.mark.parametrize("names", ["a", "a,b,c", "a,a", "a,"])
def test_names_must_match_the_paths(qstrong, names):
    result = qstrong("report", *LOGS, "--names", names)
    assert result.status == 2 and "each of the 2 path(s)" in result.err
