"""Certified accuracy on modeled quantum devices, by error probability and by number of shots."""

import numpy as np
import pandas as pd

from qstrong.estimators.inference import replace_device_noise
from qstrong.evaluation.context import EvaluationContext
from qstrong.quantum import DeviceNoise
from qstrong.smoothing.certified_accuracy import compute_certified_accuracy
from qstrong.utils.progress import track_progress

_ERROR_PROBABILITIES = (0.01, 0.03, 0.1)
_SHOT_COUNTS = (1_000, 300, 100, 30, 10, 3, 1)
# The loss of certified accuracy, averaged over the radii, that a number of shots may cause.
MAX_SHOT_ACCURACY_LOSS = 0.01


def certify_on_devices(
    context: EvaluationContext, radii: tuple[float, ...], n: int, progress: bool | None
) -> pd.DataFrame:
    """Return the certified accuracy at each of the certifiable `radii` on each device, starting without noise.

    The schedule is not calibrated again. `error_probability` applies to both channels and to the readout.
    """
    settings = [(p, None) for p in (0.0, *_ERROR_PROBABILITIES)] + [(0.0, count) for count in _SHOT_COUNTS]
    records = []
    with track_progress("Certifying on devices", len(settings), progress) as advance:
        for p, shot_count in settings:
            smoothed = replace_device_noise(context.smoothed, DeviceNoise(p, p, p, shot_count))
            certificates = smoothed.certify(context.inputs, n, radii=radii, progress=False)
            accuracies = compute_certified_accuracy(certificates.radius, certificates.correct(context.labels), radii)
            records += [(p, shot_count, *pair) for pair in zip(radii, accuracies, strict=True)]
            advance(1)
    return pd.DataFrame(records, columns=["error_probability", "shots", "radius", "certified"]).astype(
        {"shots": "Int64"}
    )


def find_min_shot_count(table: pd.DataFrame) -> int | None:
    """Return the fewest shots in `table` that, like every larger count, lose at most `MAX_SHOT_ACCURACY_LOSS`."""
    ideal_accuracy = table["certified"][table["shots"].isna() & (table["error_probability"] == 0)].mean()
    accuracies = table.groupby("shots")["certified"].mean().sort_index(ascending=False)
    is_sufficient = np.logical_and.accumulate(ideal_accuracy - accuracies.to_numpy() <= MAX_SHOT_ACCURACY_LOSS + 1e-9)
    return int(accuracies.index[is_sufficient][-1]) if is_sufficient.any() else None
