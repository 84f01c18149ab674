import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_blobs
from torch import nn

import qstrong
from qstrong.estimators import serialization, storage
from qstrong.exceptions import (
    CorruptModelError,
    InputNotFoundError,
    InvalidParameterError,
    OutputConflictError,
    UnsupportedModelError,
)
from qstrong.models import Architecture, QStrongNetwork
from qstrong.smoothing import Calibration
from tests.smoothing.models import needs_int8

X, Y = make_blobs(90, centers=3 * np.eye(3), random_state=0)
FRAME = pd.DataFrame(X, [f"patient-{row}" for row in range(90)], list("abc")).assign(d=list("xy") * 45)
IMAGES = np.random.default_rng(0).integers(256, size=(20, 16, 16, 3), dtype=np.uint8)


def fit_classifier(x=FRAME, y=Y, **parameters):
    return qstrong.QStrongClassifier(epochs=4, random_state=0, **parameters).fit(x, y)


def assert_classifiers_equal(loaded, classifier, x):
    np.testing.assert_array_equal(loaded.predict(x), classifier.predict(x), strict=True)
    np.testing.assert_allclose(loaded.predict_proba(x), classifier.predict_proba(x), atol=1e-6)
    pd.testing.assert_frame_equal(*(model.certify(x[:6], n=300, seed=1).to_frame() for model in (loaded, classifier)))
    pd.testing.assert_frame_equal(loaded.history_, classifier.history_)
    assert loaded.smoothed_.calibration == classifier.smoothed_.calibration
    assert (loaded.smoothed_.precision, loaded.smoothed_.scales) == (classifier.precision, classifier.smoothed_.scales)


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier()


@pytest.mark.parametrize(
    ("x", "y", "parameters"),
    [
        (FRAME, np.array(["é", "b", "c"], dtype=object)[Y], {}),
        (FRAME, Y > 0, {"scale": {"a": 2.0}, "sigma": qstrong.GapSchedule((1.0, 0.5), 0.3, 2), "radii": (0, 1)}),
        (FRAME, pd.cut(Y, 3), {"sigma": 0.25}),
        (FRAME, Y, {"sigma": qstrong.GapSchedule((1.0, 0.5), 3.0, -1), "gate": "metric"}),
        (IMAGES, np.arange(20, dtype=np.uint8) % 2, {"precision": "bfloat16", "sigma": 0.25}),
        pytest.param(IMAGES, np.arange(20) % 2, {"precision": "int8", "sigma": 0.25}, marks=needs_int8),
        pytest.param(FRAME, Y, {"precision": "int8"}, marks=needs_int8),
    ],
)
def test_loaded_model_gives_equal_certificates_for_equal_seed(tmp_path, x, y, parameters):
    classifier = fit_classifier(x, y, **parameters)
    classifier.save(tmp_path / "model")
    loaded = qstrong.load(tmp_path / "model")
    assert_classifiers_equal(loaded, classifier, x)
    assert loaded.get_params() == classifier.get_params()


def test_custom_backbone_is_not_modified_and_is_required_to_load(tmp_path):
    def build_backbone(width=7):
        return nn.Sequential(nn.Linear(3, width), nn.Tanh())

    backbone = build_backbone()
    initial_weight = backbone[0].weight.clone()
    classifier = fit_classifier(X, backbone=backbone)
    assert backbone[0].weight.equal(initial_weight)
    classifier.save(tmp_path)
    assert_classifiers_equal(qstrong.load(tmp_path, backbone=build_backbone()), classifier, X)
    with pytest.raises(UnsupportedModelError, match="backbone=module"):
        qstrong.load(tmp_path)
    with pytest.raises(UnsupportedModelError, match="does not match"):
        qstrong.load(tmp_path, backbone=build_backbone(8))
    with pytest.raises(UnsupportedModelError, match="differs from the saved output"):
        qstrong.load(tmp_path, backbone=nn.Sequential(nn.Linear(3, 7), nn.Sigmoid()))


def test_pretrained_backbone_stays_frozen_and_loads_without_its_source(tmp_path, pretrained_directory):
    from safetensors.torch import load_file

    classifier = fit_classifier(IMAGES, np.arange(20) % 2, backbone=str(pretrained_directory))
    source = load_file(pretrained_directory / "model.safetensors")
    assert classifier.network_.backbone[0].model.embeddings.cls_token.cpu().equal(source["embeddings.cls_token"])
    classifier.save(tmp_path / "model")
    (pretrained_directory / "model.safetensors").unlink()
    assert_classifiers_equal(qstrong.load(tmp_path / "model"), classifier, IMAGES)


