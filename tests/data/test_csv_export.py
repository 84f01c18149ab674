import io

import pandas as pd

from qstrong.data import format_csv


def test_format_csv_escapes_formulas_but_not_negative_numbers():
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+A1", "a\r=1", "-1.5", -3, "-", None]
    frame = pd.DataFrame({"=name": cells, "kind": pd.Categorical(["=x"] * 9), "radius": -0.5}, index=[0] * 9)
    parsed = pd.read_csv(io.StringIO(format_csv(frame), newline=""), dtype=str, keep_default_na=False)
    assert parsed["'=name"].tolist() == ["'=1+1", "' @SUM(A1)", "'-2+3", "'+A1", "a\n=1", "-1.5", "-3", "-", ""]
    assert format_csv(frame[:1], header=False) == "'=1+1,'=x,-0.5\n"
    assert frame["=name"].iloc[0] == "=1+1"
