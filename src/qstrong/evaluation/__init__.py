"""Empirical robustness of a trained classifier to attacks, corruptions and device noise. It is not a certificate."""

from qstrong.evaluation.results import Evaluation, Sections, format_sections
from qstrong.evaluation.robustness import evaluate

__all__ = ["Evaluation", "Sections", "evaluate", "format_sections"]
