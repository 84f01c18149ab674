"""Scoring the labels of a command's data: all rows for `qstrong labels`, and the test rows for `qstrong run`."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from qstrong.data import Dataset, find_text_columns
from qstrong.estimators import QStrongClassifier, find_label_issues

logger = logging.getLogger(__name__)


def score_labels(dataset: Dataset, parameters: dict[str, Any], is_text: bool) -> pd.DataFrame:
    """Return the label issue frame of `dataset`, whose only column is text if `is_text`."""
    has_text = is_text or (isinstance(dataset.x, pd.DataFrame) and find_text_columns(dataset.x))
    if "text_model" in parameters and not has_text:
        logger.warning("--text-model was not used: no column was recognized as free text. Name one with --text.")
    inputs = {"texts": dataset.x.iloc[:, 0]} if is_text else {"features": dataset.x}
    return find_label_issues(dataset.y, verified_mask=dataset.verified_mask, **inputs, **parameters)


def score_test_labels(classifier: QStrongClassifier, test_set: Dataset, pred_probs: np.ndarray) -> pd.DataFrame:
    """Return the label issue frame of `test_set`, for which `classifier` predicted `pred_probs`.

    A row whose label is not a class of `classifier` is unchecked.
    """
    assert test_set.y is not None
    classes = set(classifier.classes_.tolist())
    known_indices = np.flatnonzero([label in classes for label in test_set.y.tolist()])
    unchecked = pd.DataFrame(
        {"is_issue": False, "score": 0.0, "given": test_set.y, "suggested": test_set.y, "is_checked": False}
    )
    labels = pd.Series(test_set.y[known_indices].astype(classifier.classes_.dtype), known_indices)
    if labels.empty:
        return unchecked
    issues = find_label_issues(
        labels,
        pred_probs=pd.DataFrame(pred_probs[known_indices], known_indices, classifier.classes_),
        verified_mask=None if test_set.verified_mask is None else test_set.verified_mask[known_indices],
    )
    return issues if len(issues) == len(test_set) else pd.concat([issues, unchecked.drop(known_indices)]).sort_index()
