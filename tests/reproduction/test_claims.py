import numpy as np
import pandas as pd

from qstrong.reproduction import columns, plan
from qstrong.reproduction.claims import evaluate_claims

METRICS = [
    columns.ACCURACY,
    columns.UNCERTIFIED_RADIUS,
    columns.CERTIFIED_RADIUS,
    columns.SMALL_GAP_UNCERTIFIED_RADIUS,
    columns.SMALL_GAP_CERTIFIED_RADIUS,
    columns.GENERALIZATION_GAP,
    columns.GRADIENT_NORM,
    columns.STEP_TIME_RATIO,
    columns.DRIFT_CORRELATION,
]


def test_outcomes_follow_from_the_confidence_intervals():
    index = pd.MultiIndex.from_product([plan.VARIANTS, [0, 0.2, 0.4], range(3)], names=["variant", "noise", "seed"])
    values = np.random.default_rng(0).normal(1, 0.01, (len(index), len(METRICS)))
    trials = pd.DataFrame(values, index, METRICS).reset_index()
    trials[columns.CERTIFIED_RADIUS] += 0.2 * (trials["variant"] == plan.HUBER)
    outcomes = evaluate_claims(trials).set_index(["claim", "statistic"])["outcome"]
    assert outcomes["CE < Huber", "gain in the certified radius"] == "holds"
    assert outcomes["Huber < DynClip", "gain in the certified radius"] == "does not hold"
    assert outcomes["CE < Huber", "gain in the paper's formula"] == "inconclusive"
    assert outcomes["Negligible overhead"].item() == "holds"
    assert outcomes["Drift decreases with the gap"].item() == "does not hold"
