"""`Smoothed.quantize`: int8 follows the float32 model, and is a fixed classifier that no certified input changes."""

import json
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.transforms import v2

from benchmarks.networks import BasicBlock
from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import InvalidDataError, InvalidParameterError, OutputConflictError, UnsupportedModelError
from qstrong.models import QStrongNetwork
from qstrong.models.backbones import conv4
from qstrong.smoothing import Int8Scales
from qstrong.smoothing.backends import QuantizedBackend
from qstrong.smoothing.backends.quantization import LayerRanges
from qstrong.smoothing.int8_agreement import check_agreement
from tests.smoothing.models import (
    NAN_SOURCES,
    SHAPE,
    CustomForwardModel,
    ShiftedBoundaryModel,
    build_linear_model,
    build_nan_model,
    is_within_rate,
    needs_int8,
    randomize_batch_norm,
)

pytestmark = needs_int8
CALIBRATION_INPUTS = torch.linspace(-1, 1, 40)[:, None]


def get_backend(smoothed, x):
    smoothed.certify(x[:1] + 1e-3, n=10)  # A calibration row cannot be certified.
    return smoothed._prepared_model.get_backend(smoothed.schedule.levels[0])


def build_residual_model(forward):
    model = CustomForwardModel(lambda module, x: module.fc(forward(module, x).flatten(1)))
    model.second_conv, model.third_conv = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1)
    return model


def reuse_residual(module, x):
    hidden = module.conv(x)
    return module.third_conv(module.second_conv(x) + hidden) + hidden


def change_activation_in_place(module, x):
    hidden = module.conv(x)
    hidden.mul_(-2)
    return module.second_conv(hidden)


def build_pooling_model():
    layers = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 8, 3, padding=1)]
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(32, 9), nn.Tanh(), nn.Linear(9, 4))


def build_submodule_model():
    model = build_residual_model(lambda module, x: module.block(x) + x if len(x) else x)
    model.block = nn.Sequential(nn.Conv2d(3, 3, 1))
    return model


MODELS = {
    "conv4": lambda: conv4(SHAPE, 4),
    "resnet": lambda: nn.Sequential(BasicBlock(3, 6), BasicBlock(6, 6), nn.Flatten(), nn.Linear(96, 4)),
    "pooling": build_pooling_model,
    "float residual": lambda: build_residual_model(lambda module, x: torch.relu(module.conv(x) + x)),
    "residual is the input": lambda: build_residual_model(lambda m, x: m.second_conv(h := m.conv(x)) + h),
    "reused residual": lambda: build_residual_model(reuse_residual),
    "in-place operator": lambda: build_residual_model(change_activation_in_place),
    "shared layer": lambda: build_residual_model(lambda module, x: module.conv(30 * module.conv(x))),
    "torchvision transform": lambda: nn.Sequential(v2.Normalize([0.5] * 3, [0.2] * 3), build_pooling_model()),
    "input read twice": lambda: build_residual_model(lambda module, x: module.conv(x) * x),
    "input read by a submodule": build_submodule_model,
    "untraceable": lambda: build_residual_model(lambda module, x: module.conv(x) if len(x) else x),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_int8_output_is_close_to_float32_and_independent_of_the_batch(name):
    model, x = randomize_batch_norm(MODELS[name]()).eval(), torch.rand(16, *SHAPE)
    backend, batch = get_backend(Smoothed(model, 0.5).quantize(x), x), x + 0.5 * torch.randn_like(x)
    expected, actual = model(batch), backend.run_batch(batch.clone())
    assert 0 < (actual - expected).norm() < 0.15 * (expected - expected.mean(0)).norm() + 0.01 * expected.norm()
    assert torch.equal(torch.cat([backend.run_batch(part.clone()) for part in batch.split(3)]), actual)


@torch.no_grad()
def test_weights_and_scales_give_the_same_bits_on_every_cpu_and_in_every_release():
    # A saved model holds float32 weights and scales, so a change here needs a new format version.
    def fill_tensor(tensor):
        return tensor.copy_((torch.arange(tensor.numel()) ** 2 % 101 - 50).view_as(tensor) / 256)

    layers = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), BasicBlock(6, 12), nn.Flatten()]
    model, x = nn.Sequential(*layers, nn.Linear(48, 2)).eval(), 8 * fill_tensor(torch.empty(2, *SHAPE))
    for parameter in model.parameters():
        fill_tensor(parameter)
    ranges = [[-2, 2, 0, 3, 0, 0], [0, 3, 0, 0.5, 0, 0], [0, 0.5, -0.3, 0.3, 0, 0], [0, 3, 0, 0.5, -0.3, 0.3]]
    layer_ranges = tuple(LayerRanges(*values) for values in [*ranges, [0, 0.5, -1, 1, 0, 0]])
    logits = QuantizedBackend(model, layer_ranges).run_batch(x.clone())
    assert (logits * 2**20).flatten().tolist() == [-209742, -86576, -216588, -73731]
    torch.testing.assert_close(logits, model(x), atol=0.01, rtol=0)


