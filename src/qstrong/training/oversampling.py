"""Oversampling of classes that most batches would otherwise lack.

A network that sees such a class once in many steps can saturate on the other classes before it learns it. Repeating
the class r times multiplies its prior by r, so the label loss adds log r to its logit (logit adjustment). The network's
own logits then still estimate the probabilities under the true class frequencies.
"""

import numpy as np

_MIN_ROWS_PER_BATCH = 2
# Limits the repeated rows of all classes together, as a fraction of the training rows.
_MAX_REPEATED_FRACTION = 0.25


def compute_repeat_counts(labels: np.ndarray, class_count: int, batch_size: int) -> np.ndarray:
    """Return, for each class, how many times an epoch visits each of its rows."""
    min_class_size = len(labels) * min(_MIN_ROWS_PER_BATCH / batch_size, _MAX_REPEATED_FRACTION / class_count)
    class_sizes = np.bincount(labels, minlength=class_count).clip(1)
    return (min_class_size // class_sizes).clip(1).astype(np.int64)
