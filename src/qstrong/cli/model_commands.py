"""The commands that train a model, apply it and check labels."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from qstrong.cli import options
from qstrong.cli.logging_config import log_notes
from qstrong.cli.output import ReviewPageOutput, TableOutput
from qstrong.config import CorruptionConfig, RunConfig, SamplingConfig, TrainingConfig
from qstrong.workflows.outputs import formats
from qstrong.workflows.outputs.policy import OverwritePolicy
lazy from qstrong.data import apply_verified_labels, read_verified_labels
lazy from qstrong.estimators import load
lazy from qstrong.label_noise import summarize_label_issues
lazy from qstrong.utils import distributed
lazy from qstrong.workflows import fitting
lazy from qstrong.workflows.issue_list import IssueList, ScoredSplit
lazy from qstrong.workflows.label_issues import score_labels
lazy from qstrong.workflows.outputs.model_directory import TrainingSource, check_model_directory, write_model_directory
lazy from qstrong.workflows.prediction_metrics import compute_training_metrics, format_training_metrics
lazy from qstrong.workflows.result_tables import build_prediction_table, load_model_inputs
lazy from qstrong.workflows.review_page import build_review_page
lazy from qstrong.workflows.run import execute_run
lazy from qstrong.workflows.run_summary import format_run_summary


def run(
    context: Context,
    data: options.Data = "digits",
    output_directory: options.OutputDirectory = None,
    target: options.Target = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    image_size: options.ImageSize = None,
    verified: options.Verified = None,
    skip_unlabeled: options.SkipUnlabeled = False,
    label_noise: options.LabelNoise = 0.0,
    input_noise: options.InputNoise = 0.0,
    outliers: options.Outliers = 0.0,
    effort: options.EffortName = TrainingConfig.effort,
    backbone: options.Backbone = "auto",
    sigma: options.Sigma = None,
    augmentation: options.AugmentationName = TrainingConfig.augmentation,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    loss: options.LossName = TrainingConfig.loss,
    seed: options.Seed = RunConfig.seed,
    rows: Annotated[
        int | None,
        Option(
            help="Maximum number of test rows to certify.",
            show_default=str(RunConfig.default_rows),
            rich_help_panel=options.CERTIFICATION_PANEL,
        ),
    ] = None,
    n: Annotated[
        int | None,
        Option(
            "--n",
            "-n",
            help=options.SAMPLE_COUNT_HELP,
            show_default=str(RunConfig.default_n),
            rich_help_panel=options.CERTIFICATION_PANEL,
        ),
    ] = None,
    alpha: options.Alpha = SamplingConfig.alpha,
    radii: options.Radii = None,
    full: Annotated[
        bool | None,
        Option(
            "--full/--stop-early",
            help="Draw all n noise samples for each row, or stop once more are unlikely to certify the next target "
            "radius. Convolutional networks stop early by default.",
            rich_help_panel=options.CERTIFICATION_PANEL,
        ),
    ] = None,
    precision: options.PrecisionName = "float32",
    evaluate: Annotated[
        bool,
        Option("--evaluate", help="Also evaluate attacks, corruptions and device noise, and estimate the dimension."),
    ] = False,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Train and calibrate a model, certify the test rows, and write a report."""
    config = RunConfig(rows=rows, n=n, alpha=alpha, full=full, evaluate=evaluate)
    corruption = CorruptionConfig(label_noise, input_noise, outliers)
    parameters = options.build_estimator_parameters(context.params)
    source = options.build_labeled_source(context.params)
    result, output_directory, file_names = execute_run(source, corruption, parameters, config, output_directory, force)
    print(format_run_summary(result))
    print(f"Wrote {output_directory}: {', '.join(file_names)}.")


