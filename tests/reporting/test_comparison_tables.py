"""The estimates and markup of a comparison, checked against SciPy, a Markdown parser and pdfLaTeX."""

import shutil
import string
import subprocess

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

from qstrong.reporting import AccuracyCurve, format_comparison_tables
from qstrong.reporting.comparison_tables import build_summary_table
from qstrong.reporting.curve_statistics import estimate_accuracy, estimate_average_radius
from qstrong.utils.markup import escape_latex

RADII = np.array([0.1, 0.4, 0.4, 0.9, 1.3, 2.0, 0.7])
IS_CORRECT = np.array([True] * 5 + [False] * 2)


def build_curve(name="run", radius=RADII, **fields):
    return AccuracyCurve(name, radius, IS_CORRECT, **fields)


@pytest.mark.parametrize(("is_correct", "success_count"), [(IS_CORRECT, 4), (RADII < 0, 0), (RADII > 0, 6)])
def test_intervals_match_scipy(is_correct, success_count):
    curve = AccuracyCurve("run", RADII, is_correct)
    assert estimate_accuracy(curve, 0.4).interval == pytest.approx(stats.binomtest(success_count, 7).proportion_ci())
    if is_correct.any():
        lower, upper = stats.ttest_1samp(RADII * is_correct, 0).confidence_interval()
        assert estimate_average_radius(curve).interval == pytest.approx((max(lower, 0), upper))


def test_weighted_intervals_cover_the_population_values():
    # A stratum with uniform radii is 90% of the population, but only 40 of 440 inputs. The other has radius 0.
    rng, weights = np.random.default_rng(0), np.repeat([0.9 / 40, 0.1 / 400], [40, 400])
    coverage = []
    for _ in range(300):
        curve = AccuracyCurve("run", np.r_[rng.random(40), np.zeros(400)], np.ones(440, bool), weights=weights)
        estimates = estimate_accuracy(curve, 0.5), estimate_average_radius(curve)
        coverage.append([interval[0] < 0.45 < interval[1] for _, interval in estimates])
    assert all(0.9 < fraction < 0.995 for fraction in np.mean(coverage, 0))


def test_unknown_values_are_named_and_never_best():
    curves = [build_curve("early", 2 * RADII, target_radii=(0, 3), max_radius=2.9), build_curve("full")]
    assert build_summary_table(curves, [0, 0.5, 3], has_intervals=False).to_numpy().tolist() == [
        ["0", "*71.4", "*71.4"],
        ["0.5", "not sampled", "*28.6"],
        ["3", "not certifiable", "0.0"],
        ["average radius", "stopped early", "*0.442"],  # 3.1 / 7 is 0.4429.
    ]


def test_runs_in_different_units_have_no_best():
    text = format_comparison_tables([build_curve(units="kg"), build_curve(units="lb")], [0], "markdown", True)
    assert "**" not in text and "units differ" in text


@given(st.text(string.punctuation + "ab1 \nσ", min_size=1).filter(str.strip))
@example("<b>*a*</b> | `c` [d](e) &amp; ~~f~~ \\| ![g](h)\n# i")
def test_name_is_plain_text_in_markdown(name):
    markdown = format_comparison_tables([build_curve(name)], [0], "markdown", False)
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    children = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for group in children for child in group} == {"text"}
    texts, expected = ["".join(child.content for child in group) for group in children], " ".join(name.split())
    assert texts[3:6] == [expected, "71.4", "0.442"]
    assert " ".join(texts[-1].split()).startswith(f"Run {expected}")


def test_latex_special_characters_are_escaped():
    assert escape_latex("\\input{a}\n50% & $σ_1$ -- [b]") == (
        r"\textbackslash{}input\{a\} 50\% \& \$$\sigma$\_1\$ -{}- {[}b]"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_latex_table_compiles_with_any_name(tmp_path):
    names = ["[1]", "*", string.punctuation, "a\n\\undefined", "αβγδεζηθικλμνξπρστυφχψω ΓΔΘΛΞΠΣΥΦΨΩ ℓ₂ ≤ −1 é"]
    table = format_comparison_tables([build_curve(name) for name in names], [0, 1], "latex", True)
    # These rules substitute for booktabs, which a minimal installation lacks.
    rules = "".join(rf"\let\{name}rule\hline" for name in ("top", "mid", "bottom"))
    (tmp_path / "table.tex").write_text(
        rf"\documentclass{{article}}{rules}\begin{{document}}{table}" + "\n\\end{document}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert result.returncode == 0, result.stdout[-1_000:]
