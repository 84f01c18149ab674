"""The attributes of certificates, and the errors for invalid input."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import norm

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import QStrongError, UncertifiableRadiusWarning
from qstrong.smoothing import build_radius_grid
from tests.smoothing.models import build_linear_model

SMOOTHED = Smoothed(build_linear_model([1.0]), 0.5)
X = torch.tensor([[1.0], [-0.3]])


def test_abstention_is_incorrect_and_has_no_prediction():
    certificates = SMOOTHED.certify(torch.tensor([[1.0]] + [[0.0]] * 9), n=1_000, seed=0)
    assert certificates.label.tolist() == [1] + [-1] * 9
    assert certificates.prediction.tolist() == [1] + [None] * 9
    for y in ([1] * 10, torch.tensor([1] + [-1] * 9)):
        assert certificates.accuracy(y, [0, 0.5, 1.1]).tolist() == [0.1, 0.1, 0]
    assert certificates.to_frame()["prediction"].tolist() == [1] + [None] * 9


def test_predict_equals_the_label_at_radius_0():
    assert (
        SMOOTHED.predict(X.numpy(), seed=3).tolist() == SMOOTHED.certify(X, radii=[0], seed=3).label.tolist() == [1, 0]
    )


def test_non_native_byte_order_is_accepted():
    assert SMOOTHED.predict(X.numpy().astype(">f4"), seed=3).tolist() == [1, 0]


def test_insufficient_n_error_states_the_required_n():
    with pytest.raises(QStrongError, match=r"Nothing can be certified.*n ≥ 10\b"):
        SMOOTHED.certify(X, n=5)
    assert SMOOTHED.certify(5 * X[:1], n=10).label == 1


def test_uncertifiable_radius_is_reported():
    with pytest.warns(UncertifiableRadiusWarning, match=r"Radius 1.5 is not certifiable.*1\.232.*n ≥ 5,114"):
        certificates = SMOOTHED.certify(X, n=1_000, radii=[0, 1.5])
    with pytest.warns(UncertifiableRadiusWarning, match="not certifiable"):
        assert certificates.accuracy([1, 0]).tolist() == [1, 0]
    with pytest.raises(QStrongError, match="not certifiable"):
        SMOOTHED.certify(X, radii=[100])


def test_default_thresholds_are_one_half():
    assert GapSchedule((1.0, 0.5, 0.2)) == GapSchedule((1.0, 0.5, 0.2), thresholds=np.array([0.5, 0.5]))


@pytest.mark.parametrize(("sigmas", "expected_level"), [((1.0, 0.25), 0), ((1.0, 0.75), 1)])
def test_thresholds_reduce_the_maximum_certifiable_radius(sigmas, expected_level):
    smoothed = SMOOTHED.with_sigma(GapSchedule(sigmas, kappa=1, beta=0, thresholds=(0.9,)))
    expected = sigmas[expected_level] * (norm.ppf(0.001 ** (1 / 1_000)) - norm.ppf([0.9, 0.5][expected_level]))
    certificates = smoothed.certify([[20.0]], n=1_000)
    assert certificates.reach == pytest.approx(expected) == certificates.radius[0]
    with pytest.warns(UncertifiableRadiusWarning, match=rf"τ = 0\.9.*radius is {expected:.4g}"):
        certificates = smoothed.certify([[20.0]], n=1_000, radii=[0.99 * expected, 1.01 * expected])
    assert certificates.radius[0] > 0.99 * expected
    assert build_radius_grid(smoothed.schedule, certificates.sampling) == tuple(np.arange(0, expected, 0.5))


def test_early_stopped_accuracy_is_limited_to_the_target_radii():
    certificates = SMOOTHED.certify(X, radii=np.array([0.5, 0]))
    assert certificates.radii == (0, 0.5)
    assert certificates.accuracy([1, 0], [0.5]) == 0.5
    with pytest.raises(QStrongError, match="stopped early"):
        certificates.accuracy([1, 0], [0.25])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Smoothed(build_linear_model([1.0]), 0), "sigma must be"),
        (lambda: Smoothed(build_linear_model([1.0]), float("nan")), "sigma must be"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, precision="float8"), "precision must be"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, gap="spectral").certify(X), "needs an output with .gap"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, device="cuda:99").certify(X), "device"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, mask=[False]).certify(X), "nothing to certify"),
        (lambda: GapSchedule((0.5, 1.0)), "strictly decreasing"),
        (lambda: GapSchedule((1.0, 0.5), kappa=0), "kappa must be"),
        (lambda: GapSchedule((1.0, 0.5), thresholds=(0.49,)), "at least 0.5 and below 1"),
        (lambda: GapSchedule((1.0, 0.5), thresholds=(1,)), "at least 0.5 and below 1"),
        (lambda: GapSchedule((1.0, 0.5), thresholds=(np.nan,)), "at least 0.5 and below 1"),
        (lambda: GapSchedule((1.0, 0.5), thresholds=[(0.6, 0.7)]), "thresholds must be numbers"),
        (lambda: GapSchedule((1.0, 0.5), thresholds=(0.8, 0.7)), "but the last: 1, not 2"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, pass_sigma=0.5), "pass_sigma must be"),
        (lambda: SMOOTHED.sample_class_counts(X, [1.0], 10), "one level for each of the 2 inputs"),
        (lambda: SMOOTHED.certify(np.ones((2, 1), np.uint8)), "integers"),
        (lambda: SMOOTHED.certify(torch.tensor([[0.0], [torch.nan]])), "Input 1 holds NaN"),
        (lambda: SMOOTHED.certify(torch.ones(3)), "a batch"),
        (lambda: SMOOTHED.certify(X, alpha=1), "alpha must"),
        (lambda: SMOOTHED.certify(X, n=0), "n must"),
        (lambda: SMOOTHED.certify(X, radii=[-1]), "radii must"),
        (lambda: SMOOTHED.certify(X, n=100).accuracy([1]), "one label for each"),
        (lambda: SMOOTHED.certify(X, n=100).accuracy(["1", "0"]), "labels such as"),
        (lambda: SMOOTHED.calibrate(X, [0, 2], [0]), "class index"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], sample_weight=[1]), "sample_weight must"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], sample_weight=[1, -1]), "sample_weight must"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], sample_weight=[0, 0]), "sample_weight must"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], sample_weight=["a", "b"]), "sample_weight must"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], class_weight={0: 1}), "class_weight must"),
        (lambda: SMOOTHED.calibrate(X, [0, 1], [0], max_accuracy_loss=5), "max_accuracy_loss must"),
        (lambda: SMOOTHED.certify([[1.0], [1.0, 2.0]]), "x must be a rectangular array"),
        (lambda: SMOOTHED.certify(X, radii=["large"]), "radii must be numbers"),
        (lambda: SMOOTHED.certify(X, n=100).accuracy([[1], [0, 1]]), "y must be a rectangular array"),
        (lambda: Smoothed(build_linear_model([1.0]), 1, mask=[[True], [True, False]]), "mask must be"),
        (
            lambda: Smoothed(build_linear_model([1.0]).double(), 1, precision="bfloat16").certify(X),
            "needs a float32 model",
        ),
        (lambda: Smoothed("model.pt", 1), "model must be"),
        (lambda: GapSchedule((1.0, 0.5), beta="1"), "beta must be"),
    ],
)
def test_invalid_input_raises_with_the_cause(call, message):
    with pytest.raises(QStrongError, match=message):
        call()


def test_statistics_modules_do_not_import_torch():
    modules = ", ".join(f"qstrong.smoothing.{name}" for name in ("certified_accuracy", "sequential", "target_radii"))
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
