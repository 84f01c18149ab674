"""The commands that evaluate a model, analyze a dataset or reproduce the paper's experiments."""

from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Exit, Option

from qstrong.cli import options
from qstrong.cli.logging_config import log_notes
from qstrong.cli.output import TableOutput
from qstrong.config import EvaluationConfig, EvaluationName, Experiment, RunConfig
from qstrong.workflows.outputs import formats
from qstrong.workflows.outputs.evaluation_directory import EvaluationDirectory
from qstrong.workflows.outputs.policy import OverwritePolicy
lazy from qstrong import reproduction
lazy from qstrong.data import load_training_data
lazy from qstrong.estimators import load
lazy from qstrong.workflows.dimension import estimate_dataset_dimension, format_dimension_estimate
lazy from qstrong.workflows.evaluation import build_evaluation_files, evaluate_dataset, format_evaluation
lazy from qstrong.workflows.result_tables import load_model_inputs


def evaluate(
    model: options.Model,
    data: options.Data,
    output_directory: options.OutputDirectory = None,
    evaluation_names: Annotated[
        list[str] | None,
        Option("--trial", help="Run only attacks, corruptions or device. May be repeated.", metavar="NAME"),
    ] = None,
    radii: Annotated[str | None, Option(help="Attack radii, such as 0.5,1.", show_default="σ/2,σ,2σ")] = None,
    rows: Annotated[
        int | None, Option(min=1, help="Maximum number of rows to evaluate.", show_default=str(EvaluationConfig.rows))
    ] = None,
    n: Annotated[int, Option("--n", "-n", help=options.SAMPLE_COUNT_HELP)] = EvaluationConfig.n,
    cifar10c: Annotated[Path | None, Option(help="Directory of the official CIFAR-10-C files.")] = None,
    severity: Annotated[int, Option(min=1, max=5, help="CIFAR-10-C severity level.")] = EvaluationConfig.severity,
    seed: Annotated[
        int,
        Option(
            min=0, max=options.MAX_SEED, help="Random seed for row sampling and the evaluations, not for certification."
        ),
    ] = EvaluationConfig.seed,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Evaluate a model under adversarial attacks, input corruptions and device noise."""
    evaluation_names = evaluation_names or list(get_args(EvaluationName))
    evaluation_options: dict[str, Any] = {
        "trials": evaluation_names,
        "radii": options.parse_numbers("--radii", radii),
        "n": n,
        "cifar10c": cifar10c,
        "severity": severity,
        "seed": seed,
    }
    data_name = Path(data).resolve().stem
    policy = OverwritePolicy([model, data, cifar10c], force)
    directory = EvaluationDirectory(output_directory, f"{data_name}-evaluation", evaluation_names, policy)
    classifier = load(model, device=device)
    dataset = load_model_inputs(classifier, data)
    evaluation = evaluate_dataset(classifier, dataset, rows, **evaluation_options)
    files = build_evaluation_files(evaluation, dataset, data_name)
    output_directory = directory.write_files(files)
    print(format_evaluation(evaluation, dataset))
    print(f"\nWrote {output_directory}: {', '.join(files)}.")
    if evaluation.broken:
        raise Exit(1)


def dimension(
    data: options.Data,
    output_path: options.OutputFile = None,
    target: options.Target = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    image_size: options.ImageSize = None,
    skip_scaling: Annotated[
        bool, Option("--as-given", help="Do not scale the table's columns, because they have the same unit.")
    ] = False,
    resolution: Annotated[
        float | None,
        Option(help="Fraction of the largest standard deviation below which a direction is treated as noise."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=options.MAX_SEED, help="Random seed for the estimate.")] = RunConfig.seed,
    force: options.Force = False,
) -> None:
    """Estimate the intrinsic dimension of the data, globally and locally at each row."""
    output = TableOutput(output_path, OverwritePolicy([data], force), formats.is_dimension_table)
    dataset = load_training_data(
        data,
        target=options.parse_target(target),
        drop=drop or (),
        keep=keep or (),
        image_size=image_size,
        with_labels=False,
    )
    log_notes(*dataset.notes)
    estimate = estimate_dataset_dimension(dataset, seed, skip_scaling, resolution)
    output.write_table(estimate.local_dimensions)
    log_notes(format_dimension_estimate(estimate))


def reproduce(
    experiment: Annotated[Experiment, Argument(help="The dataset of the experiment.")],
    output_directory: Annotated[
        Path | None, Option("--out", help="Output directory. Repeat the command to resume.")
    ] = None,
    data: Annotated[Path | None, Option(help="Directory with the dataset's files, instead of a download.")] = None,
    quick: Annotated[bool, Option("--quick", help="Run a reduced experiment, and list the reductions.")] = False,
    seeds: Annotated[int | None, Option(min=1, help="Number of seeds per configuration.", show_default="3")] = None,
    rows: Annotated[int | None, Option(min=100, help="Maximum number of training rows.")] = None,
    test_rows: Annotated[int | None, Option(min=1, help="Maximum number of test rows to attack and certify.")] = None,
    epochs: options.Epochs = None,
    backbone: Annotated[str | None, Option(help="mlp, conv4, slim or resnet18; by default the paper's.")] = None,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Reproduce one of the paper's experiments, and test each of its claims."""
    result = reproduction.reproduce(
        experiment,
        output_directory,
        data=data,
        quick=quick,
        seeds=seeds,
        rows=rows,
        test_rows=test_rows,
        epochs=epochs,
        backbone=backbone,
        device=device,
        force=force,
    )
    print(result)
