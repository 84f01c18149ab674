import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

from qstrong import QStrongClassifier


@pytest.fixture(scope="session")
def classifier_and_data():
    """A fitted classifier, its training table with one categorical column, and the string labels."""
    points, class_indices = make_blobs(150, centers=6 * np.eye(3), random_state=0)
    frame = pd.DataFrame(points).add_prefix("x").assign(site=["a", "b"] * 75)
    labels = np.array(["u", "v", "w"])[class_indices]
    return QStrongClassifier(epochs=25, random_state=0).fit(frame, labels), frame, labels