def test_radius_is_sound_for_the_int8_classifier_and_not_for_the_float32_one():
    # The steps of 0.8 move the boundary, so the noise must be added before quantization for any radius to be valid.
    smoothed = Smoothed(build_linear_model([1.0], -0.1), 0.5).quantize(100 * CALIBRATION_INPUTS)
    grid = torch.linspace(-2, 2, 40_001)[:, None]
    boundary = float(grid[get_backend(smoothed, grid).run_batch(grid.clone()).argmax(1) == 0].max())
    assert boundary > 0.3
    certificates = smoothed.certify(torch.full((400, 1), boundary + 0.25), n=2_000, alpha=0.1, seed=0)
    assert (certificates.label == 1).all() and certificates.radius.min() > 0.17
    assert is_within_rate((certificates.radius > 0.25).sum(), 400, 0.1)


def test_certified_inputs_change_neither_the_scales_nor_the_backend():
    # The traced graph omits the clamp, so it differs from the model only far from the calibration inputs.
    model = CustomForwardModel(lambda module, x: module.fc(x.clamp(-9, 9) if isinstance(x, torch.Tensor) else x))
    model.fc = build_linear_model([1.0], -20.0)
    outputs = []
    for x in (torch.zeros(1, 1), torch.full((1, 1), 50.0)):
        smoothed = Smoothed(model, 0.5).quantize(CALIBRATION_INPUTS)
        backend = get_backend(smoothed, x)
        assert isinstance(backend, QuantizedBackend)
        outputs.append(backend.run_batch(torch.linspace(-60, 60, 999)[:, None]))
    assert torch.equal(*outputs)
    with pytest.raises(UnsupportedModelError, match="equivalence check"):
        Smoothed(model, 0.5).quantize(50 * CALIBRATION_INPUTS)


def test_scales_are_separate_per_noise_level():
    smoothed = Smoothed(ShiftedBoundaryModel(), GapSchedule((1.0, 0.125)), pass_sigma=True)
    quantized = smoothed.quantize(CALIBRATION_INPUTS)
    assert quantized.scales.ranges[1.0][0].input_minimum < -5 < -2 < quantized.scales.ranges[0.125][0].input_minimum
    certificates = quantized.with_sigma(0.125).certify([[0.7]], n=20_000, seed=0)
    assert certificates.label[0] == 1 and certificates.radius[0] == pytest.approx(0.19, abs=0.015)
    with pytest.raises(InvalidParameterError, match=r"not 0\.5"):
        quantized.with_sigma(0.5).certify([[0.7]], n=100)
    with pytest.raises(InvalidParameterError, match=r"not 0\.5"):
        quantized.sample_class_counts([[0.7]], [0.5], 10)


def test_quantum_head_reads_int8_features():
    network, x = QStrongNetwork.from_backbone("tabular", (5,), 3).eval(), torch.randn(60, 5)
    smoothed = Smoothed(network, GapSchedule((0.5, 0.25)), pass_sigma=True)
    quantized = smoothed.quantize(x)
    backend = get_backend(quantized, x)
    assert isinstance(backend, QuantizedBackend)
    with torch.no_grad():
        expected = network(x, 0.5).logits
        actual, _ = quantized._prepared_model.reader.read_block([backend.run_batch(x.clone())], len(x), False, None)
    assert 0 < (actual - expected).norm() < 0.15 * (expected - expected.mean(0)).norm()


def test_scales_are_repeatable_for_every_form_of_input():
    smoothed, x = Smoothed(build_pooling_model(), 0.5), torch.rand(20, *SHAPE)
    expected = smoothed.quantize(x)
    for data in (x.double().numpy(), DataLoader(TensorDataset(x, torch.zeros(20)), batch_size=3, shuffle=True)):
        assert smoothed.quantize(data).scales == expected.scales
    assert Smoothed(smoothed.model, 0.5, batch_size=7).quantize(x).scales == expected.scales
    assert pickle.loads(pickle.dumps(expected)).scales == expected.scales != smoothed.quantize(3 * x).scales
    assert (smoothed.precision, smoothed.scales) == ("float32", None)


