"""Calibration: choosing the noise levels, thresholds and gate from noise samples of validation inputs.

Every schedule gives valid certificates, so this choice affects only the certified accuracy.

`procedure` is the entry point. It counts the samples under each candidate gate (`gates`), estimates class probabilities
from the counts (`probits`), converts those to radii (`forecast`), and maximizes the `objective` (`search`).
"""

from qstrong.smoothing.calibration.objective import CalibrationTarget, ClassWeight
from qstrong.smoothing.calibration.procedure import choose_schedule
from qstrong.smoothing.calibration.result import Calibration

__all__ = ["Calibration", "CalibrationTarget", "ClassWeight", "choose_schedule"]
