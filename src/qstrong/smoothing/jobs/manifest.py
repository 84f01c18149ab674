"""Identifying a job, so that one file never mixes the certificates of different classifiers or settings.

Parameters, buffers and an estimator's attributes are compared exactly. Code cannot be, nor can the weights that a
function holds, so the model's outputs on fixed noise samples are compared too, up to other hardware's rounding.
"""

import hashlib
import json
import pickle
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
lazy import joblib

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.certificates import Certificates
from qstrong.smoothing.device_policy import get_rounding_tolerance
from qstrong.smoothing.estimator_adapter import EstimatorAdapter
from qstrong.smoothing.fingerprint import draw_probe_noise, hash_mask, hash_tensors
from qstrong.smoothing.jobs.journal import Manifest
from qstrong.smoothing.jobs.sources import Row
from qstrong.smoothing.model_state import Model, iter_state_tensors
from qstrong.smoothing.model_validation import ScoreComparator
from qstrong.smoothing.outputs import Scores
from qstrong.smoothing.prepared_model import PreparedModel
from qstrong.utils.messages import format_option

# A level's probe has about this many scores, within the limits on its sample count.
_PROBE_SCORE_COUNT = 2_048
_MIN_PROBE_SIZE, _MAX_PROBE_SIZE = 8, 128
_HASHED_SETTINGS = {
    "weights": "another model",
    "scales": "other int8 scales, from other calibration data",
    "mask": "another mask",
    "seed": "another seed",
    "classes": "other classes",
    "first_input": "other data, or a transform or an order that is random",
}


def build_manifest(model: PreparedModel, first_row: Row, template: Certificates, seed: int | None) -> Manifest:
    """Describe the job of `model`, whose certificates have the settings of `template`."""
    options = model.options
    backend_names = [model.get_backend(sigma).name for sigma in template.schedule.levels]
    settings = {
        "n": int(template.sampling.n),
        "alpha": float(template.sampling.alpha),
        "radii": template.radii,
        "schedule": asdict(template.schedule),
        "precision": options.precision,
        "backend": "auto" if options.allows_fallback else backend_names,
        "pass_sigma": options.pass_sigma,
        "units": template.units,
        "device_noise": template.device_noise,
        "weights": _hash_model(model.device_model),
        "scales": hash_json(options.scales and [*options.scales.ranges.items()]),
        "mask": hash_mask(options.mask),
        "seed": hash_json(None if seed is None else int(seed)),
        "classes": hash_json(list(map(str, template.classes))),
        "first_input": first_row.compute_input_hash(),
    }
    level_scores = [_compute_probe_scores(model, first_row.inputs, sigma) for sigma in template.schedule.levels]
    probe_scores = [values.tolist() for values in Scores.concatenate_rows(level_scores)]
    tolerance = get_rounding_tolerance(model.reader.dtype, model.device)
    return Manifest(json.loads(json.dumps(settings)), probe_scores, tolerance)


def describe_difference(stored: Manifest, current: Manifest) -> str | None:
    """Return what the job `stored` has in place of that of `current`, or None if they are the same job."""
    for name, value in current.settings.items():
        if (stored_value := stored.settings.get(name)) != value:
            return _HASHED_SETTINGS.get(name, f"{name} = {stored_value}, not {value}")
    stored_scores, current_scores = (
        Scores(*(torch.tensor(values, dtype=torch.float64) for values in manifest.probe_scores))
        for manifest in (stored, current)
    )
    tolerance = max(stored.tolerance, current.tolerance)
    is_close = ScoreComparator(stored_scores).are_close(current_scores, stored_scores, tolerance)
    return None if is_close else _HASHED_SETTINGS["weights"]


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:15]


def _hash_model(model: Model) -> str:
    if not isinstance(model, EstimatorAdapter):
        return hash_tensors(iter_state_tensors(model))
    try:
        return joblib.hash(model.estimator)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UnsupportedModelError(
            f"{format_option('output_path')} needs a picklable estimator, to identify it on resuming: {error}"
        ) from error


def _compute_probe_scores(model: PreparedModel, center: Tensor, sigma: float) -> Scores:
    """Return the scores of the level `sigma` on noise samples of `center` that are the same on every device."""
    sample_count = min(max(_PROBE_SCORE_COUNT // model.class_count, _MIN_PROBE_SIZE), _MAX_PROBE_SIZE)
    noise = draw_probe_noise(sample_count, model.input_shape, sigma).to(model.device)
    samples = center.float().to(model.device) + noise * model.perturbation_mask
    model.activate_level(sigma, samples[:1])
    backend = model.get_backend(sigma)
    reader = backend.adapt_reader(model.reader)

    def compute_scores() -> Scores:
        batches = model.batch_sizer.split_samples(samples)
        return Scores.concatenate_rows(
            [reader.read_scores(backend.run_full_precision(batch.clone()), len(batch)) for batch in batches]
        )

    return model.batch_sizer.retry_on_oom(compute_scores)