@pytest.mark.parametrize("large_rows", [slice(-100, None), slice(2, None, 3)], ids=["sorted", "periodic"])
def test_calibration_rows_represent_ordered_data(large_rows):
    x, smoothed = torch.zeros(1_500, 1), Smoothed(build_linear_model([1.0]), 0.5)
    x[large_rows] = 30

    class Stream(IterableDataset):
        def __iter__(self):
            buffer = torch.empty(1)
            return (buffer.copy_(row) for row in x)

    assert smoothed.quantize(x).scales.ranges[None][0].input_maximum > 30
    assert smoothed.quantize(Stream()).scales == smoothed.quantize(x).scales


def test_log_resumes_only_with_the_same_scales(tmp_path):
    smoothed, path = Smoothed(build_linear_model([1.0]), 0.5), tmp_path / "log.csv"
    x, quantized = torch.tensor([[0.5], [-0.5]]), smoothed.quantize(CALIBRATION_INPUTS)
    quantized.certify(x[:1], n=100, output_path=path)
    # This change is too small for the comparison of outputs to detect.
    (layer,) = quantized.scales.ranges[None]
    other_scales = replace(quantized.scales, ranges={None: (layer._replace(input_maximum=layer.input_maximum + 1e-6),)})
    with pytest.raises(OutputConflictError, match="other int8 scales"):
        smoothed.with_scales(other_scales).certify(x, n=100, output_path=path)
    assert smoothed.quantize(CALIBRATION_INPUTS).certify(x, n=100, output_path=path).label.tolist() == [1, 0]


def test_constant_int8_output_is_rejected():
    x = torch.cat([CALIBRATION_INPUTS, torch.full((1, 1), -2_000.0)])
    with pytest.raises(UnsupportedModelError, match="int8 changes the float32 prediction"):
        Smoothed(build_linear_model([1.0]), 0.5).quantize(x)


def test_loss_of_a_rare_class_is_rejected():
    # The range of the second feature makes the first one round to 0.
    x = torch.stack([torch.zeros(500), torch.linspace(-5_000, 5_000, 500)], 1)
    x[:3, 0] = 3
    with pytest.raises(UnsupportedModelError, match="3 of 3 calibration samples of class 1"):
        Smoothed(build_linear_model([1.0, 0.0], -2.0), 0.25, mask=[True, False]).quantize(x)


def test_near_ties_and_sampling_error_give_only_a_warning(caplog):
    expected = torch.arange(400) // 2
    is_stable = torch.ones(400, dtype=torch.bool)
    with caplog.at_level(logging.WARNING, "qstrong.smoothing"):
        check_agreement(expected, expected, is_stable, 0.5)
        assert not caplog.messages
        check_agreement(expected.clamp_min(30), expected, is_stable, 0.5)
        assert "on 85% of the calibration samples" in caplog.text
    expected = (torch.arange(400) < 20).long()
    check_agreement(torch.zeros_like(expected), expected, expected == 0, 0.5)


def test_batch_dependence_of_the_int8_graph_alone_is_rejected():
    def forward(module, x):
        return module.fc(x if isinstance(x, torch.Tensor) else x - x.mean())

    model = CustomForwardModel(forward)
    model.fc = build_linear_model([1.0])
    scales = Smoothed(model.fc, 0.5).quantize(CALIBRATION_INPUTS).scales
    with pytest.raises(UnsupportedModelError, match="depends on the other rows"):
        Smoothed(model, 0.5).with_scales(scales).certify([[1.0]], n=100)


def test_invalid_arguments_are_rejected():
    smoothed = Smoothed(build_linear_model([1.0]), 0.5)
    scales = smoothed.quantize(CALIBRATION_INPUTS).scales
    with pytest.raises(InvalidParameterError, match="call quantize"):
        Smoothed(smoothed.model, 0.5, precision="int8")
    for model in (lambda x: torch.cat([-x, x], 1), build_linear_model([1.0]).double()):
        with pytest.raises(UnsupportedModelError, match="torch module with float32 weights"):
            Smoothed(model, 0.5).quantize(CALIBRATION_INPUTS)
    with pytest.raises(InvalidDataError, match="NaN"):
        smoothed.quantize([[0.0], [np.nan]])
    with pytest.raises(UnsupportedModelError, match="for 1 layers, but the model has 2"):
        Smoothed(nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 2)), 0.5).with_scales(scales).certify([[0.0]])
    with pytest.raises(InvalidParameterError, match="finite"):
        replace(scales, ranges={None: (LayerRanges(0, np.nan, 0, 1, 0, 0),)})


@pytest.mark.parametrize("source", NAN_SOURCES)
def test_model_with_nan_logits_is_rejected(source):
    with pytest.raises(UnsupportedModelError, match="NaN or infinite"):
        Smoothed(build_nan_model(source), 0.5).quantize(torch.randn(9, 4))


