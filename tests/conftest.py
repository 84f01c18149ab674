import itertools

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The suite runs one process per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request, monkeypatch):
    """Each available device, which becomes the default sampling device of `Smoothed`."""
    monkeypatch.setattr("qstrong.smoothing.classifier.get_sampling_device", lambda model, x: request.param)
    return request.param


@pytest.fixture
def repeatable_noise(monkeypatch):
    """Seed each noise stream from a counter, because an attack finds the certificates that α allows to be false."""
    from qstrong.smoothing import certification, classifier

    stream_class, seeds = classifier.NoiseStream, itertools.count()
    for module in (certification, classifier):
        monkeypatch.setattr(module, "NoiseStream", lambda seed, *args: stream_class(next(seeds), *args))


@pytest.fixture
def pretrained_directory(tmp_path):
    """The directory of a small, untrained Hugging Face image model."""
    import transformers

    directory = tmp_path / "backbone"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(
        '{"size": 8, "image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}'
    )
    return directory
