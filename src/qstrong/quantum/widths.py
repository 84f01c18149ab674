"""The spectral widths of the differences between class observables, computed on demand and cached.

The spectral width of a Hermitian matrix is its largest eigenvalue minus its smallest.
"""

import torch
from torch import Tensor

from qstrong.quantum.hermitian import pack_hermitian
from qstrong.quantum.linalg import compute_eigenvalues

# Bounds the memory of one batch of differences: 16 MB on 4 qubits.
_PAIRS_PER_BATCH = 2**12
# Added to ‖a − b‖² as a fraction of ‖a‖² + ‖b‖². It exceeds the float64 rounding error of ‖a‖² + ‖b‖² − 2a·b.
_CANCELLATION_TOLERANCE = 1e-12


class PairwiseWidths:
    """The widths w[a, c] of M_a − M_c, for complex128 `observables` M (C, N, N) on the CPU.

    An exact width takes an eigendecomposition, so an entry holds an upper bound until a result depends on it.
    """

    def __init__(self, observables: Tensor) -> None:
        self.observables = observables
        packed, class_count = pack_hermitian(observables), len(observables)
        self.frobenius_norms = torch.linalg.matrix_norm(packed)
        diagonals = packed.diagonal(dim1=1, dim2=2)
        diagonals -= diagonals.mean(1, keepdim=True)
        self._traceless_observables = packed.flatten(1)
        self._squared_norms = self._traceless_observables.square().sum(1)
        # A row of `_widths` is uninitialized until its class is predicted.
        self._widths = packed.new_empty(class_count, class_count)
        self._is_initialized = torch.zeros(class_count, dtype=torch.bool)
        self._is_exact = torch.zeros(class_count, class_count, dtype=torch.bool)

    def compute_min_ratios(self, margins: Tensor, class_indices: Tensor, max_ratio: float) -> Tensor:
        """Return min(`max_ratio`, min over c of margins[b, c] / w[class_indices[b], c]) for each row b.

        `margins` (B, C) is positive, and infinite at `class_indices` (B,). The result does not depend on the cache.
        """
        self._initialize_rows(class_indices.unique())
        # The ratios are lower bounds, so a row's minimum is exact if the width that attains it is exact.
        min_ratios, nearest_classes = (margins / self._widths[class_indices]).min(1)
        is_pending = (min_ratios < max_ratio) & ~self._is_exact[class_indices, nearest_classes]
        if is_pending.any():
            min_ratios[is_pending] = self._refine_min_ratios(
                margins[is_pending], class_indices[is_pending], nearest_classes[is_pending], max_ratio
            )
        return min_ratios.clamp_max(max_ratio)

    def _refine_min_ratios(
        self, margins: Tensor, class_indices: Tensor, nearest_classes: Tensor, max_ratio: float
    ) -> Tensor:
        """Compute the exact ratio of `nearest_classes`, and then of every class whose lower bound is below it."""
        self._compute_exact_widths(class_indices, nearest_classes)
        ratios = margins / self._widths[class_indices]
        thresholds = ratios.gather(1, nearest_classes[:, None]).clamp_max(max_ratio)
        row_indices, other_classes = (ratios < thresholds).nonzero(as_tuple=True)
        self._compute_exact_widths(class_indices[row_indices], other_classes)
        return (margins / self._widths[class_indices]).amin(1)

    def _initialize_rows(self, class_indices: Tensor) -> None:
        """Fill the new rows with the upper bound √2·‖D‖_F, where D is the traceless part of M_a − M_c."""
        class_indices = class_indices[~self._is_initialized[class_indices]]
        inner_products = self._traceless_observables[class_indices] @ self._traceless_observables.T
        norm_sums = self._squared_norms[class_indices, None] + self._squared_norms
        self._widths[class_indices] = (2 * ((1 + _CANCELLATION_TOLERANCE) * norm_sums - 2 * inner_products)).sqrt()
        self._is_initialized[class_indices] = True

    def _compute_exact_widths(self, first_classes: Tensor, second_classes: Tensor) -> None:
        """Replace the upper bounds of these pairs with exact widths. Each unordered pair is computed once."""
        class_count = len(self.observables)
        pairs = torch.stack([first_classes, second_classes])[:, ~self._is_exact[first_classes, second_classes]]
        for pair_indices in (pairs.amin(0) * class_count + pairs.amax(0)).unique().split(_PAIRS_PER_BATCH):
            first, second = pair_indices // class_count, pair_indices % class_count
            eigenvalues = compute_eigenvalues(self.observables[first] - self.observables[second])
            for rows, columns in ((first, second), (second, first)):
                self._widths[rows, columns] = eigenvalues[:, -1] - eigenvalues[:, 0]
                self._is_exact[rows, columns] = self._is_initialized[rows]
