"""The training loop."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

from qstrong.clipping import QuantileClipper
from qstrong.config import DEFAULT_RECIPE, TABULAR_RECIPE, TrainingConfig
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.label_noise import LabelNoisePipeline
from qstrong.losses import cross_entropy
from qstrong.models import TabularBackbone
from qstrong.models.head import QuantumHead
from qstrong.training import schedules
from qstrong.training.augmentation import Augmenter, NoiseSamples
from qstrong.training.checkpoint import Checkpoint
from qstrong.training.class_balance import ClassBalance
from qstrong.training.objective import compute_example_losses, compute_target_gap
from qstrong.training.weights import TrainingWeights
from qstrong.utils.devices import has_bfloat16
from qstrong.utils.distributed import get_distributed_context
from qstrong.utils.progress import track_progress

# Evenly spaced over training. Those in the label warm-up are skipped.
_NOISE_MODEL_UPDATE_COUNT = 40
# Per step, for the history's metrics and the head's energy scale.
_EMA_DECAY = 0.95
# Each pass adds one prediction to a validation row's moving average.
_VALIDATION_PASS_COUNT = 8
# Steps between measurements of the clipping threshold while nothing is clipped.
_THRESHOLD_LOGGING_INTERVAL = 64
# These are public, and stored in saved models. "agreement" is the training accuracy on the given labels.
_HISTORY_COLUMNS = ["epoch", "loss", "agreement", "gap", "threshold", "quantile", "learning_rate"]
# Indices into `_Trainer.running_metrics`, which holds the loss, training accuracy, gap and clipping threshold.
_LOSS_INDEX, _GAP_INDEX = 0, 2


def train_network(
    network: nn.Module,
    augmenter: Augmenter,
    label_noise: LabelNoisePipeline,
    train_indices: np.ndarray,
    config: TrainingConfig,
    checkpoint: Checkpoint,
    *,
    weights: TrainingWeights | None = None,
    progress: bool | None = None,
    adversarial_epsilon: float = 0.0,
) -> pd.DataFrame:
    """Train `network` in place, and return a row of history per epoch. This reseeds PyTorch's global generators.

    Args:
        network: A module whose output has `.logits` and `.gap`.
        augmenter: Draws the noise samples of a batch of rows.
        label_noise: Supplies the labels and targets. It is finalized for all its rows, including validation rows.
        train_indices: The rows to train on. The others are the validation rows.
        config: The hyperparameters.
        checkpoint: Supplies the seed and any state to resume from, and saves the state between epochs.
        weights: The weights of the classes and of all the rows.
        progress: Whether to show a progress bar.
        adversarial_epsilon: The ℓ₂ norm of the adversarial perturbation of each row's second noise sample. Without
            consistency regularization there is no second sample.
    """
    trainer = _Trainer(
        network, augmenter, label_noise, train_indices, config, weights or TrainingWeights(), adversarial_epsilon
    )
    if checkpoint.state:
        trainer.load_state_dict(checkpoint.state)
    with QuantileClipper(trainer.model) as clipper, track_progress("Training", trainer.step_count, progress) as advance:
        if checkpoint.state:
            clipper.load_state_dict(checkpoint.state["clipper"])
        advance(len(trainer.history) * trainer.steps_per_epoch)
        for epoch in range(len(trainer.history), trainer.epoch_count):
            for batch_index, row_indices in enumerate(trainer.start_epoch(checkpoint.seed, epoch)):
                trainer.run_step(row_indices, epoch, batch_index, clipper)
                advance(1)
            trainer.end_epoch(clipper.quantile)
            state = trainer.state_dict() | {"clipper": clipper.state_dict()}
            checkpoint.save_if_due(state, is_last_epoch=epoch + 1 == trainer.epoch_count)
    network.eval().zero_grad()
    trainer.record_validation_predictions(checkpoint.seed)
    label_noise.finalize_estimate()
    return pd.DataFrame(trainer.history, columns=_HISTORY_COLUMNS)


class _Trainer:
    """Under `torchrun`, every rank iterates over the same batches and trains on its own shard of each."""

    def __init__(
        self,
        network: nn.Module,
        augmenter: Augmenter,
        label_noise: LabelNoisePipeline,
        train_indices: np.ndarray,
        config: TrainingConfig,
        weights: TrainingWeights,
        adversarial_epsilon: float,
    ) -> None:
        self.network, self.augmenter, self.label_noise = network, augmenter, label_noise
        self.train_indices, self.config = train_indices, config
        self.device, self.distributed = label_noise.labels.device, get_distributed_context()
        self.energy_scale = next(
            (module.energy_scale for module in network.modules() if isinstance(module, QuantumHead)),
            torch.ones((), device=self.device),
        )
        self.sample_count, self.adversarial_epsilon = (2, adversarial_epsilon) if config.consistency else (1, 0.0)
        is_convolutional = any(isinstance(module, nn.Conv2d) for module in network.modules())
        tabular_backbone = next((module for module in network.modules() if isinstance(module, TabularBackbone)), None)
        self.pass_sigma = tabular_backbone is not None
        recipe = DEFAULT_RECIPE if tabular_backbone is None else TABULAR_RECIPE
        # In a small MLP, the casts cost more time than bfloat16 saves.
        self.use_bfloat16 = is_convolutional and has_bfloat16(self.device)

        row_count, world_size = len(train_indices), self.distributed.world_size
        self.epoch_count = schedules.compute_epoch_count(config, recipe, row_count)
        self.batch_size = schedules.compute_batch_size(config, recipe, row_count, is_convolutional)
        sigma_midpoint = None if tabular_backbone is None else tabular_backbone.embedding.get_sigma_midpoint()
        self.balance = ClassBalance(label_noise, train_indices, weights, self.batch_size, sigma_midpoint)
        self.epoch_indices = self.balance.epoch_indices
        # Batches have nearly equal sizes, with at least two rows per rank, as BatchNorm requires.
        self.steps_per_epoch = min(math.ceil(len(self.epoch_indices) / self.batch_size), row_count // (2 * world_size))
        if not self.steps_per_epoch:
            raise InvalidDataError(
                f"{row_count} training rows are too few for {world_size} processes, each of which needs 2. "
                "Start fewer processes."
            )
        self.step_count = self.epoch_count * self.steps_per_epoch
        weight_decay = schedules.compute_weight_decay(config, recipe, self.step_count)
        self.optimizer = _build_optimizer(network, weight_decay, recipe.beta2)
        self.model = network.train() if world_size == 1 else DistributedDataParallel(network.train())
        self.running_metrics = torch.zeros(4, device=self.device)
        self.clip_threshold = torch.zeros((), device=self.device)
        self.history: list[tuple[float, ...]] = []

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint's state. Increment `CHECKPOINT_LAYOUT_VERSION` if a key changes, at any depth."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "label_noise": self.label_noise.state_dict(),
            "running_metrics": self.running_metrics,
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.label_noise.load_state_dict(state["label_noise"])
        self.running_metrics, self.history = state["running_metrics"].to(self.device), state["history"]

    def start_epoch(self, seed: int, epoch: int) -> list[Tensor]:
        """Return each batch's row indices. All randomness derives from `seed` and `epoch`, so resuming repeats it."""
        rng = np.random.default_rng([seed, epoch])
        shuffled_indices = torch.from_numpy(rng.permutation(self.epoch_indices)).to(self.device)
        torch.manual_seed(int(rng.integers(2**31)) + self.distributed.rank)
        batches = shuffled_indices.tensor_split(self.steps_per_epoch)
        return [batch[: len(batch) - len(batch) % self.distributed.world_size] for batch in batches]

    def run_step(self, global_row_indices: Tensor, epoch: int, batch_index: int, clipper: QuantileClipper) -> None:
        """Take one optimizer step on the batch `global_row_indices`, which is the same on every rank."""
        config, label_noise = self.config, self.label_noise
        step_number = epoch * self.steps_per_epoch + batch_index + 1
        progress_fraction, is_adaptive = (step_number - 0.5) / self.step_count, config.loss == "adaptive"
        compute_targets = label_noise.compute_soft_targets if is_adaptive else label_noise.get_one_hot_labels

        row_indices = global_row_indices.chunk(self.distributed.world_size)[self.distributed.rank]
        samples = self.augmenter(row_indices, self.sample_count)
        if self.adversarial_epsilon:
            epsilon = self.adversarial_epsilon * schedules.compute_ramp_up(progress_fraction)
            samples.inputs[1] += epsilon * self._compute_attack_direction(samples, compute_targets(row_indices))
        logits, gap = self._run_forward(self.model, samples)
        # The adversarial sample depends on the given label, so exclude it from `pred_probs` to avoid label leakage.
        probabilities = logits.detach()[: 1 if self.adversarial_epsilon else 2].softmax(2).mean(0)
        label_noise.record_predictions(global_row_indices, self.distributed.all_gather_tensor(probabilities))
        targets = self.balance.merge_teacher_probs(compute_targets(row_indices), samples.teacher_probs)
        logit_adjustment = self.balance.compute_logit_adjustment(samples.sigmas)
        losses = self.balance.row_weights[row_indices] * compute_example_losses(
            logits, gap, self.energy_scale, targets, logit_adjustment, config, progress_fraction, step_number
        )

        self.optimizer.zero_grad()
        clipper.quantile = schedules.compute_clip_quantile(config, progress_fraction, self.running_metrics[_GAP_INDEX])
        # A quantile of 1 clips nothing, so the clipper then runs only periodically, for the history.
        if clipper.quantile < 1 or batch_index % _THRESHOLD_LOGGING_INTERVAL == 0:
            self.clip_threshold = clipper.backward(losses).threshold_tensor
        else:
            losses.mean().backward()
        for group in self.optimizer.param_groups:
            group["lr"] = schedules.compute_learning_rate(config, progress_fraction)
        self.optimizer.step()

        is_update_due = step_number % math.ceil(self.step_count / _NOISE_MODEL_UPDATE_COUNT) == 0
        if is_adaptive and is_update_due and progress_fraction >= schedules.LABEL_WARM_UP_FRACTION:
            label_noise.update_noise_model()
        self._update_running_means(logits, gap, losses, label_noise.labels[row_indices], step_number)

    def end_epoch(self, clip_quantile: float) -> None:
        if not self.history:
            self.label_noise.check_generalization(is_class_repeated=self.balance.repeat_counts > 1)
        learning_rate = self.optimizer.param_groups[0]["lr"]
        self.history.append((len(self.history) + 1, *self.running_metrics.tolist(), clip_quantile, learning_rate))
        if not self.running_metrics[_LOSS_INDEX].isfinite():
            raise InvalidParameterError(
                "Training diverged: the loss is not finite. Lower learning_rate, or check the scale of the inputs."
            )

    @torch.no_grad()
    def record_validation_predictions(self, seed: int) -> None:
        """Give the label-noise pipeline predictions for the rows that were not trained on."""
        torch.manual_seed(seed)
        all_indices = np.arange(len(self.label_noise.labels))
        validation_indices = torch.from_numpy(np.setdiff1d(all_indices, self.train_indices)).to(self.device)
        for _ in range(_VALIDATION_PASS_COUNT):
            for start in range(0, len(validation_indices), self.batch_size):
                row_indices = validation_indices[start : start + self.batch_size]
                logits, _gap = self._run_forward(self.network, self.augmenter(row_indices, self.sample_count))
                self.label_noise.record_predictions(row_indices, logits.softmax(2).mean(0))

    @torch.no_grad()
    def _update_running_means(self, logits: Tensor, gap: Tensor, losses: Tensor, labels: Tensor, step: int) -> None:
        """Update `running_metrics` and the head's energy scale from the batch means over all ranks."""
        train_accuracy = (logits.argmax(2) == labels).float().mean()
        metrics = [losses.nanmean(), train_accuracy, gap.nanmean(), self.clip_threshold.to(losses)]
        local_means = torch.stack([*metrics, compute_target_gap(logits).nanmean()])
        means = self.distributed.all_gather_tensor(local_means[None]).mean(0)
        mean_metrics, mean_target_gap = means[:-1], means[-1]
        update_weight = max(1 - _EMA_DECAY, 1 / step)
        self.running_metrics.lerp_(mean_metrics, update_weight)
        # A running geometric mean that makes the mean gap equal the mean target gap.
        gap_ratio = (mean_target_gap / mean_metrics[_GAP_INDEX]).nan_to_num(1, 1).clamp(1e-3, 1e3)
        self.energy_scale *= gap_ratio**update_weight

    def _compute_attack_direction(self, samples: NoiseSamples, targets: Tensor) -> Tensor:
        """Return each row's ℓ₂-normalized loss gradient at its second sample: one step of SmoothAdv."""
        sample = samples.inputs[1:].detach().requires_grad_()
        logits, _gap = self._run_forward(self.network, samples._replace(inputs=sample))
        (gradient,) = torch.autograd.grad(cross_entropy(logits[0], targets).sum(), sample)
        return normalize(gradient[0].flatten(1), eps=1e-30).nan_to_num().view_as(sample[0])

    def _run_forward(self, model: nn.Module, samples: NoiseSamples) -> tuple[Tensor, Tensor]:
        """Return (samples, B, classes) logits and (samples, B) gaps."""
        inputs, sigmas, _ = samples
        sigma_argument = [sigmas.repeat(len(inputs), 1)] if self.pass_sigma and sigmas is not None else []
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            output = model(inputs.flatten(0, 1), *sigma_argument)
        return output.logits.unflatten(0, inputs.shape[:2]), output.gap.view(inputs.shape[:2])


def _build_optimizer(network: nn.Module, weight_decay: float, beta2: float) -> torch.optim.Optimizer:
    """Return AdamW, whose decoupled weight decay is not clipped. Biases and normalization scales do not decay."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, beta2), weight_decay=weight_decay, fused=True)