def train(
    context: Context,
    data: options.Data,
    output_directory: Annotated[Path, Option("--out", help="Directory in which to save the model.")],
    target: options.Target = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    image_size: options.ImageSize = None,
    verified: options.Verified = None,
    skip_unlabeled: options.SkipUnlabeled = False,
    label_noise: options.LabelNoise = 0.0,
    input_noise: options.InputNoise = 0.0,
    outliers: options.Outliers = 0.0,
    effort: options.EffortName = TrainingConfig.effort,
    backbone: options.Backbone = "auto",
    sigma: options.Sigma = None,
    augmentation: options.AugmentationName = TrainingConfig.augmentation,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    loss: options.LossName = TrainingConfig.loss,
    seed: options.Seed = RunConfig.seed,
    radii: options.Radii = None,
    precision: options.PrecisionName = "float32",
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Train, calibrate and save a model. Repeat the command to resume after an interruption."""
    parameters = options.build_estimator_parameters(context.params)
    source = options.build_labeled_source(context.params)
    policy = OverwritePolicy(source.input_paths, force)
    check_model_directory(output_directory, policy)
    dataset = fitting.load_dataset(source, parameters)
    train_set = apply_verified_labels(dataset, read_verified_labels(source.verified, dataset))
    train_set = fitting.corrupt_dataset(train_set, CorruptionConfig(label_noise, input_noise, outliers), seed)
    training_data = TrainingSource(data, dataset, train_set)
    check_model_directory(output_directory, policy, training_data)
    with distributed.init_distributed(device) as distributed_context:
        log_notes(*train_set.notes)
        classifier = fitting.fit_classifier(train_set, parameters, output_directory)
    if distributed_context.rank == 0:
        write_model_directory(output_directory, policy, training_data, classifier)
        print(summarize_label_issues(classifier.label_issues_))
        print(format_training_metrics(compute_training_metrics(classifier, train_set, seed)))
        print(classifier.coverage_)
        print(f"Wrote {output_directory}, with {classifier.smoothed_.schedule}.")


def predict(
    model: options.Model,
    data: options.Data,
    output_path: options.OutputFile = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add the probability of every class.")] = False,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Predict a class for each row. This is fast, and gives no certificate."""
    output = TableOutput(output_path, OverwritePolicy([model, data], force), formats.is_prediction_table)
    classifier = load(model, device=device)
    dataset = load_model_inputs(classifier, data)
    log_notes(*dataset.notes)
    output.write_table(build_prediction_table(classifier, dataset, probabilities))


def labels(
    context: Context,
    data: options.Data,
    output_path: options.OutputFile = None,
    report_path: Annotated[
        Path | None, Option("--report", help="Also write an HTML page on which to confirm or correct the labels.")
    ] = None,
    target: options.Target = None,
    text: options.Text = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    image_size: options.ImageSize = None,
    verified: options.Verified = None,
    skip_unlabeled: options.SkipUnlabeled = False,
    backbone: options.Backbone = "auto",
    text_model: options.TextModel = None,
    epochs: options.Epochs = None,
    seed: options.Seed = RunConfig.seed,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Find label issues: rank all rows by the probability that their label is incorrect."""
    source = options.build_labeled_source(context.params, with_text=True)
    parameters = options.build_estimator_parameters(context.params) | ({"text_model": text_model} if text_model else {})
    policy = OverwritePolicy([*source.input_paths, backbone, text_model], force)
    output = TableOutput(output_path, policy, formats.is_label_issue_table)
    page = None if report_path is None else ReviewPageOutput(report_path, policy, output_path)
    dataset = fitting.load_dataset(source, parameters)
    verified_labels = read_verified_labels(source.verified, dataset)
    dataset = apply_verified_labels(dataset, verified_labels)
    log_notes(*dataset.notes)
    issues = score_labels(dataset, parameters, is_text=text is not None)
    issue_list = IssueList.from_splits(ScoredSplit(dataset, issues))
    caveat = " Where classes overlap, scores are uncertain, so review the rows from the top, flagged or not."
    summary = summarize_label_issues(issues) + (caveat if issues["is_checked"].any() else "")
    # The page comes first, because a closed pipe on standard output ends the command.
    if page is not None:
        page.write_page(build_review_page(issue_list, Path(data).name, summary, verified_labels))
    output.write_table(issue_list.table)
    log_notes(summary, *([] if page is None else [f"Wrote the review page {report_path}."]))
