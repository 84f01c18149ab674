"""`qstrong certify package.module:factory`: certifying a model that qstrong did not train."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from qstrong.config import BackendName, Precision
from qstrong.data import Dataset
from qstrong.data.loading import load_tensor_inputs
from qstrong.exceptions import InvalidDataError, InvalidParameterError, UnsupportedModelError
from qstrong.models import DenoisedClassifier
from qstrong.smoothing import Certificates, Smoothed
from qstrong.smoothing.classifier import certify_source
from qstrong.smoothing.jobs.certificate_file import OutputFile
from qstrong.smoothing.jobs.job import JobResult
from qstrong.smoothing.jobs.options import CertificationOptions
from qstrong.smoothing.jobs.sources import RowSource, create_indexed_source, is_dataset, open_source
from qstrong.workflows.certification import CsvPrinter, RowSelection
from qstrong.workflows.outputs.formats import is_certificate_log
from qstrong.workflows.outputs.policy import OverwritePolicy
from qstrong.workflows.user_code import call_factory, is_factory_reference
from qstrong.workflows.weights import load_weights


@dataclass(frozen=True)
class UserModelConfig:
    """The factory, weights and denoiser of a base classifier, and the arguments of `Smoothed`."""

    factory: str
    weights_path: Path | None
    sigma: float | None
    denoiser: str | None
    precision: Precision | None
    backend: BackendName | None
    calibration_data: str | None
    batch_size: int | None
    device: str | None


def build_smoothed(config: UserModelConfig) -> tuple[Smoothed, list[str]]:
    """Return the smoothed classifier, and notes for the user."""
    if config.sigma is None:
        raise InvalidParameterError(f"{config.factory} needs --sigma, the noise level in the units of the data.")
    if (config.precision == "int8") != (config.calibration_data is not None):
        raise InvalidParameterError(
            "--precision int8 and --calibration-data need each other. The int8 scales are measured on that data, such "
            "as training rows."
        )
    if config.precision == "int8" and config.backend not in (None, "auto"):
        raise InvalidParameterError("--precision int8 has its own backend. Omit --backend.")
    model, notes = call_factory(config.factory), []
    if config.weights_path is not None:
        if not isinstance(model, nn.Module):
            raise UnsupportedModelError(
                f"--weights needs a torch module, but {config.factory} returned a {type(model).__name__}."
            )
        load_weights(model, config.weights_path)
    elif isinstance(model, nn.Module):
        notes.append(f"Without --weights, the model has the weights with which {config.factory} returned it.")
    if (denoiser := config.denoiser) is not None:
        model = DenoisedClassifier(model, call_factory(denoiser) if is_factory_reference(denoiser) else denoiser)
    smoothed = Smoothed(
        model,
        config.sigma,
        precision="float32" if config.precision in (None, "int8") else config.precision,
        backend=config.backend or "auto",
        device=config.device,
        batch_size=config.batch_size,
    )
    return smoothed, notes


def quantize_smoothed(smoothed: Smoothed, calibration_data: str) -> Smoothed:
    """Return `smoothed` in int8, with scales from `calibration_data`, or from its training split if it has one."""
    source, _ = load_rows(calibration_data, RowSelection(), use_training_split=True)
    return smoothed.quantize(source)


def load_rows(data: str, selection: RowSelection, use_training_split: bool = False) -> tuple[RowSource, list[str]]:
    """Return the selected rows of a data source or of the `Dataset` that a factory returns, and notes for the user."""
    if is_factory_reference(data):
        if not is_dataset(dataset := call_factory(data)):
            raise InvalidDataError(
                f"{data} must return a PyTorch Dataset or DataLoader, not a {type(dataset).__name__}."
            )
        source, notes = open_source(dataset, is_collective=True), []
    else:
        dataset, has_unit_pixels = load_tensor_inputs(data, use_training_split)
        units = "pixels in [0, 1]" if has_unit_pixels else Certificates.units
        read_example = functools.partial(_read_example, dataset)
        source = create_indexed_source(read_example, range(len(dataset)), dataset.rows.tolist(), units)
        notes = list(dataset.notes)
    return source.select_rows(selection.to_slice()), notes


def certify_rows(
    smoothed: Smoothed,
    source: RowSource,
    options: CertificationOptions,
    output_path: Path | None,
    policy: OverwritePolicy,
) -> JobResult:
    """Certify `source`, and write to `output_path` or as CSV to standard output. Every rank must call this."""
    if output_path is None:
        return certify_source(smoothed, source, options, None, CsvPrinter().print_table)
    check_path = functools.partial(policy.check_file, is_command_output=is_certificate_log)
    return certify_source(smoothed, source, options, OutputFile(output_path, policy.force, check_path), None)


def _read_example(dataset: Dataset, index: int) -> tuple[torch.Tensor, object]:
    return torch.from_numpy(np.array(dataset.x[index])), None if dataset.y is None else dataset.y[index]
