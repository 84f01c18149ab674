"""Finding label issues from features, predicted probabilities or texts."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from qstrong.data import encode_labels, find_text_columns, fit_encoding
from qstrong.estimators.arguments import check_row_count, draw_seed, get_pandas_index
from qstrong.estimators.classifier import QStrongClassifier
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.label_noise import (
    LabelPosterior,
    OutOfSamplePipeline,
    build_issue_frame,
    check_same_index,
    check_verified_mask,
    compute_text_features,
    read_pred_probs,
)
from qstrong.models import PretrainedBackbone, is_pretrained, is_small_input
from qstrong.utils.devices import resolve_device
from qstrong.utils.messages import format_items, format_option


def find_label_issues(
    labels: Any,
    *,
    features: Any = None,
    pred_probs: Any = None,
    texts: Any = None,
    verified_mask: Any = None,
    backbone: str | nn.Module = "auto",
    text_model: str = "auto",
    device: str | None = None,
    progress: bool | None = None,
    random_state: int | np.random.RandomState | None = None,
    **training_parameters: Any,
) -> pd.DataFrame:
    """Estimate the probability that each label is incorrect. Give one of `features`, `pred_probs` and `texts`.

    Args:
        labels: One label per row, of at least two classes.
        features: A table or a batch of images, as for `QStrongClassifier.fit`. Columns of free text are used as text.
            A network is trained only for images of at least 16 pixels a side without a pretrained `backbone`.
        pred_probs: Out-of-sample class probabilities, as from `cross_val_predict`. The columns are the sorted classes,
            unless a DataFrame's column names or integer labels identify them.
        texts: One string per row.
        verified_mask: True for each row whose label is known to be correct. Such rows inform the estimate and are
            never flagged.
        backbone: For images, as in `QStrongClassifier`. A pretrained model, such as "facebook/dinov2-small", is the
            most accurate choice for photographs.
        text_model: The name or directory of a sentence-transformers model, which is used together with TF-IDF, or
            "tfidf" for TF-IDF alone. "auto" is an English model if the extra `text` is installed, else "tfidf".
        device: A PyTorch device. The default is a CUDA GPU if there is one, and otherwise the CPU.
        progress: Whether to show progress bars. By default they are shown in terminals and notebooks.
        random_state: Seeds the predictors.
        **training_parameters: Other parameters of `QStrongClassifier`, which apply if a network is trained.

    Returns:
        A row per label, in the order and with the index of the inputs. `score` is the probability that the `given`
            label is incorrect, `is_issue` whether the row deserves review, and `suggested` an issue's most probable
            other class. Where `is_checked` is false, the inputs give no evidence on the label, and `score` is 0.

    Raises:
        InvalidParameterError: A parameter is invalid, or not exactly one kind of input is given.
        InvalidDataError: An input is malformed, a row has several labels, or the lengths differ.
        UnsupportedModelError: `backbone` or `text_model` cannot be loaded.
        MissingDependencyError: `backbone` or `text_model` needs an extra that is not installed.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> import qstrong
        >>> X, y = load_wine(return_X_y=True)
        >>> y[[3, 100, 150]] = [2, 0, 1]
        >>> issues = qstrong.find_label_issues(y, features=X, random_state=0)
        >>> issues.query("is_issue")[["given", "suggested"]]
             given  suggested
        3        2          0
        100      0          1
        150      1          2

    References:
        Northcutt, Jiang and Chuang (2021), "Confident Learning: Estimating Uncertainty in Dataset Labels".
    """
    all_inputs = {"features": features, "pred_probs": pred_probs, "texts": texts}
    given_inputs = {name: value for name, value in all_inputs.items() if value is not None}
    if len(given_inputs) != 1:
        raise InvalidParameterError(
            f"Give exactly one of features=, pred_probs= and texts=, not {format_items(given_inputs) or 'none'}."
        )
    if unknown_names := training_parameters.keys() - QStrongClassifier().get_params().keys():
        raise InvalidParameterError(f"find_label_issues has no parameter {format_items(sorted(unknown_names))}.")
    index = get_pandas_index(*given_inputs.values(), labels)
    if index is not None and index.equals(pd.RangeIndex(len(index))):
        index = get_pandas_index(labels, *given_inputs.values()) if pred_probs is not None else index
    check_same_index("labels", labels, index)
    classes, class_indices = encode_labels(labels, index, check_class_count=pred_probs is None)
    verified_mask = check_verified_mask(verified_mask, len(class_indices), index)
    seed, torch_device = draw_seed(random_state), resolve_device(device)

    if pred_probs is not None:
        _reject_image_backbone(backbone, "pred_probs")
        get_log_probs = read_pred_probs(pred_probs, classes, len(class_indices))
        posterior = LabelPosterior(class_indices, len(classes), get_log_probs, verified_mask, torch.device("cpu"))
        if len(classes) > 1:
            posterior.fit()
        return build_issue_frame(posterior, classes, index)

    features, text_columns = (None, [_convert_to_strings(texts)]) if features is None else _split_text_columns(features)
    inputs: Any = None if features is None else fit_encoding(features).transform_lazily(features)
    check_row_count(next(iter(given_inputs)), len(text_columns[0] if inputs is None else inputs), len(class_indices))
    if inputs is None or inputs.ndim == 2:
        _reject_image_backbone(backbone, "a table or texts")
        table, embeddings = inputs, []
        if text_columns:
            joined_texts = ["\n".join(cells) for cells in zip(*text_columns, strict=True)]
            embeddings = compute_text_features(joined_texts, text_model, torch_device, seed, progress)
    elif isinstance(backbone, str) and is_pretrained(backbone):
        encoder = PretrainedBackbone.from_pretrained(backbone, inputs.shape[1:]).to(torch_device)
        table, embeddings = None, [encoder.extract_features(inputs, progress=progress).cpu().numpy()]
    elif is_small_input(inputs.shape[1:]):
        table, embeddings = None, [np.asarray(inputs).reshape(len(inputs), -1)]
    else:
        classifier = QStrongClassifier(
            backbone=backbone, device=device, progress=progress, random_state=random_state, **training_parameters
        )
        return classifier.fit(features, labels, verified_mask=verified_mask).label_issues_
    pipeline = OutOfSamplePipeline(
        class_indices, table, embeddings, torch_device, verified_mask=verified_mask, seed=seed, progress=progress
    )
    return build_issue_frame(pipeline, classes, index)


def _reject_image_backbone(backbone: str | nn.Module, input_description: str) -> None:
    if isinstance(backbone, str) and backbone not in ("auto", "tabular", "mlp"):
        raise InvalidParameterError(
            f"{format_option('backbone', backbone)} takes images, not {input_description}. Omit it; a text encoder is "
            f"selected by {format_option('text_model')}."
        )


def _split_text_columns(features: Any) -> tuple[Any, list[list[str]]]:
    """Return `features` without its free-text columns, or None if no other remains, and those columns."""
    if not isinstance(features, pd.DataFrame) or not (names := find_text_columns(features)):
        return features, []
    other_columns = features.drop(columns=names)
    text_columns = [features[name].astype("str").fillna("").tolist() for name in names]
    return other_columns if other_columns.shape[1] else None, text_columns


def _convert_to_strings(texts: Any) -> list[str]:
    """Return `texts` as a list, with "" for a missing value."""
    cells = np.asarray(texts, dtype=object)
    cells = cells[:, 0] if cells.ndim == 2 and cells.shape[1] == 1 else cells
    if cells.ndim != 1 or not all(isinstance(cell, str) for cell in cells[~pd.isna(cells)]):
        raise InvalidDataError("texts must have one string per row. Pass a table or embeddings as features=.")
    return np.where(pd.isna(cells), "", cells).tolist()
