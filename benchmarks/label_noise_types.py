"""The types of label noise that the benchmarks inject. Each changes exactly `noise_rate` of the labels."""

import numpy as np
from scipy.special import softmax
from scipy.stats import rankdata

from qstrong.data import flip_labels

NOISE_TYPES = ("uniform", "class-pair", "feature-dependent")


def inject_label_noise(noise_type, features, labels, noise_rate, rng):
    """Return noisy class indices. `features` is a numeric matrix, which only feature-dependent noise reads.

    Class-pair noise moves a label to the next class. With two classes that equals uniform noise, so there one class is
    flipped three times as often as the other. In feature-dependent noise, a row's chance of a flip is proportional to
    its rank on a random projection of the features. Other projections set the new class, as in Xia et al. (2020).
    """
    class_count, row_count = labels.max() + 1, len(labels)
    if noise_type == "uniform":
        return flip_labels(labels, class_count, noise_rate, rng)
    if noise_type == "class-pair":
        flip_weights = np.where(labels == rng.integers(2), 3.0, 1.0) if class_count == 2 else np.ones(row_count)
        # No class may lose most of its labels, or the true class would not be identifiable.
        flip_weights = flip_weights.clip(max=1.75 * flip_weights.mean())
        flipped_labels = (labels + 1) % class_count
    else:
        ranks = rankdata(features, axis=0) / row_count
        standardized = (ranks - ranks.mean(0)) / np.sqrt(ranks.var(0).sum())
        flip_weights = rankdata(standardized @ rng.normal(size=features.shape[1]))
        projections = rng.normal(size=(class_count, features.shape[1], class_count))
        logits = np.empty((row_count, class_count))
        for class_index in range(class_count):
            logits[labels == class_index] = 2 * standardized[labels == class_index] @ projections[class_index]
        logits[np.arange(row_count), labels] = -np.inf
        flipped_labels = rng.multinomial(1, softmax(logits, 1)).argmax(1)
    row_indices = rng.choice(row_count, round(noise_rate * row_count), False, flip_weights / flip_weights.sum())
    noisy_labels = labels.copy()
    noisy_labels[row_indices] = flipped_labels[row_indices]
    return noisy_labels
