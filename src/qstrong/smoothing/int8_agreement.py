"""The check that an int8 classifier keeps the predictions of the float32 one, overall and for each class."""

import logging

from scipy.special import bdtrc
from torch import Tensor

from qstrong.exceptions import UnsupportedModelError

logger = logging.getLogger(__name__)

_WARNING_AGREEMENT = 0.9
_SIGNIFICANCE_LEVEL = 0.01
# The mismatch rate under the null hypothesis is that of the other classes, within these limits.
_MIN_NULL_RATE, _MAX_NULL_RATE = 0.02, 0.25


def check_agreement(actual: Tensor, expected: Tensor, is_stable: Tensor, sigma: float) -> None:
    """Raise if the int8 classes `actual` differ from the float32 classes `expected` overall or for one class.

    That needs a mismatch on at least half of the stable samples, and more than sampling error explains. `is_stable`
    excludes near-ties: it marks the samples whose float32 class is the same with new noise.
    """
    is_mismatch = actual != expected
    groups = {"": is_stable}
    groups |= {f" of class {index}": is_stable & (expected == index) for index in expected[is_stable].unique().tolist()}
    for description, is_member in groups.items():
        sample_count, mismatch_count = int(is_member.sum()), int(is_mismatch[is_member].sum())
        if mismatch_count == 0 or 2 * mismatch_count < sample_count:
            continue
        other_mismatches = is_mismatch[is_stable & ~is_member].float()
        other_rate = float(other_mismatches.mean()) if len(other_mismatches) else _MAX_NULL_RATE
        p_value = bdtrc(mismatch_count - 1, sample_count, min(max(other_rate, _MIN_NULL_RATE), _MAX_NULL_RATE))
        if p_value < _SIGNIFICANCE_LEVEL / len(groups):
            raise UnsupportedModelError(
                f"At σ = {sigma:g}, int8 changes the float32 prediction on {mismatch_count} of {sample_count} "
                f"calibration samples{description}. The 256 values of an activation are too coarse for its range. "
                "Remove outliers from the calibration data, give the features similar scales, or use float32."
            )
    agreement = 1 - float(is_mismatch.float().mean())
    logger.log(
        logging.INFO if agreement >= _WARNING_AGREEMENT else logging.WARNING,
        "At σ = %g, the int8 classifier predicts as the float32 one on %.0f%% of the calibration samples.",
        sigma,
        100 * agreement,
    )