def test_model_directory_has_json_and_safetensors_and_no_row_ids(tmp_path, classifier):
    fit_classifier(X).save(tmp_path)
    classifier.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
    text = (tmp_path / "model.json").read_text()
    assert json.loads(text)["format_version"] == 2
    assert "patient" not in text


@pytest.mark.parametrize("failing_call_number", [1, 2])
def test_failed_write_preserves_previous_model(tmp_path, monkeypatch, classifier, failing_call_number):
    classifier.save(tmp_path)
    call_numbers = iter(range(1, 3))

    def fail_one_fsync(descriptor):
        if next(call_numbers) == failing_call_number:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_one_fsync)
    with pytest.raises(OSError, match="No space"):
        fit_classifier(X).save(tmp_path)
    assert_classifiers_equal(qstrong.load(tmp_path), classifier, FRAME)


def edit_metadata(change):
    """Return a function that applies `change` to `model.json` and updates its checksum."""

    def corrupt_model(directory):
        metadata = json.loads((directory / "model.json").read_text())
        change(metadata)
        (directory / "model.json").write_text(json.dumps({**metadata, "checksum": storage._compute_checksum(metadata)}))

    return corrupt_model


def flip_weight_bit(directory):
    (weights,) = directory.glob("*.safetensors")
    content = bytearray(weights.read_bytes())
    content[-9] ^= 1
    weights.write_bytes(content)


def change_metadata_digit(directory):
    (directory / "model.json").write_text((directory / "model.json").read_text().replace("0.25", "0.35"))


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (change_metadata_digit, "model.json does not match its checksum"),
        (flip_weight_bit, "checksum"),
        (lambda directory: next(directory.glob("*.safetensors")).unlink(), "missing"),
        (lambda directory: (directory / "model.json").write_text('{"form'), "not JSON"),
        (lambda directory: (directory / "model.json").write_text("[]"), "lacks a valid format"),
        (edit_metadata(lambda metadata: metadata.update(format_version=3)), "newer qstrong"),
        (edit_metadata(lambda metadata: metadata.update(weights="../other.safetensors")), "missing"),
        (edit_metadata(lambda metadata: metadata.pop("encoding")), "corrupt: KeyError"),
        (
            edit_metadata(lambda metadata: metadata["classes"]["values"].pop()),
            "does not match the input shape or classes",
        ),
        (edit_metadata(lambda metadata: metadata["smoothing"]["schedule"].update(levels=[-1])), "sigma must be"),
        (edit_metadata(lambda metadata: metadata["smoothing"]["schedule"].pop("beta")), "KeyError: 'beta'"),
        (edit_metadata(lambda metadata: metadata["smoothing"]["schedule"].pop("thresholds")), "KeyError: 'thresholds'"),
        (edit_metadata(lambda metadata: metadata["smoothing"].update(precision="int3")), "precision must be"),
        (edit_metadata(lambda metadata: metadata["architecture"].update(backbone="vgg")), "backbone must be"),
        (edit_metadata(lambda metadata: metadata["architecture"].update(dimension=-1)), "integer of at least 1"),
        (edit_metadata(lambda metadata: metadata["architecture"].update(backbone="mlp")), "Missing key"),
    ],
)
def test_corrupt_model_raises_with_the_cause(tmp_path, classifier, corrupt_model, message):
    classifier.save(tmp_path)
    corrupt_model(tmp_path)
    with pytest.raises(CorruptModelError, match=message):
        qstrong.load(tmp_path)


def test_thresholds_are_saved_in_the_schedule_and_the_sigma_parameter(tmp_path, classifier):
    schedule = qstrong.GapSchedule((0.5, 0.25, 0.1), kappa=0.7, beta=-2, thresholds=(0.9, 0.6))
    modified = copy.copy(classifier).set_params(sigma=schedule)
    modified.smoothed_ = classifier.smoothed_.with_sigma(schedule)
    modified.save(tmp_path)
    loaded = qstrong.load(tmp_path)
    assert loaded.smoothed_.schedule == loaded.sigma == schedule


def test_unrelated_model_json_is_not_overwritten(tmp_path, classifier):
    Path(tmp_path, "model.json").write_text("{}")
    with pytest.raises(OutputConflictError, match="overwrite"):
        classifier.save(tmp_path)


