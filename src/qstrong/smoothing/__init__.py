"""Certified ℓ₂ radii by randomized smoothing, for any PyTorch classifier. docs/guarantee.md has the proof.

`classifier.Smoothed` is the entry point. `certification` joins two halves that exchange only class counts:

- Statistics, without PyTorch. `sequential` is the certification procedure. It uses `selection` (the selection sample),
  `alpha_spending` (the interim analyses), `bounds` (Clopper-Pearson bounds) and `futility` (futility stopping).
- Sampling. `prepared_model` validates the base classifier and selects one of the `backends`, and `sampler` runs it on
  samples from `noise`. `device_policy` holds every decision that depends on the device type.

`calibration` chooses a `schedule` beforehand, and has no part in the validity of a certificate. `jobs` streams a
dataset to a resumable file.
"""

lazy from qstrong.smoothing.backbone_head import BackboneHeadModel
lazy from qstrong.smoothing.calibration import Calibration
lazy from qstrong.smoothing.certificates import Certificates
lazy from qstrong.smoothing.classifier import Smoothed
lazy from qstrong.smoothing.int8_scales import Int8Scales
lazy from qstrong.smoothing.schedule import GapSchedule
lazy from qstrong.smoothing.target_radii import build_radius_grid

__all__ = [
    "BackboneHeadModel",
    "Calibration",
    "Certificates",
    "GapSchedule",
    "Int8Scales",
    "Smoothed",
    "build_radius_grid",
]
