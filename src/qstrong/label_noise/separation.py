"""Evidence that the disagreements between labels and predictions are not due to overlapping classes."""

import torch
from torch import Tensor

# A row is near the decision boundary if its margin is smaller than this.
_BOUNDARY_MARGIN = 0.4
# Each range starts at the value that clean, overlapping classes give on the development tables in docs/benchmarks.md.
# The first is of the disagreements per row near the boundary. The second is of the odds of a disagreement in the more
# confident half of the rows, relative to those in all the rows.
_BOUNDARY_RATIO_RANGE, _ODDS_RATIO_RANGE = (1.5, 3.0), (0.7, 0.85)


def measure_separation(margins: Tensor, is_agreement: Tensor, row_weights: Tensor) -> Tensor:
    """Return a number from 0 if overlap can explain the disagreements to 1 if it cannot.

    Overlap puts many rows near the decision boundary, and its disagreements become rarer away from it. The absence of
    either is evidence. `margins` are the differences between each row's two largest predicted log probabilities.
    """

    def compute_disagreement_odds(weights: Tensor) -> Tensor:
        return weights[~is_agreement].sum() / (weights[is_agreement].sum() + 1)

    boundary_ratio = row_weights[~is_agreement].sum() / (row_weights[margins < _BOUNDARY_MARGIN].sum() + 1)
    confident_odds = compute_disagreement_odds(row_weights * (margins >= margins.median()))
    odds_ratio = confident_odds / compute_disagreement_odds(row_weights).clamp_min(1e-9)
    evidence = [
        (value - start) / (end - start)
        for value, (start, end) in [(boundary_ratio, _BOUNDARY_RATIO_RANGE), (odds_ratio, _ODDS_RATIO_RANGE)]
    ]
    return torch.maximum(*evidence).clamp(0, 1)
