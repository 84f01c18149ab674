"""Tests of the paper's claims. Each compares the 95% confidence interval of a statistic with a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd
from scipy.stats import t as student_t

from qstrong.reproduction import columns
from qstrong.reproduction.plan import CE, DYN_SMOOTH, DYNCLIP, HUBER, PRINTED_HUBER

_RADIUS_NAMES = {columns.UNCERTIFIED_RADIUS: "the paper's formula", columns.CERTIFIED_RADIUS: "the certified radius"}
_SMALL_GAP_COLUMNS = {
    columns.UNCERTIFIED_RADIUS: columns.SMALL_GAP_UNCERTIFIED_RADIUS,
    columns.CERTIFIED_RADIUS: columns.SMALL_GAP_CERTIFIED_RADIUS,
}
# Our thresholds for the paper's qualitative claims of negligible overhead and of convergence to a stationary point.
_MAX_STEP_TIME_RATIO = 1.1
_MAX_GRADIENT_NORM_RATIO = 2.0


@dataclass(frozen=True)
class _Claim:
    """The claim that the mean of `values`, indexed by noise rate and seed, is above or below `threshold`."""

    statement: str
    statistic_name: str
    values: pd.Series
    direction: Literal["above", "below"] = "above"
    threshold: float = 0.0


def evaluate_claims(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the outcomes. Variants are paired by noise rate η and seed, and averaged over η as in the paper."""
    return pd.DataFrame(
        [(claim.statement, claim.statistic_name, *_test_claim(claim)) for claim in _build_claims(trials)],
        columns=["claim", "statistic", "mean (95% interval)", "outcome"],
    )


def _build_claims(trials: pd.DataFrame) -> Iterator[_Claim]:
    results = {variant: group.set_index(["noise", "seed"]) for variant, group in trials.groupby("variant")}

    def compute_difference(column: str, variant: str, baseline: str) -> pd.Series:
        return results[variant][column] - results[baseline][column]

    for baseline, variant in ((CE, HUBER), (CE, PRINTED_HUBER), (HUBER, DYNCLIP), (DYNCLIP, DYN_SMOOTH)):
        for column, name in _RADIUS_NAMES.items():
            yield _Claim(f"{baseline} < {variant}", f"gain in {name}", compute_difference(column, variant, baseline))
    accuracy_gain = 100 * compute_difference(columns.ACCURACY, DYNCLIP, CE)
    yield _Claim(
        "DynClip keeps accuracy under label noise",
        "percentage points over CE, η > 0",
        accuracy_gain[accuracy_gain.index.get_level_values("noise") > 0],
    )
    for column, name in _RADIUS_NAMES.items():
        yield _Claim(
            "Adaptive σ helps small-gap inputs",
            f"gain in {name}, smallest third of gaps",
            compute_difference(_SMALL_GAP_COLUMNS[column], DYN_SMOOTH, DYNCLIP),
        )
    yield _Claim(
        "Clipped training converges",
        f"final gradient norm / Huber's, below {_MAX_GRADIENT_NORM_RATIO:g}",
        results[DYNCLIP][columns.GRADIENT_NORM] / results[HUBER][columns.GRADIENT_NORM],
        "below",
        _MAX_GRADIENT_NORM_RATIO,
    )
    yield _Claim(
        "A smaller generalization gap",
        "CE's gap in Huber loss minus DynClip's",
        compute_difference(columns.GENERALIZATION_GAP, CE, DYNCLIP),
    )
    yield _Claim(
        "Negligible overhead",
        f"clipped / unclipped step time, below {_MAX_STEP_TIME_RATIO:g}",
        results[DYNCLIP][columns.STEP_TIME_RATIO],
        "below",
        _MAX_STEP_TIME_RATIO,
    )
    yield _Claim(
        "Drift decreases with the gap",
        "rank correlation, below 0",
        results[DYNCLIP][columns.DRIFT_CORRELATION],
        "below",
    )


def _test_claim(claim: _Claim) -> tuple[str, str]:
    """Return the formatted mean with its t interval, and "holds", "does not hold" or "inconclusive"."""
    # Trials with the same seed have the same split and initial weights, so only seeds are independent replicates.
    seed_means = claim.values.groupby("seed").mean().dropna()
    mean = seed_means.mean()
    if len(seed_means) < 2:
        return f"{mean:.3f}", "inconclusive"
    margin = student_t.ppf(0.975, len(seed_means) - 1) * seed_means.sem()
    interval = f"{mean:.3f} ({mean - margin:.3f} to {mean + margin:.3f})"
    outcome = "holds" if (mean > claim.threshold) == (claim.direction == "above") else "does not hold"
    return interval, outcome if abs(mean - claim.threshold) > margin else "inconclusive"
