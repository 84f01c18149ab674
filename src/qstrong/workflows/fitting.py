"""Loading a command's training data, corrupting it on request, and fitting a classifier to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qstrong.config import CorruptionConfig, DataSourceConfig
from qstrong.data import Dataset, encode_labels, flip_labels, load_training_data, spoil_inputs
from qstrong.estimators import QStrongClassifier
from qstrong.models import is_pretrained

_PRETRAINED_IMAGE_SIZE = 224


@dataclass(frozen=True)
class LabeledSourceConfig(DataSourceConfig):
    """A source of labeled data. `verified` are files of verified labels; see `load_training_data` for the others."""

    verified: Sequence[Path] = ()
    skip_unlabeled: bool = False
    text: str | None = None
    with_text: bool = False

    @property
    def input_paths(self) -> list[str | Path]:
        return [self.data, *self.verified]


def load_dataset(source: LabeledSourceConfig, parameters: dict[str, Any]) -> Dataset:
    """Load `source` for an estimator with `parameters`, whose backbone determines the default image size."""
    image_size = source.image_size
    if image_size is None and is_pretrained(parameters.get("backbone")):
        image_size = _PRETRAINED_IMAGE_SIZE
    return load_training_data(
        source.data,
        target=source.target,
        text=source.text,
        drop=source.drop,
        keep=source.keep,
        image_size=image_size,
        with_text=source.with_text,
        skip_unlabeled=source.skip_unlabeled,
    )


def corrupt_dataset(dataset: Dataset, corruption: CorruptionConfig, seed: int) -> Dataset:
    """Return `dataset` with injected label noise and input noise, and a note on each. No verified label is flipped."""
    if flip_fraction := corruption.label_noise:
        classes, class_indices = encode_labels(dataset.y)
        rows, qualifier = (
            (slice(None), "") if dataset.verified_mask is None else (~dataset.verified_mask, "unverified ")
        )
        class_indices[rows] = flip_labels(class_indices[rows], len(classes), flip_fraction, np.random.default_rng(seed))
        dataset = replace(dataset, y=classes[class_indices]).add_notes(
            f"Flipped {100 * flip_fraction:g}% of the {qualifier}training and validation labels."
        )
    if corruption.input_noise or corruption.outliers:
        noisy_inputs = spoil_inputs(dataset.x, corruption.input_noise, corruption.outliers, seed)
        dataset = replace(dataset, x=noisy_inputs).add_notes(
            f"Added Student's t noise of scale {corruption.input_noise:g} to the training and validation inputs, and "
            f"made {100 * corruption.outliers:g}% of their values gross outliers."
        )
    return dataset


def fit_classifier(
    dataset: Dataset, parameters: dict[str, Any], checkpoint_directory: Path | None = None
) -> QStrongClassifier:
    """Return `QStrongClassifier(**parameters)` fitted to `dataset`."""
    # The model records the name of the series, by which `certify` finds the label column in another file.
    labels = pd.Series(dataset.y, name=dataset.target)
    return QStrongClassifier(**parameters).fit(
        dataset.x, labels, checkpoint_directory, verified_mask=dataset.verified_mask
    )