def test_concurrent_saves_and_loads_are_atomic(tmp_path):
    models = [storage.serialize_model({"index": index}, {"index": torch.tensor(index)}) for index in range(3)]
    storage.write_model(tmp_path, models[0])

    def save_and_load(files):
        for _ in range(40):
            storage.write_model(tmp_path, files)
            metadata, tensors = storage.read_model(tmp_path)
            assert metadata["index"] == tensors["index"]

    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(save_and_load, models))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} in models


def test_load_retries_when_concurrent_save_deletes_its_weights(tmp_path, monkeypatch, classifier):
    fit_classifier(X).save(tmp_path)
    compute_checksum = storage._compute_checksum

    def save_and_compute_checksum(metadata):
        monkeypatch.undo()
        classifier.save(tmp_path)
        return compute_checksum(metadata)

    monkeypatch.setattr(storage, "_compute_checksum", save_and_compute_checksum)
    assert_classifiers_equal(qstrong.load(tmp_path), classifier, FRAME)


def test_load_does_not_write_to_the_model_directory(tmp_path, classifier):
    classifier.save(tmp_path)
    os.utime(tmp_path, (0, 0))
    qstrong.load(tmp_path)
    assert tmp_path.stat().st_mtime == 0


def test_truncated_model_is_replaced(tmp_path, classifier):
    classifier.save(tmp_path)
    os.truncate(tmp_path / "model.json", 100)
    classifier.save(tmp_path)
    assert_classifiers_equal(qstrong.load(tmp_path), classifier, FRAME)


def test_model_json_keys_are_stable(tmp_path, classifier):
    classifier.save(tmp_path)
    metadata = json.loads((tmp_path / "model.json").read_text())
    expected_keys = [
        (
            metadata,
            "format format_version weights qstrong parameters target data_fingerprints classes encoding architecture "
            "probe smoothing calibration radii coverage label_noise history checksum",
        ),
        (
            metadata["parameters"],
            "effort backbone sigma radii scale loss quantile steering consistency augmentation epochs batch_size "
            "learning_rate weight_decay gate precision random_state class_weight",
        ),
        (metadata["architecture"], "backbone shape classes features dimension normalise pretrained"),
        (metadata["smoothing"], "schedule precision gap scales device_noise"),
        (metadata["smoothing"]["schedule"], "levels kappa beta thresholds"),
        (metadata["calibration"], "schedule accuracy best_fixed_sigma best_fixed_accuracy radii"),
        (metadata["calibration"]["schedule"], "levels kappa beta thresholds"),
        (metadata["history"], "epoch loss agreement gap threshold quantile learning_rate"),
    ]
    for section, keys in expected_keys:
        assert set(section) == set(keys.split())


def test_every_parameter_and_field_has_a_key():
    """A field without a key would silently revert to its default on loading."""
    assert {*serialization._PARAMETER_KEYS, "device", "progress"} == set(qstrong.QStrongClassifier().get_params())
    for dataclass_type, keys in [
        (Architecture, serialization._ARCHITECTURE_KEYS),
        (qstrong.GapSchedule, serialization._SCHEDULE_KEYS),
        (Calibration, serialization._CALIBRATION_KEYS),
    ]:
        assert set(keys) == {field.name for field in fields(dataclass_type)}


def test_feature_weights_are_saved_as_a_separate_tensor(tmp_path, classifier):
    classifier.save(tmp_path)
    weights = storage.read_model(tmp_path)[1]["backbone.embedding.column_weights"]
    assert weights[:3].min() > 2 * weights[3:].max()  # The categorical column is irrelevant.
    assert qstrong.load(tmp_path, device="cpu").network_.backbone.embedding.column_weights.equal(weights)


def test_missing_model_and_unexpected_backbone_raise(tmp_path, classifier):
    with pytest.raises(InputNotFoundError, match="no model at"):
        qstrong.load(tmp_path / "missing")
    classifier.save(tmp_path)
    with pytest.raises(InvalidParameterError, match="built-in tabular backbone"):
        qstrong.load(tmp_path, backbone=nn.Linear(5, 3))


def test_internal_error_is_not_reported_as_a_corrupt_model(tmp_path, monkeypatch, classifier):
    classifier.save(tmp_path)
    monkeypatch.setattr(QStrongNetwork, "eval", lambda network: network.undefined_attribute)
    with pytest.raises(AttributeError, match="undefined_attribute"):
        qstrong.load(tmp_path)
