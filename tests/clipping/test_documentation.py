"""The examples in `docs/clipping.md`, compared with training loops that use the reference implementation."""

import contextlib
import copy
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

from tests.clipping.reference import (
    assert_matches_reference,
    assert_relative_error,
    compute_per_sample_gradients,
    compute_row_losses,
    get_trainable_parameters,
)


@pytest.fixture(autouse=True)
def _use_default_device():
    """Override the fixture in `conftest.py`: the trainers choose their own device."""


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    markdown, namespace = (Path(__file__).parents[2] / "docs" / "clipping.md").read_text(encoding="utf-8"), {}
    torch.manual_seed(0)
    with contextlib.chdir(tmp_path_factory.mktemp("examples")):
        exec("\n".join(re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)), namespace)
    return SimpleNamespace(**namespace)


def get_flat_parameters(model):
    return parameters_to_vector(get_trainable_parameters(model)).detach()


def compute_reference_update(model, compute_losses, batches):
    """Return the change of the parameters from SGD at a learning rate of 0.1, with two accumulated batches per step."""
    model, norms = copy.deepcopy(model), torch.empty(0)
    initial = get_flat_parameters(model)
    for step_batches in zip(batches[::2], batches[1::2], strict=True):
        parameters = get_flat_parameters(model)
        for batch in step_batches:
            gradients = compute_per_sample_gradients(model, compute_losses(model, batch))
            norms = torch.cat([norms, batch_norms := gradients.norm(dim=1)])
            parameters -= 0.1 * (gradients * (norms.quantile(0.9) / batch_norms).clamp(max=1)[:, None]).mean(0) / 2
        nn.utils.vector_to_parameters(parameters, get_trainable_parameters(model))
    return get_flat_parameters(model) - initial


def test_training_loop_learns_digits(examples):
    assert (examples.model(examples.X).argmax(1) == examples.Y).float().mean() > 0.8


def test_registered_rule_matches_reference(examples):
    layer, x = examples.Gaussian(3), torch.randn(5, 3)
    assert assert_matches_reference(layer, lambda: compute_row_losses(layer(x)), tolerance=1e-5).general == ()


def test_lightning_matches_reference_after_resuming(examples, tmp_path):
    network, batches = nn.Linear(3, 2), [(torch.randn(4, 3).exp(), torch.randint(2, (4,))) for _ in range(4)]
    expected = compute_reference_update(
        network, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"), batches * 2
    )
    path = tmp_path / "last.ckpt"
    options = {"accelerator": "cpu", "accumulate_grad_batches": 2, "logger": False, "enable_checkpointing": False}
    for epoch_count, checkpoint_path in [(1, None), (2, path)]:
        module = examples.ClippedClassifier(copy.deepcopy(network))
        trainer = examples.lightning.Trainer(max_epochs=epoch_count, **options)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint_path)
        trainer.save_checkpoint(path)
    loaded = examples.ClippedClassifier.load_from_checkpoint(path, network=nn.Linear(3, 2))
    assert_relative_error(get_flat_parameters(loaded) - get_flat_parameters(network), expected, 1e-4)


def test_hugging_face_trainer_matches_reference_after_resuming(examples, tmp_path):
    model, tokens = copy.deepcopy(examples.language_model).cpu(), torch.randint(100, (16, 6))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    labels = tokens.masked_fill(torch.arange(6) > torch.randint(1, 6, (16, 1)), -100)
    dataset = [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(tokens, labels, strict=True)]

    def compute_losses(model, rows):
        return torch.stack([model(row["input_ids"][None], labels=row["labels"][None]).loss for row in rows])

    expected = compute_reference_update(
        model, compute_losses, [dataset[start : start + 4] for start in range(0, 16, 4)]
    )
    arguments = examples.transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
    )
    for checkpoint_path in [None, str(tmp_path / "checkpoint-1")]:
        trainer = examples.ClippedTrainer(copy.deepcopy(model), arguments, train_dataset=dataset)
        trainer.train(checkpoint_path)
        assert_relative_error(get_flat_parameters(trainer.model) - get_flat_parameters(model), expected, 1e-3)
        assert len(trainer.clipper.state_dict()["norms"]) == 16
