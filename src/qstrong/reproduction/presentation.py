"""Formatting an experiment's trials as a summary, tables and a figure."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from qstrong.evaluation import Sections
from qstrong.reporting import plot_panels
from qstrong.reproduction import columns
from qstrong.reproduction.claims import evaluate_claims
from qstrong.reproduction.paper import format_published_result
from qstrong.reproduction.plan import DEFAULT, FULL_PLANS, NOISE_SAMPLE_COUNT, VARIANTS, Plan

_METRIC_TITLES = {
    columns.ACCURACY: "accuracy (%)",
    columns.ADVERSARIAL_ACCURACY: "PGD-20 (%)",
    columns.UNCERTIFIED_RADIUS: "paper's formula (no guarantee)",
    columns.CERTIFIED_RADIUS: "certified radius",
}
_PERCENTAGE_METRICS = (columns.ACCURACY, columns.ADVERSARIAL_ACCURACY)
_SETTING_TITLES = {"test_rows": "test rows", "noises": "noise rates"}


def describe_plan_changes(plan: Plan) -> str:
    """Return a sentence that lists the settings in which `plan` differs from the full experiment."""
    full_settings, changes = FULL_PLANS[plan.experiment].to_settings(), []
    for key, value in plan.to_settings().items():
        if value != full_settings[key]:
            full_value = full_settings[key] or ("all" if key == "rows" else "automatic")
            changes.append(f"{_SETTING_TITLES.get(key, key)} {value} (in full: {full_value})")
    return f"Changed from the full experiment: {'; '.join(changes)}." if changes else "This is the full experiment."


def describe_method(plan: Plan) -> str:
    sigma = plan.get_estimator_parameters(plan.trained_variants[0])["sigma"]
    return (
        f"Means over {plan.seed_count} seed(s). Accuracy is measured on all test rows. Up to "
        f"{plan.max_test_row_count:,} are attacked at radius {plan.attack_radius:g} and certified with "
        f"{NOISE_SAMPLE_COUNT:,} noise samples; an incorrect prediction has radius 0. The paper's variants are trained "
        f"at σ = {sigma:g}."
    )


def build_trial_table(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the content of trials.csv."""
    return pd.DataFrame(records).drop(columns=columns.SIGMAS, errors="ignore")


def build_sections(records: list[dict[str, Any]], plan: Plan) -> Sections:
    """Return the table of means over seeds, and either the tests of the claims or the dimension estimates."""
    trials = build_trial_table(records)
    table, std_caption = _aggregate_seeds(trials, plan), "± is the standard deviation over seeds."
    if plan.dimensions:
        estimates = trials[["dimension", "noise", columns.ESTIMATED_DIMENSION]].dropna().round(2)
        titles = {"noise": "outliers", columns.ESTIMATED_DIMENSION: "estimate"}
        return {
            "Two classes on spheres": (table.rename(columns=titles), f"Outliers are training rows. {std_caption}"),
            "Intrinsic dimension": (estimates.rename(columns=titles), "Estimated on the first seed's training rows."),
        }
    table["published accuracy / radius"] = [
        format_published_result(plan.experiment, variant, noise_rate)
        for noise_rate, variant in zip(table["noise"], table["variant"], strict=True)
    ]
    noise_levels = dict.fromkeys(_format_noise_levels(record) for record in records if record["variant"] == DEFAULT)
    return {
        "Accuracy and radius": (
            table.rename(columns={"noise": "η"}),
            f"{std_caption} {DEFAULT} selected {'; '.join(noise_levels)}.",
        ),
        "The paper's claims": (evaluate_claims(trials), "Each is a mean over η, with a t interval over seeds."),
    }


def plot_metrics(trials: pd.DataFrame, plan: Plan) -> Figure:
    """Plot the paper's Figure 1 or, for the manifolds, its metrics against dimension at the highest outlier rate."""
    x_column, x_label = "noise", "label noise rate η"
    if plan.dimensions:
        trials = trials[trials["noise"] == max(plan.noise_rates)]
        x_column, x_label = "dimension", f"dimension, with {max(plan.noise_rates):.0%} outliers"
    trials = _prepare_for_display(trials)
    panels = {
        title: trials.pivot_table(metric, x_column, "variant", observed=True)
        for metric, title in _METRIC_TITLES.items()
    }
    return plot_panels(panels, x_label)


def _aggregate_seeds(trials: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """Return each metric's mean and standard deviation over seeds, as text."""
    group_columns = ["dimension", "noise", "variant"] if plan.dimensions else ["noise", "variant"]
    groups = _prepare_for_display(trials).groupby(group_columns, observed=True)[list(_METRIC_TITLES)]
    means, stds = groups.mean(), groups.std()
    table = pd.DataFrame(index=means.index)
    for metric, title in _METRIC_TITLES.items():
        decimals = 1 if metric in _PERCENTAGE_METRICS else 3
        table[title] = [
            f"{mean:.{decimals}f}" + ("" if pd.isna(std) else f" ± {std:.{decimals}f}")
            for mean, std in zip(means[metric], stds[metric], strict=True)
        ]
    return table.reset_index()


def _format_noise_levels(record: dict[str, Any]) -> str:
    """Return the noise levels of a trial. A record of release 0.1 has only the text of the entire schedule."""
    if columns.SIGMAS not in record:
        return record[columns.SCHEDULE]
    return "σ = " + ", ".join(f"{sigma:.3g}" for sigma in record[columns.SIGMAS])


def _prepare_for_display(trials: pd.DataFrame) -> pd.DataFrame:
    """Order the variants as in the paper, and convert accuracies to percentages."""
    percentages = {metric: 100 * trials[metric] for metric in _PERCENTAGE_METRICS}
    return trials.assign(variant=pd.Categorical(trials["variant"], VARIANTS), **percentages)
