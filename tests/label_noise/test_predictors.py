import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from qstrong.label_noise import kernel_ridge, out_of_sample
from qstrong.label_noise.deduplication import find_unique_rows
from qstrong.label_noise.out_of_sample import predict_out_of_sample

CPU = torch.device("cpu")


def test_leave_one_out_predictions_equal_refitting_without_each_row(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_RBF_GAMMAS", (4.0,))
    monkeypatch.setattr(kernel_ridge, "_RIDGE_PENALTIES", (0.3,))
    x = torch.randn(20, 3)
    targets = torch.stack([x[:, 0] > 0, x[:, 0] <= 0], 1).float()
    reference = KernelRidge(alpha=0.3, kernel="rbf", gamma=4 / torch.cdist(x, x).square().mean().item())
    class_priors = targets.mean(0)
    expected = [
        reference.fit(x[is_train], (targets - class_priors)[is_train]).predict(x[~is_train])[0] + class_priors.numpy()
        for is_train in ~torch.eye(20, dtype=torch.bool)
    ]
    actual = kernel_ridge.predict_with_kernel_ridge(x, targets, 20, np.arange(20) % 2)[0]
    np.testing.assert_allclose(actual, np.maximum(expected, 0), atol=1e-3)


def test_lda_probabilities_match_scikit_learn():
    x, y = make_blobs(300, centers=2 * np.eye(3), random_state=0)
    fold_indices = np.arange(300) % 5
    actual = kernel_ridge._predict_lda_probabilities(torch.tensor(x), torch.tensor(np.eye(3)[y]), fold_indices)
    folds = PredefinedSplit(fold_indices)
    expected = cross_val_predict(LinearDiscriminantAnalysis(), x, y, cv=folds, method="predict_proba")
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("column_scale", [0, 1])
def test_no_predictor_reveals_a_random_label(column_scale):
    rng = np.random.default_rng(0)
    table, labels = column_scale * rng.normal(size=(600, 30)).astype(np.float32), rng.integers(2, size=600)
    for log_probs in predict_out_of_sample(labels, table, [], CPU, seed=0).log_probs:
        assert roc_auc_score(labels, log_probs.softmax(1)[:, 1].round(decimals=2)) < 0.58


def test_blocks_keep_the_order_of_the_rows(monkeypatch):
    monkeypatch.setattr(out_of_sample, "_MAX_BLOCK_ROW_COUNT", 100)
    x, y = make_blobs(250, centers=9 * np.eye(3), random_state=0)
    log_probs = predict_out_of_sample(y, x.astype(np.float32), [], CPU, seed=0).log_probs
    assert (log_probs.argmax(2).numpy() == y).mean(1).min() > 0.9


def test_unlabeled_rows_are_predicted_without_changing_the_other_predictions():
    x, y = make_blobs(400, centers=9 * np.eye(3), random_state=0)
    table, unlabeled_rows = np.split(x.astype(np.float32), [300])
    predictions = predict_out_of_sample(y[:300], table, [], CPU, seed=0, unlabeled_rows=unlabeled_rows)
    assert (predictions.unlabeled_log_probs.argmax(2).numpy() == y[300:]).mean(1).min() > 0.95
    expected = predict_out_of_sample(y[:300], table, [], CPU, seed=0).log_probs
    torch.testing.assert_close(predictions.log_probs, expected, atol=0.01, rtol=0)


def test_equal_rows_are_merged_only_if_their_labels_are_copies():
    rng = np.random.default_rng(0)
    features, labels = np.tile(rng.normal(size=(100, 3)), (2, 1)), np.tile(rng.integers(2, size=100), 2)
    labels[0] ^= 1
    unique_indices, inverse_indices = find_unique_rows(features, labels)
    assert unique_indices.tolist() == [*range(100), 100]
    assert (labels[unique_indices][inverse_indices] == labels).all()
    labels[:20] ^= 1
    assert len(find_unique_rows(features, labels)[0]) == 200
