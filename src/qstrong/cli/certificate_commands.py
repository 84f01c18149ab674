"""The commands that write certificates and compare them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qstrong.cli import options
from qstrong.cli.logging_config import log_notes
from qstrong.config import BackendName, Precision, SamplingConfig
from qstrong.exceptions import InvalidParameterError
from qstrong.utils.markup import TableFormat
from qstrong.workflows.outputs import formats
from qstrong.workflows.outputs.policy import OverwritePolicy
from qstrong.workflows.user_code import is_factory_reference
lazy from qstrong.estimators import load
lazy from qstrong.reporting import format_comparison_tables
lazy from qstrong.smoothing.jobs.options import CertificationOptions
lazy from qstrong.utils import distributed
lazy from qstrong.workflows import user_model
lazy from qstrong.workflows.certification import RowSelection, write_certificates
lazy from qstrong.workflows.comparison import compare_runs
lazy from qstrong.workflows.result_tables import describe_unknown_labels, load_model_inputs

_USER_MODEL_PANEL = "Your own model"


def certify(
    model: Annotated[
        str, Argument(help="A directory that train or run wrote, or package.module:factory, which returns your model.")
    ],
    data: Annotated[
        str, Argument(help="As for run. For your own model, also package.module:factory, which returns a Dataset.")
    ],
    output_path: Annotated[
        Path | None,
        Option(
            "--out",
            help="Write rows to this CSV file as they finish. Repeat the command to resume. For your own model, a "
            ".tsv file has the columns of Cohen et al.'s logs.",
        ),
    ] = None,
    # torchrun parses --n as one of its own options, even after the command, so -n is needed.
    n: Annotated[
        int, Option("--n", "-n", help=options.SAMPLE_COUNT_HELP, rich_help_panel=options.CERTIFICATION_PANEL)
    ] = SamplingConfig.n,
    alpha: options.Alpha = SamplingConfig.alpha,
    radii: options.Radii = None,
    seed: Annotated[
        int | None,
        Option(
            min=0,
            help="Random seed for the noise samples. An attacker must not know it.",
            rich_help_panel=options.CERTIFICATION_PANEL,
        ),
    ] = None,
    skip: Annotated[int, Option(min=1, metavar="K", help="Certify only the rows 0, K, 2K and so on.")] = 1,
    max_position: Annotated[
        int | None, Option("--max", min=1, metavar="N", help="Stop before row N. Skipped rows count too.")
    ] = None,
    weights_path: Annotated[
        Path | None,
        Option(
            "--weights", help="A state dict, from torch.save or as .safetensors.", rich_help_panel=_USER_MODEL_PANEL
        ),
    ] = None,
    sigma: Annotated[
        float | None, Option(help="The noise level, in the units of the data.", rich_help_panel=_USER_MODEL_PANEL)
    ] = None,
    denoiser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Denoise each noise sample first, for a model that never saw noise: a Diffusers model's Hugging Face "
            "name or directory, or package.module:factory.",
            rich_help_panel=_USER_MODEL_PANEL,
        ),
    ] = None,
    precision: Annotated[
        Precision | None,
        Option(help="The type in which the model runs.", show_default="float32", rich_help_panel=_USER_MODEL_PANEL),
    ] = None,
    calibration_data: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="For --precision int8: other rows than DATA, on which to measure the scales. The training split is "
            "read if there is one.",
            rich_help_panel=_USER_MODEL_PANEL,
        ),
    ] = None,
    backend: Annotated[
        BackendName | None, Option(help="How the model runs.", show_default="auto", rich_help_panel=_USER_MODEL_PANEL)
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Noise samples per forward pass.", rich_help_panel=_USER_MODEL_PANEL)
    ] = None,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Predict a class and certify a radius for each row. With --radii, sampling stops early and is much faster."""
    job_options = CertificationOptions(SamplingConfig(n, alpha), options.parse_numbers("--radii", radii), seed)
    is_user_model = is_factory_reference(model)
    policy = OverwritePolicy([model, data, weights_path, denoiser, calibration_data], force)
    user_model_flags = {
        "--weights": weights_path,
        "--sigma": sigma,
        "--denoiser": denoiser,
        "--precision": precision,
        "--calibration-data": calibration_data,
        "--backend": backend,
        "--batch-size": batch_size,
    }
    if not is_user_model and (flags := [flag for flag, value in user_model_flags.items() if value is not None]):
        raise InvalidParameterError(
            f"{flags[0]} needs a model of the form package.module:factory, not {model!r}. A saved model has its own "
            "weights and settings."
        )
    if output_path is not None:
        policy.check_file(
            output_path, formats.is_certificate_log if is_user_model else formats.is_job_certificate_table
        )
    selection = RowSelection(skip, max_position)
    with distributed.init_distributed(device):
        if is_user_model:
            config = user_model.UserModelConfig(
                model, weights_path, sigma, denoiser, precision, backend, calibration_data, batch_size, device
            )
            smoothed, model_notes = user_model.build_smoothed(config)
            if calibration_data is not None:
                smoothed = user_model.quantize_smoothed(smoothed, calibration_data)
            source, data_notes = user_model.load_rows(data, selection)
            log_notes(*model_notes)
            certificates, resumed_count = user_model.certify_rows(smoothed, source, job_options, output_path, policy)
            row_count = len(certificates)
            log_notes(*data_notes, *describe_unknown_labels(certificates.classes, certificates.y))
            log_notes(f"Radii are ℓ₂ distances in {certificates.units}.")
        else:
            classifier = load(model, device=device)
            dataset = selection.select_rows(load_model_inputs(classifier, data))
            resumed_count = write_certificates(classifier, dataset, job_options, output_path, policy)
            row_count = len(dataset)
            log_notes(*dataset.notes, *describe_unknown_labels(classifier.classes_, dataset.y), classifier.coverage_)
        if output_path is not None:
            resumed_clause = f", {resumed_count:,} of them from an earlier run" if resumed_count else ""
            log_notes(f"{output_path} has all {row_count:,} rows{resumed_clause}.")


def report(
    certificates: Annotated[
        list[Path],
        Argument(help="Output directories of run, certificate files, or logs of Cohen et al. or Carlini et al."),
    ],
    output_path: Annotated[Path | None, Option("--out", help="Also write an HTML page with the curves here.")] = None,
    radii: options.Radii = None,
    names: Annotated[
        list[str] | None, Option(help="A name for each path, in order. Separate them with commas, or repeat this.")
    ] = None,
    table_format: Annotated[TableFormat, Option("--format", help="The markup of the printed table.")] = "text",
    has_intervals: Annotated[bool, Option("--intervals/--no-intervals", help="Print 95% confidence intervals.")] = True,
    force: options.Force = False,
) -> None:
    """Compare the certified accuracy and the average certified radius of saved runs."""
    comparison = compare_runs(certificates, options.parse_numbers("--radii", radii), output_path, force, names or ())
    print(format_comparison_tables(comparison.curves, comparison.radii, table_format, has_intervals))
