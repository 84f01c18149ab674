"""The result of a robustness evaluation, and its formatting as text."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from qstrong.evaluation.device_certification import MAX_SHOT_ACCURACY_LOSS, find_min_shot_count
from qstrong.smoothing import Certificates

# Maps each heading to a formatted table and its caption.
Sections = dict[str, tuple[pd.DataFrame, str]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Printing it shows every table.

    Accuracies are fractions. The column `network` is the accuracy of the base classifier, and `smoothed` that of the
    smoothed classifier, for which an abstention counts as incorrect. The table of an evaluation that was not selected
    is empty.

    Attributes:
        rows: The indices in `X` of the evaluated inputs.
        units: A description of the units of the radii.
        certificates: The certificates of the evaluated inputs, or None if the attacks were not selected.
        attacks: For each `radius`, the `network` and `smoothed` accuracy under PGD-20, and the `certified` accuracy,
            which is a lower bound on `smoothed` under any attack. It is NaN above the maximum certifiable radius.
        broken: The indices in `X` of the violated certificates: inputs whose prediction an attack changed within the
            certified radius. Each certificate is false with probability at most α, so a reproducible violation is a
            bug in qstrong.
        corruptions: For each `corruption`, the `network` and `smoothed` accuracy.
        device_noise: For each `noise` model, the base classifier's `accuracy` and the fraction of its predictions that
            `changed`.
        drift: For each input, its `gap` and the `drift` of its logits under 1% parameter noise. The index is `rows`.
        device_certified: For the quantum head, the `certified` accuracy at each `radius` on modeled devices. A device
            has one `error_probability` for both channels and the readout, and its `shots` are NA if unlimited.
        hamiltonian_radii: For the quantum head, `certify_hamiltonian` of each input, and otherwise None.

    Examples:
        >>> import torch
        >>> import qstrong
        >>> smoothed = qstrong.Smoothed(torch.nn.Identity(), sigma=0.25)
        >>> evaluation = qstrong.evaluate(smoothed, 5 * torch.eye(2), [0, 1], trials=["corruptions"])
        >>> evaluation.corruptions.iloc[0].to_dict()
        {'corruption': 'none', 'network': 1.0, 'smoothed': 1.0}
        >>> evaluation.attacks.empty
        True
    """

    rows: np.ndarray
    units: str
    certificates: Certificates | None = None
    attacks: pd.DataFrame = field(default_factory=pd.DataFrame)
    broken: tuple[int, ...] = ()
    corruptions: pd.DataFrame = field(default_factory=pd.DataFrame)
    device_noise: pd.DataFrame = field(default_factory=pd.DataFrame)
    drift: pd.DataFrame = field(default_factory=pd.DataFrame)
    device_certified: pd.DataFrame = field(default_factory=pd.DataFrame)
    hamiltonian_radii: np.ndarray | None = None

    @property
    def min_shots(self) -> int | None:
        """The fewest shots that keep `device_certified`, averaged over the radii, within a point. None if none do."""
        return find_min_shot_count(self.device_certified) if len(self.device_certified) else None

    def build_sections(self) -> Sections:
        """Return the heading, the table with accuracies as percentages, and the caption of each evaluation."""
        sections = {}
        if self.certificates is not None:
            certificate_count = (~self.certificates.abstained).sum()
            caption = f"No attack succeeded inside the radius of any of {certificate_count:,} certificates."
            if self.broken:
                caption = (
                    f"FAILURE OF QSTRONG: of {certificate_count:,} certificates, an attack violated those of the "
                    f"inputs at indices {list(self.broken)}. Each certificate is false with probability at most α = "
                    f"{self.certificates.sampling.alpha:g}. A reproducible violation is a bug."
                )
            sections[f"Accuracy under PGD-20, by radius in {self.units}"] = self.attacks, caption
        if len(self.corruptions):
            caption = "Image corruptions are generated only for 4-D inputs with pixels in [0, 1]."
            sections["Accuracy on corrupted inputs"] = self.corruptions, caption
        if len(self.device_noise):
            correlation = self.drift.corr("spearman").loc["gap", "drift"]
            caption = (
                f"Over {len(self.drift):,} inputs, the rank correlation of drift with the gap is {correlation:+.2f}."
            )
            if self.hamiltonian_radii is not None:
                caption += (
                    f" The median input tolerates a Hamiltonian error of norm {np.median(self.hamiltonian_radii):.3g}, "
                    f"and the median gap is {self.drift['gap'].median():.3g}."
                )
            sections["Base classifier under device noise"] = self.device_noise, caption
        if len(self.device_certified):
            shots = self.min_shots or f"above {self.device_certified['shots'].max():,}"
            caption = (
                "p is the probability of depolarizing, of dephasing and of readout error. The number of shots "
                f"per class that keeps the mean over the radii within {100 * MAX_SHOT_ACCURACY_LOSS:g} point "
                f"is {shots}. Certificates cover device noise only after calibrate_for_device."
            )
            sections["Certified accuracy on modeled devices"] = _pivot_devices(self.device_certified), caption
        return {heading: (_format_table(table), caption) for heading, (table, caption) in sections.items()}

    def __repr__(self) -> str:
        return format_sections(self.build_sections())


def format_sections(sections: Sections) -> str:
    """Return `sections` as plain text."""
    return "\n\n".join(
        f"{heading}:\n{table.to_string(index=False)}\n{caption}" for heading, (table, caption) in sections.items()
    )


def _pivot_devices(table: pd.DataFrame) -> pd.DataFrame:
    """Return `Evaluation.device_certified` with a row per device and a column per radius."""
    names = [
        f"shots per class, {shots}" if pd.notna(shots) else f"p = {p:g}"
        for p, shots in zip(table["error_probability"], table["shots"], strict=True)
    ]
    pivoted = table.assign(device=names).pivot_table("certified", "device", "radius", sort=False)
    return pivoted.rename(columns="r = {:g}".format).rename_axis(columns=None).reset_index()


def _format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format the first column as row labels and the others as percentages."""
    row_labels = table.iloc[:, 0].map(lambda label: label if isinstance(label, str) else f"{label:g}")
    percentages = table.iloc[:, 1:].map(lambda value: "not certifiable" if np.isnan(value) else f"{value:.1%}")
    return pd.concat([row_labels, percentages], axis=1)
