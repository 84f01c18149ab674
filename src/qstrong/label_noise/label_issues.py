"""Label issues: the rows whose given label is probably incorrect."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from qstrong.data import iter_row_slices
from qstrong.label_noise.posterior import LabelPosterior
from qstrong.utils.messages import format_items

# The range of the threshold on the score. The upper end is the Bayes decision if missing an error costs twice as much
# as flagging a correct label. The lower end limits the rows that are flagged in clean data.
_THRESHOLD_RANGE = (0.1, 1 / 3)
# The fraction of a small class's expected errors that is flagged at that threshold. Chosen on the development tables.
_MIN_CLASS_RECALL = 0.8


def build_issue_frame(posterior: LabelPosterior, classes: np.ndarray, index: Any = None) -> pd.DataFrame:
    """Return the columns `is_issue`, `score`, `given`, `suggested` and `is_checked` for every row.

    `score` is the probability that the given label is incorrect, and `suggested` an issue's most probable other class.
    Where `is_checked` is false, the inputs give no evidence on the label, and the score is 0.
    """
    labels = posterior.labels.cpu().numpy()
    error_log_odds, other_labels = _compute_error_log_odds(posterior)
    scores = expit(error_log_odds)
    is_issue = _select_issues(error_log_odds, labels, other_labels, len(classes))
    is_checked = posterior.verified_mask.clone()
    if posterior.noise_model is not None:
        is_checked |= posterior.noise_model.is_class_checked[posterior.labels]
    columns = {
        "is_issue": is_issue,
        "score": scores,
        "given": classes[labels],
        "suggested": classes[np.where(is_issue, other_labels, labels)],
        "is_checked": is_checked.cpu().numpy(),
    }
    return pd.DataFrame(columns, index=index)


def _select_issues(log_odds: np.ndarray, labels: np.ndarray, other_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return a mask of the rows whose `log_odds` of an error exceed the threshold, which is higher in a small class.

    Flagging a correct label removes a larger part of a small class. So once the rows that score highest in a class
    cover most of its expected errors, the threshold is multiplied by the squared ratio of the two classes' sizes.
    """
    scores = expit(log_odds)
    class_sizes = np.bincount(labels, 1 - scores, class_count) + np.bincount(other_labels, scores, class_count) + 1
    min_log_odds = logit(_select_threshold(scores))
    candidates = np.flatnonzero(log_odds > min_log_odds)
    candidates = candidates[np.argsort(-log_odds[candidates], kind="stable")]
    candidate_labels, candidate_scores = labels[candidates], scores[candidates]
    covered_errors = pd.Series(candidate_scores).groupby(candidate_labels).cumsum().to_numpy() - candidate_scores
    is_needed = covered_errors < _MIN_CLASS_RECALL * np.bincount(labels, scores)[candidate_labels]
    size_ratios = class_sizes[other_labels[candidates]] / class_sizes[candidate_labels]
    is_issue = np.zeros(len(labels), dtype=bool)
    is_issue[candidates] = is_needed | (log_odds[candidates] > min_log_odds + 2 * np.log(size_ratios))
    return is_issue


def _select_threshold(scores: np.ndarray) -> float:
    """Return the threshold in range with the highest expected F1. It is half of that F1 (Lipton et al. 2014)."""
    top_scores = -np.sort(-scores[scores > _THRESHOLD_RANGE[0]])
    expected_f1 = 2 * top_scores.cumsum() / (np.arange(1, len(top_scores) + 1) + scores.sum())
    return float(np.clip(expected_f1.max(initial=0) / 2, *_THRESHOLD_RANGE))


def _compute_error_log_odds(posterior: LabelPosterior) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's log odds of being incorrect, and its most probable other class.

    Unlike a float32 probability, log odds keep the ranking of scores near 0 and near 1.
    """
    row_count = len(posterior.labels)
    log_odds, other_labels = np.empty(row_count), np.empty(row_count, dtype=np.int64)
    for rows in iter_row_slices((row_count, posterior.class_count)):
        logits, labels = posterior.compute_posterior_logits(rows), posterior.labels[rows, None]
        given_logits = logits.gather(1, labels)[:, 0]
        logits.scatter_(1, labels, -torch.inf)
        # NumPy's argmax is several times faster, and knowing the maximum halves the time of logsumexp.
        other_labels[rows] = logits.cpu().numpy().argmax(1)
        max_logits = logits.gather(1, torch.from_numpy(other_labels[rows, None]).to(labels))
        exponentials = logits.sub_(max_logits.clamp_min(-1e30)).clamp_min_(-50).exp_()
        log_odds[rows] = (max_logits[:, 0] + exponentials.sum(1).log() - given_logits).cpu().numpy()
    return log_odds, other_labels


def estimate_noise_rate(issues: pd.DataFrame) -> float:
    """Return the estimated fraction of incorrect labels among the checked rows, or NaN if there are none."""
    return float(issues["score"][issues["is_checked"]].mean())


def summarize_label_issues(issues: pd.DataFrame) -> str:
    """State the estimated noise rate, and name the classes whose labels could not be checked."""
    unchecked_labels = issues["given"][~issues["is_checked"]]
    if len(unchecked_labels) == len(issues):
        return (
            "These columns or images cannot check the labels: they do not predict the classes significantly better "
            f"than chance. All {len(issues):,} rows are unchecked, and the label noise rate is unknown."
        )
    noise_rate = estimate_noise_rate(issues)
    rate_text = "under 0.1%" if noise_rate < 0.001 else f"{noise_rate:.1%}"
    count_text = f"{issues['is_issue'].sum():,} of {len(issues) - len(unchecked_labels):,} rows are flagged"
    if unchecked_labels.empty:
        return f"The estimated label noise rate is {rate_text}; {count_text}."
    return (
        f"The estimated label noise rate of the checked rows is {rate_text}; {count_text}. The "
        f"{len(unchecked_labels):,} rows labeled {format_items(unchecked_labels.unique(), 10)} are unchecked: the "
        "inputs do not identify those classes."
    )
