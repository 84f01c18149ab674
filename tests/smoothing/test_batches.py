"""Class counts are independent of batching and padding, and the batch size adapts to the available memory."""

import numpy as np
import pytest
import torch
from torch import nn

from qstrong import Smoothed
from qstrong.models import QStrongNetwork
from qstrong.smoothing import sampler
from qstrong.smoothing.device_policy import choose_padded_batch_size
from qstrong.smoothing.noise import NoisePurpose, NoiseStream
from tests.smoothing.models import RecordingModel, build_linear_model

X = torch.tensor([[-50.0], [50.0], [-50.0]])


@pytest.mark.parametrize("batch_size", [1, 7, 64, 1_000])
def test_padding_samples_are_not_counted(batch_size, device, monkeypatch):
    monkeypatch.setattr(
        sampler, "choose_padded_batch_size", lambda *args: choose_padded_batch_size(*args[:2], torch.device("cuda"))
    )
    smoothed = Smoothed(build_linear_model([1.0]), 1.0, batch_size=batch_size)
    assert smoothed.sample_class_counts(X, [1.0] * 3, 45).tolist() == [[45, 0], [0, 45], [45, 0]]
    expected = Smoothed(build_linear_model([1.0]), 1.0).certify(X[:1], n=45).radius[0]
    np.testing.assert_allclose(smoothed.certify(X, n=45).radius, expected)
    calibration = smoothed.calibrate(X, [0, 1, 1], [0], levels=[1.0], class_weight=None, sample_count=45).calibration
    assert calibration.accuracy == pytest.approx(2 / 3)


@pytest.mark.parametrize("mask", [None, [True, False]])
@pytest.mark.parametrize("padding_device", ["cpu", "cuda"])
@pytest.mark.parametrize("sample_count", [1, 2, 5, 16, 37])
@pytest.mark.parametrize("batch_size", [1, 7, 16, 100])
def test_samples_equal_their_input_plus_the_noise_stream(batch_size, sample_count, padding_device, mask, device):
    inputs, model = torch.randn(9, 2), RecordingModel()
    with Smoothed(model, 0.5, mask=mask)._use_prepared_model(inputs, (0.5,)) as prepared_model:
        actual_stream, expected_stream = (
            NoiseStream(0, NoisePurpose.CERTIFICATION, prepared_model.device) for _ in range(2)
        )
        batch_sampler, start = sampler.Sampler(prepared_model, inputs, actual_stream, lambda count: None), 0
    while start < 9 * sample_count:
        size = choose_padded_batch_size(9 * sample_count - start, batch_size, torch.device(padding_device))
        actual = batch_sampler._draw_batch(inputs.to(device), 0.5, sample_count, start, size)
        noise = expected_stream.draw_normal((size, 2)).cpu() * torch.tensor(mask or True)
        input_indices = (torch.arange(start, start + size) // sample_count).clamp_max(8)
        torch.testing.assert_close(actual.cpu(), inputs[input_indices] + 0.5 * noise)
        start += size


def test_model_that_squeezes_never_receives_a_batch_of_one(device):
    smoothed = Smoothed(lambda x: torch.cat([-x, x], 1).squeeze(), 1.0, batch_size=8)
    assert smoothed.sample_class_counts(X[:1], [1.0], 17).tolist() == [[17, 0]]


@pytest.mark.parametrize("fails_during_validation", [True, False])
def test_batch_size_is_reduced_after_out_of_memory(fails_during_validation, device):
    max_batch_size = 100 if fails_during_validation else np.inf

    def model(x):
        if len(x) > max_batch_size:
            raise torch.OutOfMemoryError
        return torch.cat([-x, x], 1)

    smoothed = Smoothed(model, 1.0)
    expected = smoothed.certify(X, n=2_000).radius
    max_batch_size = 30
    np.testing.assert_array_equal(smoothed.certify(X, n=2_000).radius, expected)
    assert expected.min() > 2.7
    max_batch_size, batch_size = 0, smoothed._prepared_model.batch_sizer.batch_size
    with pytest.raises(torch.OutOfMemoryError):
        smoothed.certify(X, n=2_000)
    assert smoothed._prepared_model.batch_sizer.batch_size == batch_size > 1


# Both allocators reject 2⁶⁰ bytes, which exceeds the address space, without using any memory.
FAILING_ALLOCATIONS = {
    "torch": lambda: torch.empty(2**60, dtype=torch.uint8),
    "numpy": lambda: np.empty(2**60, dtype=np.uint8),
}


@pytest.mark.parametrize("allocator", FAILING_ALLOCATIONS)
def test_cpu_out_of_memory_is_retried_then_reported_as_memory_error(allocator):
    max_batch_size = 100

    def model(x):
        if len(x) > max_batch_size:
            FAILING_ALLOCATIONS[allocator]()
        return torch.cat([-x, x], 1)

    smoothed = Smoothed(model, 1.0, device="cpu")
    assert smoothed.certify(X, n=2_000).radius.min() > 2.7
    max_batch_size = 0
    for prepared_or_new in (smoothed, Smoothed(model, 1.0, device="cpu")):
        with pytest.raises(MemoryError, match="allocate"):
            prepared_or_new.certify(X, n=2_000)


def test_excessive_batch_size_falls_back_to_the_default():
    smoothed = Smoothed(build_linear_model([1.0]), 1.0, device="cpu", batch_size=2**55)
    assert smoothed.certify(X, n=100).label.tolist() == [0, 1, 0]
    assert smoothed._prepared_model.batch_sizer.batch_size <= 2**16


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
def test_gpu_is_selected_and_recovers_from_real_out_of_memory():
    model = nn.Sequential(nn.Linear(1, 4_096), nn.Tanh(), nn.Linear(4_096, 2))
    smoothed = Smoothed(model, 1.0, batch_size=2**18)  # 4 GB of activations.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert not smoothed.certify(X).abstained.any()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert smoothed._prepared_model.device.type == "cuda" and smoothed._prepared_model.batch_sizer.batch_size < 2**16
    assert not model[0].weight.is_cuda


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_synchronization_count_is_independent_of_batch_count():
    smoothed, synchronization_counts = (
        Smoothed(QStrongNetwork.from_backbone("conv4", (1, 16, 16), 3).cuda(), 0.5, batch_size=64),
        [],
    )
    smoothed.certify(torch.zeros(1, 1, 16, 16), n=100)
    for sample_count in (100, 20_000):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught_warnings:
                smoothed.sample_class_counts(torch.zeros(1, 1, 16, 16), [0.5], sample_count)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        synchronization_counts.append(len(caught_warnings))
    assert synchronization_counts[0] == synchronization_counts[1]
