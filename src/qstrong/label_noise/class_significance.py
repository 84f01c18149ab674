"""A significance test for the classes that predictions identify."""

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

# The probability that any class passes when the labels are independent of the scores.
_SIGNIFICANCE_LEVEL = 0.01


def find_predictable_classes(scores: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the classes whose labels are enriched at the top of their ranking, or depleted at its bottom.

    `scores` is (rows, classes). Fisher's exact test is applied to the outer half, quarter, eighth and so on of the
    rows, with a Bonferroni correction over those cutoffs, the two ends and the classes.
    """
    row_count, class_count = scores.shape
    # Shuffling breaks ties independently of the labels, by which a file may be sorted.
    order = torch.from_numpy(np.random.default_rng(0).permutation(row_count)).to(labels.device)
    ranked_labels = labels[order][scores[order].T.contiguous().argsort(dim=1, descending=True, stable=True).T]
    hit_counts = (ranked_labels == torch.arange(class_count, device=labels.device)).cumsum(0, dtype=torch.int32)
    cutoffs = row_count >> np.arange(1, max(2, row_count.bit_length()))
    # Few labels among the last rows are many labels among all the others.
    cutoffs = np.concatenate([cutoffs, row_count - cutoffs])
    hits, class_sizes = hit_counts[(cutoffs - 1).tolist()].cpu().numpy(), hit_counts[-1].cpu().numpy()
    p_values = hypergeom.sf(hits - 1, row_count, class_sizes, cutoffs[:, None])
    # With two classes, each test of one class is also a test of the other.
    test_count = len(cutoffs) * (1 if class_count == 2 else class_count)
    return torch.from_numpy(p_values.min(0) < _SIGNIFICANCE_LEVEL / test_count).to(labels.device)
