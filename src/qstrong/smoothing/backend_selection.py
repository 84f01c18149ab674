"""Selecting the backend that sampling uses, with a logged fallback to the eager backend."""

import logging
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.backends import Backend
from qstrong.smoothing.equivalence import EquivalenceChecker
from qstrong.smoothing.model_validation import BATCH_DEPENDENCE_MESSAGE
from qstrong.utils.messages import format_option

logger = logging.getLogger(__name__)


class BackendSelector:
    """Holds the current `backend`: the reference, or another backend for as long as it passes the equivalence check.

    `validation_noise` is added to the inputs in those checks. Its predictions are never counted. The checks run on the
    certified inputs, so unless `allows_fallback`, a failed one raises instead of changing the classifier.
    """

    def __init__(self, checker: EquivalenceChecker, validation_noise: Tensor, allows_fallback: bool) -> None:
        self._checker, self._validation_noise, self._allows_fallback = checker, validation_noise, allows_fallback
        self.backend = self._eager_backend = checker.reference

    def with_reference(self, reference: Backend) -> BackendSelector:
        """Return a selector with the same checks, whose backend is `reference`."""
        checker = replace(self._checker, reference=reference)
        return BackendSelector(checker, self._validation_noise, self._allows_fallback)

    def pin_backend(self, backend: Backend) -> None:
        """Select `backend`, a classifier of its own, permanently. It is then checked only against itself."""
        self.backend, self._checker = backend, replace(self._checker, reference=backend)

    def try_backend(
        self, name: str, build_backend: Callable[[], Backend], example_input: Tensor, is_required: bool
    ) -> None:
        """Select `build_backend()` if it runs and matches the reference around `example_input`, a batch of one."""
        noise, is_available = self._validation_noise, False
        try:
            backend = build_backend()
            # The equivalence check runs at full precision, so run the sampling precision once too. Whether that
            # raises decides the backend, so the batch must not depend on the certified input.
            backend.adapt_reader(self._checker.reader).read_scores(backend.run_batch(noise.clone()), len(noise))
            is_available = True
            is_equivalent = self._checker.is_equivalent(backend, example_input, noise)
        except Exception as error:  # Copying and running a rewritten model executes arbitrary code of the caller.
            if is_required or (is_available and not self._allows_fallback):
                raise UnsupportedModelError(f"The {name} backend cannot run this model: {error}") from error
            logger.info("The %s backend is unavailable; using the eager backend: %s", name, repr(error))
            return
        if is_equivalent:
            self.backend = backend
        else:
            self._fall_back(name, "the first input")

    def verify_backend(self, inputs: Tensor) -> None:
        """Check `backend` on noise samples of every input, and fall back to the reference if it differs.

        Raises `UnsupportedModelError` if the reference itself depends on the batch at these inputs.
        """
        while not self._checker.batch_sizer.retry_on_oom(lambda: self._is_equivalent(inputs)):
            if self.backend is self._checker.reference:
                raise UnsupportedModelError(BATCH_DEPENDENCE_MESSAGE)
            self._fall_back(self.backend.name, f"a group of {len(inputs)} inputs")

    def run_eager_backend(self, example_input: Tensor) -> None:
        """Run the caller's model around `example_input`, a batch of one, for its side effects."""
        self._eager_backend.run_full_precision(example_input + self._validation_noise[:2])

    def _fall_back(self, name: str, location: str) -> None:
        if not self._allows_fallback:
            raise UnsupportedModelError(
                f"The {name} backend failed the equivalence check on {location}: it does not compute this model, or "
                f"the model depends on its batch. Set {format_option('backend')} to 'eager', without int8."
            )
        logger.info("The %s backend failed the equivalence check on %s; using the eager backend.", name, location)
        self.backend = self._checker.reference

    def _is_equivalent(self, inputs: Tensor) -> bool:
        # Rounding can change a discontinuous output, but rarely under two different pairs of noise samples.
        noise_pairs = self._validation_noise.split(2)[:2]
        return any(self._checker.is_equivalent(self.backend, inputs, noise) for noise in noise_pairs)
