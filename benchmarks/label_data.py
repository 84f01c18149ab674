"""Datasets and splits for the label-noise benchmarks. Every method gets the same noisy labels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import train_test_split
from statsmodels.datasets import anes96, modechoice

from qstrong.data import encode_labels, flip_labels, load_training_data
from qstrong.models import PretrainedBackbone


class NoisySplit(NamedTuple):
    train_x: Any
    noisy_labels: np.ndarray
    true_labels: np.ndarray
    test_x: Any
    test_y: np.ndarray


def load_small_dataset(name, data_directory):
    """Return inputs and class indices. Penguins and Titanic are seaborn's files, in `data_directory`/tables."""
    if name in ("penguins", "titanic"):
        target = "species" if name == "penguins" else "survived"
        dataset = load_training_data(Path(data_directory, "tables", f"{name}.csv"), target=target)
        return dataset.x, encode_labels(dataset.y)[1]
    if name == "digits":
        dataset = load_training_data("digits")
        return dataset.x, dataset.y
    if name == "diabetes":  # Imbalanced: the positives are the sixth of the patients whose disease progressed most.
        x, progression = datasets.load_diabetes(return_X_y=True)
        return x, (progression > np.quantile(progression, 5 / 6)).astype(int)
    if name == "election":  # The 1996 American National Election Study, from statsmodels.
        survey = anes96.load_pandas().data
        return survey.drop(columns=["vote", "PID"]), survey["vote"].to_numpy(int)
    if name == "travel":  # Greene's travel mode choice data, from statsmodels. The label is one of four modes.
        table = modechoice.load_pandas().data.pivot(index="individual", columns="mode")
        x = np.column_stack([table[["invc", "invt"]], table["hinc"][1], table["psize"][1]])
        return x, table["choice"].to_numpy().argmax(1)
    if name == "gaussians":
        return datasets.make_blobs(1_000, centers=[[0, 0], [1.5, 0.5]], random_state=7)
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def build_noisy_split(x, y, noise, seed):
    """Return a stratified 70/30 split. `noise` is a symmetric noise rate, or "pairs" for 30% pair-flip noise."""
    train_x, test_x, train_y, test_y = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    rng = np.random.default_rng(seed)
    if noise == "pairs":
        noisy_labels = np.where(rng.random(len(train_y)) < 0.3, np.minimum(train_y ^ 1, train_y.max()), train_y)
    else:
        noisy_labels = flip_labels(train_y, train_y.max() + 1, noise, rng)
    return NoisySplit(train_x, noisy_labels, train_y, test_x, test_y)


def load_cifar10n_splits(cifar10_directory, human_labels_path, feature_cache_path):
    """Return a split for each of two CIFAR-10N label sets: DINOv2 features of 3,000 training and 1,000 test images."""
    dataset = load_training_data(cifar10_directory)
    train, test = dataset.take(slice(3_000)), dataset.test.take(slice(1_000))
    if not Path(feature_cache_path).exists():
        images = np.concatenate([train.x, test.x])
        images = images if images.shape[1] == 3 else images.transpose(0, 3, 1, 2)
        encoder = PretrainedBackbone.from_pretrained("facebook/dinov2-small")
        np.save(feature_cache_path, encoder.extract_features(images.astype(np.float32) / 255).numpy())
    features, human_labels = np.load(feature_cache_path), np.load(human_labels_path)
    return {
        name: NoisySplit(features[:3_000], human_labels[name][:3_000].astype(int), train.y, features[3_000:], test.y)
        for name in ("aggre_label", "worse_label")
    }


def convert_to_matrices(split):
    """Return the training and test inputs for scikit-learn: flattened images, or a one-hot, median-imputed table."""
    if not isinstance(split.train_x, pd.DataFrame):
        return [x.reshape(len(x), -1) for x in (split.train_x, split.test_x)]
    medians = split.train_x.median(numeric_only=True)
    matrix = pd.get_dummies(pd.concat([split.train_x, split.test_x]).fillna(medians)).to_numpy(float)
    return matrix[: len(split.train_x)], matrix[len(split.train_x) :]
