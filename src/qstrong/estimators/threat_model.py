"""The threat model as text: which perturbations a certified radius covers, and in which units."""

from typing import Any

import numpy as np
lazy from sklearn.model_selection import KFold, cross_val_score
lazy from sklearn.tree import DecisionTreeClassifier

from qstrong.data import Preprocessor
from qstrong.utils.subsampling import sample_row_indices

_MAX_ROW_COUNT = 5_000


def describe_threat_model(
    preprocessor: Preprocessor, encoded_inputs: Any, labels: np.ndarray, rng: np.random.Generator
) -> str:
    """Return the text of `coverage_`.

    If some features are unperturbed, it states how well they alone predict `labels`, because a radius does not cover
    their contribution to the prediction.
    """
    if len(preprocessor.shape) == 3:
        _, height, width = preprocessor.shape
        return f"A radius is an ℓ₂ distance between {height} × {width} images, with {preprocessor.units}."
    statement = f"A radius is an ℓ₂ distance over the numeric columns, in {preprocessor.units}."
    if preprocessor.perturbation_mask is None:
        return statement

    row_indices = sample_row_indices(len(labels), _MAX_ROW_COUNT, rng)
    unperturbed_features = encoded_inputs[row_indices][:, ~preprocessor.perturbation_mask]
    folds = KFold(min(5, len(row_indices)), shuffle=True, random_state=0)
    tree = DecisionTreeClassifier(min_samples_leaf=5, random_state=0)
    accuracy = cross_val_score(tree, unperturbed_features, labels[row_indices], cv=folds).mean()
    majority_baseline = np.bincount(labels).max() / len(labels)

    categorical_columns = [
        name for name in preprocessor.held_fixed if name not in (*preprocessor.column_scales, *preprocessor.date_names)
    ]
    nullable_columns = [name for name in preprocessor.held_fixed if name in preprocessor.column_scales]
    descriptions = []
    if categorical_columns:
        descriptions.append(f"the categories of {', '.join(categorical_columns)}")
    if preprocessor.date_names:
        descriptions.append(f"the dates in {', '.join(preprocessor.date_names)}")
    if nullable_columns:
        descriptions.append(f"which values of {', '.join(nullable_columns)} are missing")
    return (
        f"{statement} Held fixed, and therefore not certified: {'; '.join(descriptions)}. These features alone predict "
        f"{accuracy:.0%} of the labels; the majority class has {majority_baseline:.0%}."
    )
