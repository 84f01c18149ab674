"""Base classifiers whose head is random, such as one that is measured with finitely many shots.

The proof of the radius allows that if each noise sample's randomness is independent of everything else. So the random
values come from the sampler's stream, and model validation checks the head without them.
"""

from typing import Any, Protocol

import numpy as np
from torch import Tensor


class RandomReadout(Protocol):
    """Replaces the call to the head of a `BackboneHeadModel`. Its `str` identifies it in certificates and jobs."""

    def run_head(self, head: Any, features: Tensor, rng: np.random.Generator) -> Any:
        """Return an output like that of `head(features)`. Each row must use its own values from `rng`."""
