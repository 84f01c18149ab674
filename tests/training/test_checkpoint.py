import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from qstrong import QStrongClassifier
from qstrong.estimators import job_fingerprint
from qstrong.exceptions import CorruptModelError
from qstrong.training import checkpoint, fitting, loop

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
Y = (X + RNG.normal(size=X.shape) / 2).argmax(1)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Fit with a checkpoint after every epoch. Return the classifier, or None if interrupted, and the step count."""
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(fitting, "is_small_input", lambda shape: False)  # The network's `pred_probs` must resume too.
    run_step = loop._Trainer.run_step

    def run_fit(stop_after=None, x=X, directory=tmp_path, **parameters):
        step_count = 0

        def run_counted_step(*arguments):
            nonlocal step_count
            if step_count == stop_after:
                raise KeyboardInterrupt
            run_step(*arguments)
            step_count += 1

        monkeypatch.setattr(loop._Trainer, "run_step", run_counted_step)
        try:
            classifier = QStrongClassifier(epochs=5, **{"random_state": 0, "backbone": "mlp", **parameters})
            return classifier.fit(x, Y, directory), step_count
        except KeyboardInterrupt:
            return None, step_count

    return run_fit


@pytest.mark.parametrize(("random_state", "backbone"), [(0, "mlp"), (None, "mlp"), (None, "tabular")])
def test_resumed_fit_equals_uninterrupted_fit(fit, random_state, backbone, device):
    fit = functools.partial(fit, backbone=backbone)
    np.random.seed(1)
    uninterrupted, total_step_count = fit(directory=None, random_state=random_state, device=device)
    np.random.seed(1)
    fit(stop_after=7, random_state=random_state, device=device)
    resumed, resumed_step_count = fit(random_state=random_state, device=device)
    assert (total_step_count, resumed_step_count) == (10, 4)
    np.testing.assert_allclose(resumed.predict_proba(X), uninterrupted.predict_proba(X), atol=1e-6)
    pd.testing.assert_frame_equal(resumed.history_, uninterrupted.history_)
    pd.testing.assert_frame_equal(resumed.label_issues_, uninterrupted.label_issues_)
    assert fit(random_state=random_state, device=device)[1] == 0


def test_resumed_fit_restores_the_clipping_window(fit):
    fit = functools.partial(fit, loss="huber", batch_size=8, quantile=(0.9, 0.8))
    uninterrupted, total_step_count = fit(directory=None)
    fit(stop_after=total_step_count // 2)
    resumed, resumed_step_count = fit()
    assert resumed_step_count < total_step_count
    pd.testing.assert_frame_equal(resumed.history_, uninterrupted.history_)


def test_different_job_neither_uses_nor_deletes_the_checkpoint(fit):
    fit(stop_after=7)
    assert fit(x=np.vstack([X[:-1], X[:1]]))[1] == fit(learning_rate=0.01)[1] == 10
    assert fit(progress=False, radii=(0, 0.1))[1] == 4


@pytest.mark.parametrize("byte_count", [0, 10, 5_000])
def test_truncated_checkpoint_raises_with_its_path(fit, tmp_path, byte_count):
    fit(stop_after=3)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(CorruptModelError, match=f"{path.name} is corrupt"):
        fit()


@pytest.mark.parametrize(
    "parameters",
    [
        {"learning_rate": np.float64(0.01), "weight_decay": np.float32(0.5), "batch_size": np.int64(64)},
        {"loss": np.str_("huber"), "quantile": (np.float64(0.9), np.float64(0.8)), "random_state": np.int64(0)},
    ],
)
def test_numpy_scalar_parameters_resume_like_python_ones(fit, parameters):
    fit(stop_after=7, **parameters)
    assert fit(**parameters)[1] == 4
    builtin_parameters = {name: np.asarray(value).tolist() for name, value in parameters.items()}
    assert fit(**builtin_parameters)[1] == 0


class Backbone(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.function = nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        (lambda module, x: module.linear(x).relu(), lambda module, x: module.linear(x).tanh()),
        (lambda module, x: module.linear(x) * 2, lambda module, x: module.linear(x) * 2.001),
        (lambda module, x: module.linear(x) - x, lambda module, x: x - module.linear(x)),
        (lambda module, x: x * torch.tensor([1, 2, 3]).to(x), lambda module, x: x * torch.tensor([3, 2, 1]).to(x)),
        (lambda module, x: module.linear(x), lambda module, x: module.linear(x).detach()),
        (
            lambda module, x: torch.dropout(x, 0.1, module.training),
            lambda module, x: torch.dropout(x, 0.2, module.training),
        ),
    ],
    ids=["activation", "scalar", "data flow", "constant tensor", "gradient", "training mode"],
)
def test_changed_forward_does_not_reuse_the_checkpoint(fit, original, changed):
    fit(stop_after=7, backbone=Backbone(original))
    assert fit(backbone=Backbone(changed))[1] == 10
    assert fit(backbone=Backbone(original))[1] == 4


def test_memory_addresses_of_operator_arguments_are_not_in_the_fingerprint():
    handles = []  # Keep them alive, so that each call's handle has a different address.

    def profile_linear(module, x):
        with torch.profiler.record_function("linear") as handle:
            handles.append(handle)
            return module.linear(x)

    arguments = (X.astype(np.float32), Y, {}, Backbone(profile_linear))
    assert len({job_fingerprint.compute_job_fingerprint(*arguments) for _ in range(3)}) == 1


def test_changed_pretrained_weights_change_the_fingerprint(pretrained_directory):
    from safetensors.torch import load_file, save_file

    path, arguments = pretrained_directory / "model.safetensors", (X, Y, {}, str(pretrained_directory))
    original = job_fingerprint.compute_job_fingerprint(*arguments)
    assert job_fingerprint.compute_job_fingerprint(*arguments) == original
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)
    assert job_fingerprint.compute_job_fingerprint(*arguments) != original


def test_checkpoint_of_another_layout_version_is_not_used(fit, monkeypatch):
    fit(stop_after=7)
    monkeypatch.setattr(job_fingerprint, "CHECKPOINT_LAYOUT_VERSION", -1)
    assert fit()[1] == 10


def test_save_deletes_the_checkpoints_in_the_model_directory(fit, tmp_path):
    fit(stop_after=7, learning_rate=0.01)
    fit()[0].save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_checkpoint_keys_match_the_layout_version(fit, tmp_path):
    """If this fails, increment `CHECKPOINT_LAYOUT_VERSION` and update the expected values."""
    fit()
    (path,) = tmp_path.iterdir()
    state = torch.load(path)["state"]
    noise_model_keys = {"transition_matrix", "is_class_checked", "calibration"}
    assert checkpoint.CHECKPOINT_LAYOUT_VERSION == 8
    assert set(state) == {"network", "optimizer", "label_noise", "running_metrics", "history", "clipper"}
    assert set(state["label_noise"]) == {"pred_probs", "network_generalizes", "posterior_weight", "noise_model"}
    assert set(state["label_noise"]["noise_model"]) == noise_model_keys
