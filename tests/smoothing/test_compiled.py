"""The compiled backend equals the eager one, and a replayed graph neither repeats noise nor loses outputs."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from qstrong import GapSchedule, Smoothed
from qstrong.exceptions import UnsupportedModelError
from qstrong.models import Architecture, QStrongNetwork
from qstrong.smoothing.backends import CompiledBackend
from tests.smoothing.models import CustomForwardModel, build_linear_model

# PyTorch's compiler warns about its own deprecated code.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CASCADE = GapSchedule((1.0, 0.5), kappa=0.5, beta=-1)


def build_network():
    return QStrongNetwork(Architecture("mlp", (4,), 3, 4, 3)).eval()


def assert_equals_eager_backend(model, x, **options):
    compiled, eager = (Smoothed(model, CASCADE, backend=backend, **options) for backend in ("compiled", "eager"))
    actual, expected = (smoothed.certify(x, n=300, seed=0) for smoothed in (compiled, eager))
    assert isinstance(compiled._prepared_model.get_backend(1.0), CompiledBackend)
    assert actual.label.tolist() == expected.label.tolist() and actual.sigma.tolist() == expected.sigma.tolist()
    np.testing.assert_allclose(actual.radius, expected.radius, atol=0.01)
    return actual


@pytest.fixture
def replayed_batches(monkeypatch):
    """Replace the compiler by a simulated CUDA graph, which reuses its output buffers. Record the graphs' inputs."""
    batches = []

    def compile_function(function, **options):
        buffers = {}

        def replay_graph(batch):
            batches.append(batch.clone())
            output = function(batch)
            if isinstance(output, dict):
                return {key: buffers.setdefault((key, len(batch)), value).copy_(value) for key, value in output.items()}
            return buffers.setdefault(len(batch), output).copy_(output)

        return replay_graph

    monkeypatch.setattr(torch, "compile", compile_function)
    monkeypatch.setattr("qstrong.smoothing.backends.compiled.supports_cuda_graphs", lambda device: True)
    return batches


def test_inductor_equals_the_eager_backend(device):
    certificates = assert_equals_eager_backend(build_linear_model([1.0]), [[-6.0], [0.7]], batch_size=2)
    assert certificates.sigma.tolist() == [1.0, 0.5]


def test_captured_quantum_head_equals_the_eager_one(monkeypatch, device):
    compile_function, compilers = torch.compile, []

    def compile_without_inductor(function, backend="eager", mode=None, **options):
        compilers.append(backend)
        return compile_function(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    monkeypatch.setattr("qstrong.smoothing.backends.compiled.supports_cuda_graphs", lambda device: True)
    assert_equals_eager_backend(build_network(), 3 * torch.randn(3, 4), batch_size=64)
    assert "cudagraphs" in compilers


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}, {"gap": "margin"}, {"gap": "metric"}])
def test_replayed_graph_does_not_overwrite_earlier_outputs(replayed_batches, options):
    assert_equals_eager_backend(build_network(), 20 * torch.randn(9, 4), batch_size=64, **options)
    assert_equals_eager_backend(build_linear_model([1.0]), [[-3.0], [0.7], [2.0]], batch_size=64)


def test_replayed_graph_reads_new_noise_in_two_batch_sizes(replayed_batches):
    smoothed = Smoothed(nn.Linear(3, 2), 1.0, backend="compiled", batch_size=64)
    smoothed.certify(torch.zeros(1, 3), n=50)
    replayed_batches.clear()
    sample_count = smoothed.certify(torch.zeros(2, 3), n=701, seed=0).samples.sum()
    assert {len(batch) for batch in replayed_batches} == {4, 64}
    # The equivalence check adds two distinct samples, and padding adds none.
    assert len(torch.cat(replayed_batches).unique(dim=0)) == sample_count + 2


def test_model_that_does_not_compile_is_rejected():
    def forward(module, x):
        torch._dynamo.graph_break()
        return torch.cat([-x, x], 1)

    with pytest.raises(UnsupportedModelError, match="compiled backend cannot run this model"):
        Smoothed(CustomForwardModel(forward), 1.0, backend="compiled").certify([[1.0]])


@pytest.mark.parametrize("faulty_size", [4, 64, 32])
def test_every_graph_that_samples_is_checked(monkeypatch, faulty_size):
    def compile_function(function, **options):
        def run_graph(batch):
            if faulty_size == 32 and len(batch.unique()) > 32:  # Only sampling fills a batch with distinct rows.
                raise MemoryError
            return function(-batch if len(batch) == faulty_size else batch)

        return run_graph

    monkeypatch.setattr(torch, "compile", compile_function)
    with pytest.raises(UnsupportedModelError, match="failed the equivalence check"):
        Smoothed(build_linear_model([1.0]), 0.5, backend="compiled", batch_size=64).certify([[1.0]], n=500)


def test_earlier_levels_are_checked_again_if_a_later_check_reduces_the_batch_size(monkeypatch):
    level_indices, is_memory_limited = itertools.count(), False

    def compile_function(function, **options):
        level_index = next(level_indices)

        def run_graph(batch):
            if is_memory_limited and (level_index, len(batch)) == (1, 64):
                raise MemoryError
            return function(-batch if (level_index, len(batch)) == (0, 32) else batch)

        return run_graph

    monkeypatch.setattr(torch, "compile", compile_function)
    options = {"pass_sigma": True, "backend": "compiled", "batch_size": 64}
    smoothed = Smoothed(lambda x, sigma: torch.cat([-x, x], 1), GapSchedule((1.0, 0.5), 1.0, 0), **options)
    assert smoothed.certify([[5.0]], n=512).label == 1
    is_memory_limited = True
    with pytest.raises(UnsupportedModelError, match="failed the equivalence check"):
        smoothed.certify([[5.0]], n=512)
