"""Label-noise estimation without clean labels.

1. Predictors give each row class probabilities that do not just repeat its label (`out_of_sample.py`).
2. The noise model pools them, and estimates the noise transition matrix (`noise_model.py`).
3. Bayes' rule gives a posterior over each row's true class (`posterior.py`). It is the network's training target
   (`pipeline.py`), and scores the label issues (`label_issues.py`).
"""

from qstrong.label_noise.label_issues import build_issue_frame, estimate_noise_rate, summarize_label_issues
from qstrong.label_noise.network_pipeline import NetworkPipeline
from qstrong.label_noise.out_of_sample_pipeline import OutOfSamplePipeline
from qstrong.label_noise.pipeline import LabelNoisePipeline
from qstrong.label_noise.posterior import LabelPosterior, check_same_index, check_verified_mask
from qstrong.label_noise.pred_probs import read_pred_probs
from qstrong.label_noise.text_features import compute_text_features

__all__ = [
    "LabelNoisePipeline",
    "LabelPosterior",
    "NetworkPipeline",
    "OutOfSamplePipeline",
    "build_issue_frame",
    "check_same_index",
    "check_verified_mask",
    "compute_text_features",
    "estimate_noise_rate",
    "read_pred_probs",
    "summarize_label_issues",
]
