"""Monte Carlo sampling: running the base classifier on noise samples of a group of inputs, in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qstrong.smoothing.bounds import IntArray
from qstrong.smoothing.device_policy import choose_head_block_size, choose_padded_batch_size, get_group_size_factor
from qstrong.smoothing.noise import NoiseStream
from qstrong.smoothing.outputs import SamplePredictions, predict_class_indices
from qstrong.smoothing.prepared_model import PreparedModel
from qstrong.smoothing.schedule import GapSchedule
from qstrong.utils.devices import raise_malloc_trim_threshold

_GROUP_BYTES = 2**26


def choose_group_size(model: PreparedModel, sample_count: int) -> int:
    """Return how many inputs to sample together: enough to fill batches, within the memory budget `_GROUP_BYTES`."""
    bytes_per_input = model.activation_bytes + 32 * model.class_count
    input_count = min(max(64, 2**20 // sample_count), _GROUP_BYTES // bytes_per_input)
    return max(1, input_count * get_group_size_factor(model.device))


class Sampler:
    """Samples the predictions of `model` around `inputs`, and reports each batch's sample count to `on_progress`.

    Every noise sample takes new values from `noise`, so samples are independent within and between inputs.
    """

    def __init__(
        self, model: PreparedModel, inputs: Tensor, noise: NoiseStream, on_progress: Callable[[int], None]
    ) -> None:
        raise_malloc_trim_threshold()
        self._model, self._noise, self._on_progress = model, noise, on_progress
        self._inputs = inputs.float().to(model.device)
        self._verified_batch_size = 0
        self._verify_backends()

    def draw_class_counts(
        self, schedule: GapSchedule, input_indices: IntArray, level_index: int, sample_count: int
    ) -> IntArray:
        """Return the class counts, of shape (inputs, classes), of `sample_count` new samples per input."""
        return self._model.batch_sizer.retry_on_oom(
            lambda: self._count_classes(schedule, input_indices, level_index, sample_count)
        )

    def sample_predictions(self, sigma: float, sample_count: int) -> SamplePredictions:
        """Return the class and gap of `sample_count` new samples of every input, on the CPU."""
        input_count = len(self._inputs)
        blocks = self._model.batch_sizer.retry_on_oom(
            lambda: list(self._iter_blocks(np.arange(input_count), sigma, sample_count, with_gap=True))
        )
        _, class_indices, gaps = (
            torch.cat(parts)[: input_count * sample_count].cpu().view(input_count, sample_count)
            for parts in zip(*blocks, strict=True)
        )
        return SamplePredictions(class_indices, gaps.float())

    def _verify_backends(self) -> None:
        """Run the equivalence check, unless it ran at this batch size. Another size has other compiled graphs."""
        # The check of one level can reduce the batch size, at which the earlier levels are then unchecked.
        while self._verified_batch_size != (batch_size := self._model.batch_sizer.batch_size):
            self._model.verify_backends(self._inputs)
            self._verified_batch_size = batch_size

    def _count_classes(
        self, schedule: GapSchedule, input_indices: IntArray, level_index: int, sample_count: int
    ) -> IntArray:
        class_count, sigma = self._model.class_count, schedule.levels[level_index]
        # The extra row collects padding samples. The extra column collects gated and non-finite samples.
        counts = torch.zeros(len(input_indices) + 1, class_count + 1, dtype=torch.int64, device=self._model.device)
        blocks = self._iter_blocks(input_indices, sigma, sample_count, with_gap=schedule.is_gated(level_index))
        for row_indices, class_indices, gaps in blocks:
            if gaps is not None:
                passes_gate = schedule.passes_gate(gaps, level_index).to(class_indices.device)
                class_indices = class_indices.where(passes_gate, class_count)
            flat_indices = class_indices.add_(row_indices, alpha=class_count + 1)
            counts.view(-1).scatter_add_(0, flat_indices, counts.new_ones(1).expand(len(flat_indices)))
        return counts[:-1, :class_count].cpu().numpy()

    def _iter_blocks(
        self, input_indices: IntArray, sigma: float, sample_count: int, with_gap: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Yield the row index, predicted class and gap of each noise sample, in blocks and in input order.

        A row index refers to `input_indices`; it is `len(input_indices)` for a sample that only pads the last batch.
        A block is one batch, or as many batches as one call to the model's head takes.
        """
        self._verify_backends()
        model, device, batch_size = self._model, self._model.device, self._model.batch_sizer.batch_size
        min_block_size = 1 if model.reader.head is None else choose_head_block_size(batch_size, device)
        inputs = self._inputs[torch.from_numpy(input_indices).to(device)]
        model.activate_level(sigma, inputs[:1])
        backend, total_count = model.get_backend(sigma), len(inputs) * sample_count
        reader = backend.adapt_reader(model.reader)
        outputs: list[Any] = []
        block_start = start = 0
        while start < total_count:
            padded_size = choose_padded_batch_size(total_count - start, batch_size, device)
            outputs.append(backend.run_batch(self._draw_batch(inputs, sigma, sample_count, start, padded_size)))
            self._on_progress(min(padded_size, total_count - start))
            start += padded_size
            if start - block_start >= min_block_size or start >= total_count:
                logits, gaps = reader.read_block(outputs, start - block_start, with_gap, self._noise)
                row_indices = torch.arange(block_start, start, device=device).floor_divide_(sample_count)
                yield row_indices.clamp_max_(len(inputs)), predict_class_indices(logits).to(device), gaps
                outputs, block_start = [], start

    def _draw_batch(self, inputs: Tensor, sigma: float, samples_per_input: int, start: int, batch_size: int) -> Tensor:
        """Return samples `start` to `start + batch_size`, where sample i perturbs input `i // samples_per_input`.

        The batch is split into at most four segments, within which `inputs` broadcast. Scaling the noise and adding
        the inputs is then one in-place pass. Padding samples perturb the last input, so the model accepts them.
        """
        batch, mask = self._noise.draw_normal((batch_size, *self._model.input_shape)), self._model.perturbation_mask
        remaining = batch
        while len(remaining):
            index, offset = divmod(start + batch_size - len(remaining), samples_per_input)
            sample_count = len(remaining) if index >= len(inputs) else min(samples_per_input - offset, len(remaining))
            index = min(index, len(inputs) - 1)
            centers = inputs[index : index + (1 if offset else len(remaining) // sample_count), None]
            segment = remaining[: len(centers) * sample_count].unflatten(0, (len(centers), sample_count))
            if isinstance(mask, Tensor):
                torch.addcmul(centers, segment, mask, value=sigma, out=segment)
            else:
                torch.add(centers, segment, alpha=sigma, out=segment)
            remaining = remaining[len(centers) * sample_count :]
        return batch


def sample_predictions_in_groups(
    model: PreparedModel,
    inputs: Tensor,
    noise: NoiseStream,
    sigma: float,
    sample_count: int,
    on_progress: Callable[[int], None],
) -> SamplePredictions:
    """Return the class and gap of `sample_count` noise samples of every input, sampling one group at a time."""
    groups = inputs.split(choose_group_size(model, sample_count))
    parts = [Sampler(model, group, noise, on_progress).sample_predictions(sigma, sample_count) for group in groups]
    return SamplePredictions(*map(torch.cat, zip(*parts, strict=True)))