def test_change_to_a_nested_attribute_is_rejected_until_it_is_reverted():
    model = CustomForwardModel(lambda module, x: module.fc(x - module.config["mean"]))
    model.fc, model.config = build_linear_model([1.0]), {"mean": 0.0}
    cached, uncached = (Smoothed(model, 0.5).quantize(CALIBRATION_INPUTS) for _ in range(2))
    assert cached.predict([[0.9]]).tolist() == [1]
    model.config["mean"] = 2.0
    for quantized in (cached, uncached):
        with pytest.raises(UnsupportedModelError, match=r"other outputs.*quantize again"):
            quantized.predict([[0.9]])
    model.config["mean"] = 0.0
    assert cached.predict([[0.9]]).tolist() == uncached.predict([[0.9]]).tolist() == [1]


@pytest.mark.parametrize(("factor", "message"), [(100, "other weights"), (1 + 1e-6, "other weights"), (np.nan, "NaN")])
def test_changed_weights_are_rejected(factor, message):
    quantized = Smoothed(build_linear_model([1.0]), 0.5).quantize(CALIBRATION_INPUTS)
    quantized.predict([[0.9]])
    quantized.model.weight.data *= factor
    with pytest.raises(UnsupportedModelError, match=message):
        quantized.predict([[0.9]])


def test_change_that_affects_only_an_unperturbed_feature_is_rejected():
    model = CustomForwardModel(lambda module, x: module.fc(x * module.config["scale"]))
    model.fc, model.config = build_linear_model([1.0, 1.0]), {"scale": torch.ones(2)}
    quantized = Smoothed(model, 0.5, mask=[True, False]).quantize(torch.randn(40, 2))
    model.config["scale"][1] = -1
    with pytest.raises(UnsupportedModelError, match="other outputs"):
        quantized.predict([[0.0, 1.0]])


def test_scales_of_another_mask_are_rejected():
    model = build_linear_model([1.0, 1.0])
    scales = Smoothed(model, 0.5, mask=[True, False]).quantize(torch.randn(40, 2)).scales
    with pytest.raises(UnsupportedModelError, match="another mask"):
        Smoothed(model, 0.5).with_scales(scales).predict([[0.9, 0.0]])


def test_saved_scales_tolerate_the_rounding_of_another_cpu():
    smoothed = Smoothed(build_linear_model([1.0]), 0.5)
    fields = json.loads(json.dumps(smoothed.quantize(CALIBRATION_INPUTS).scales.to_json()))
    fields["levels"][0]["probe"] = (np.array(fields["levels"][0]["probe"]) * (1 + 1e-5)).tolist()
    assert smoothed.with_scales(Int8Scales.from_json(fields)).predict([[0.9]]).tolist() == [1]


def test_noise_level_above_those_of_the_scales_is_rejected():
    smoothed, x, y = Smoothed(build_linear_model([1.0]), 0.5), [[-3.0], [3.0]], [0, 1]
    quantized = smoothed.quantize(CALIBRATION_INPUTS)
    for call in (
        lambda: quantized.with_sigma(1.0),
        lambda: smoothed.with_sigma(1.0).with_scales(quantized.scales),
        lambda: quantized.calibrate(x, y, radii=[0], levels=[0.5, 1.0]),
        lambda: quantized.sample_class_counts(x, [0.5, 1.0], 10),
    ):
        with pytest.raises(InvalidParameterError, match=r"σ ≤ 0\.5 .* not 1\.0"):
            call()
    assert quantized.calibrate(x, y, radii=[0, 1.8], seed=0).schedule.levels == (0.5,)
    assert quantized.with_sigma(0.25).predict(x).tolist() == y


def test_calibration_row_is_not_certified(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(x)

    smoothed, path = Smoothed(build_linear_model([1.0]), 0.5), tmp_path / "log.csv"
    quantized = smoothed.quantize(CALIBRATION_INPUTS)
    x = torch.cat([torch.full((5, 1), 0.9), CALIBRATION_INPUTS[7:8]])
    for classifier in (quantized, smoothed.with_scales(quantized.scales).with_sigma(0.25)):
        for data in (x, x.double().numpy(), TensorDataset(x), Stream()):
            with pytest.raises(InvalidDataError, match="row of the int8 calibration data"):
                classifier.certify(data, n=100)
    with pytest.raises(InvalidDataError, match="row of the int8 calibration data"):
        quantized.certify(x, n=100, output_path=path)
    assert not path.exists()
    assert not any(row_hash in str(quantized.scales.to_json()) for row_hash in quantized.scales.calibration_hashes)
