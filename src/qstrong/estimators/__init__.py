"""The scikit-learn classifier with saving and loading, and the search for label issues."""

from qstrong.estimators.classifier import QStrongClassifier, load
from qstrong.estimators.label_issues import find_label_issues

__all__ = ["QStrongClassifier", "find_label_issues", "load"]
