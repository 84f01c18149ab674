"""`qstrong evaluate`: the robustness evaluation of a saved model, as text, CSV files and an HTML page."""

from typing import Any

from qstrong.config import EvaluationConfig
from qstrong.data import Dataset, format_csv
from qstrong.estimators import QStrongClassifier
from qstrong.evaluation import Evaluation, evaluate
from qstrong.exceptions import InvalidDataError
from qstrong.reporting import AccuracyCurve, render_evaluation_page
from qstrong.workflows.outputs.formats import EVALUATION_TITLE_PREFIX
from qstrong.workflows.result_tables import build_certificate_table


def evaluate_dataset(
    classifier: QStrongClassifier, dataset: Dataset, max_row_count: int | None = None, **options: Any
) -> Evaluation:
    """Call `qstrong.evaluate` with `options`. The default `max_row_count` is smaller for a pretrained backbone."""
    if dataset.y is None:
        hint = f" In a table, that is the column {classifier.target_name_!r}." if classifier.target_name_ else ""
        message = f"The evaluations measure accuracy, and need a label for every row.{hint}"
        raise InvalidDataError(" ".join([message, *dataset.notes]))
    is_pretrained = classifier.network_.architecture.pretrained is not None
    default_row_count = EvaluationConfig.pretrained_rows if is_pretrained else EvaluationConfig.rows
    return evaluate(classifier, dataset.x, dataset.y, rows=max_row_count or default_row_count, **options)


def format_evaluation(evaluation: Evaluation, dataset: Dataset) -> str:
    """Return the notes on `dataset` and the tables of `evaluation`."""
    return "\n".join([*_format_overview(evaluation, dataset), "", str(evaluation)])


def build_evaluation_files(evaluation: Evaluation, dataset: Dataset, data_name: str) -> dict[str, str]:
    """Return the content of the HTML page and of a CSV file for each non-empty table, by file name."""
    curves = []
    if evaluation.certificates is not None:
        table = build_certificate_table(evaluation.certificates, dataset.take(evaluation.rows))
        curves.append(AccuracyCurve.from_table(str(evaluation.certificates.schedule), table))
    title, overview = EVALUATION_TITLE_PREFIX + data_name, _format_overview(evaluation, dataset)
    drift = evaluation.drift.assign(row=dataset.rows[evaluation.drift.index])
    tables = {
        "attacks.csv": evaluation.attacks,
        "corruptions.csv": evaluation.corruptions,
        "device-noise.csv": evaluation.device_noise,
        "device-certified.csv": evaluation.device_certified,
        "drift.csv": drift.reindex(columns=["row", "gap", "drift"]),
    }
    return {
        "evaluation.html": render_evaluation_page(title, overview, curves, evaluation),
        **{name: format_csv(table) for name, table in tables.items() if len(table)},
    }


def _format_overview(evaluation: Evaluation, dataset: Dataset) -> list[str]:
    return [*dataset.notes, f"Evaluated {len(evaluation.rows):,} of the {len(dataset):,} rows; --rows sets the number."]
