"""Estimators that have only a base classifier. They skip `fit`, which takes minutes with 1,000 classes."""

import numpy as np
import torch
import torch.nn.functional as F

from qstrong import QStrongClassifier
from qstrong.data import fit_encoding
from qstrong.models import QStrongNetwork


def build_untrained_classifier(x, class_count, backbone="auto"):
    """Return a classifier that can predict on inputs like `x`, with a randomly initialized network."""
    classifier = QStrongClassifier()
    classifier.preprocessor_, classifier.classes_ = fit_encoding(x), np.arange(class_count)
    classifier.network_ = QStrongNetwork.from_backbone(backbone, classifier.preprocessor_.shape, class_count).eval()
    return classifier


def train_base_classifier(x, labels, step_count, backbone="auto", batch_size=128):
    """Return a classifier trained with plain cross-entropy on `labels`, which are class indices."""
    classifier = build_untrained_classifier(x, labels.max() + 1, backbone)
    network, inputs = classifier.network_.train(), torch.tensor(classifier.encode_inputs(x))
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=step_count)
    for indices in torch.randint(len(inputs), (step_count, batch_size)):
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[indices]).logits, torch.from_numpy(labels)[indices]).backward()
        optimizer.step()
        scheduler.step()
    network.eval().zero_grad()
    return classifier
