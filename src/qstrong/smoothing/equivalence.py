"""The equivalence check between a backend and the eager reference."""

from dataclasses import dataclass

from torch import Tensor

from qstrong.smoothing.backends import Backend
from qstrong.smoothing.batch_size import BatchSizer
from qstrong.smoothing.model_validation import ScoreComparator
from qstrong.smoothing.outputs import OutputReader, Scores


@dataclass(frozen=True)
class EquivalenceChecker:
    """Compares the scores of a backend with those of `reference`.

    The two receive the same samples in different batches. Comparing `reference` with itself therefore checks that the
    model is independent of its batch at those samples.
    """

    reference: Backend
    reader: OutputReader
    comparator: ScoreComparator
    batch_sizer: BatchSizer
    tolerance: float

    def is_equivalent(self, backend: Backend, inputs: Tensor, noise: Tensor) -> bool:
        """Return whether `backend` matches `reference` on the sum of every input and every row of `noise`."""
        samples = (noise + inputs[:, None]).flatten(0, 1)
        variant_scores = [self._compute_scores(variant, samples) for variant in backend.list_variants()]
        # Sorting by norm gives the reference homogeneous batches, whose statistics differ from those of mixed ones.
        order = samples.flatten(1).norm(dim=1).argsort(descending=True)
        expected = self._compute_scores(self.reference, samples[order], min(len(inputs), 4))
        # A spurious mismatch rejects the model if `backend` is the reference, and otherwise only causes a fallback.
        tolerance = self.tolerance if backend is self.reference else self.tolerance / 10
        return all(
            self.comparator.are_close(actual.select_rows(order.cpu()), expected, tolerance) for actual in variant_scores
        )

    def _compute_scores(self, backend: Backend, samples: Tensor, min_batch_count: int = 1) -> Scores:
        return Scores.concatenate_rows(
            [
                backend.adapt_reader(self.reader).read_scores(backend.run_full_precision(batch.clone()), len(batch))
                for batch in self.batch_sizer.split_samples(samples, min_batch_count)
            ]
        )
