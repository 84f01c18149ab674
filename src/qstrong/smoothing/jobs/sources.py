"""The rows of a job, read on demand from a `Dataset`, a `DataLoader` or an array."""

import functools
import hashlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from qstrong.exceptions import InvalidDataError
from qstrong.smoothing.certificates import Certificates
from qstrong.smoothing.input_validation import convert_to_batch
from qstrong.smoothing.jobs.journal import Label, RowId
from qstrong.utils.messages import format_items

_INPUT_KEYS, _LABEL_KEYS = ("pixel_values", "image", "input", "x"), ("label", "labels", "target", "y")

type Example = tuple[Any, Any]


class Row(NamedTuple):
    """One validated example. `inputs` is a batch of one, and `label` is None if the data has no labels."""

    row_id: RowId
    inputs: Tensor
    label: Label | None

    def compute_input_hash(self) -> str:
        return hashlib.sha256(self.inputs.cpu().double().numpy().tobytes()).hexdigest()[:16]


class LazyRow(NamedTuple):
    """A row that is read only if the job needs it. `read_example` returns its input and its label or None."""

    row_id: RowId
    read_example: Callable[[], Example]

    def load_row(self) -> Row:
        x, label = self.read_example()
        try:
            # The copy protects against a dataset that reuses one buffer for every example.
            inputs = convert_to_batch(x[None] if isinstance(x, Tensor) else [x]).clone()
        except InvalidDataError as error:
            raise InvalidDataError(f"Row {self.row_id} has an invalid input: {error}") from error
        if not inputs.isfinite().all():
            raise InvalidDataError(f"Row {self.row_id} holds NaN or infinity. Impute the value or drop the row.")
        return Row(self.row_id, inputs, None if label is None else _convert_to_label(label, self.row_id))


@dataclass(frozen=True)
class RowSource:
    """The rows of a job, in the order of its results.

    Attributes:
        rows: For a stream, it can be iterated once, and a row must be loaded before the next is taken.
        row_ids: The ID of each of `rows`. None for a stream of unknown length, whose IDs are increasing integers.
        units: A description of the units of the inputs.
    """

    rows: Iterable[LazyRow]
    row_ids: Sequence[RowId] | None
    units: str = Certificates.units

    def select_rows(self, positions: slice) -> RowSource:
        """Return the rows at `positions`, which has no negative field. They keep their IDs."""
        rows = itertools.islice(self.rows, positions.start, positions.stop, positions.step)
        if self.row_ids is None:
            return replace(self, rows=rows)
        return replace(self, rows=list(rows), row_ids=self.row_ids[positions])


def is_dataset(x: Any) -> bool:
    return isinstance(x, torch_data.Dataset | torch_data.DataLoader)


def open_source(x: Any, is_collective: bool) -> RowSource:
    """Return the rows of the argument `x` of `Smoothed.certify`.

    If `is_collective`, the job divides the rows among the ranks itself, so a `DistributedSampler` selects all of them.
    """
    loader = x if isinstance(x, torch_data.DataLoader) else None
    dataset = x if loader is None else loader.dataset
    if not is_dataset(x):
        dataset = torch_data.TensorDataset(convert_to_batch(x))
    if isinstance(dataset, torch_data.IterableDataset):
        return RowSource(_iter_stream(x, is_batched=loader is not None and loader.batch_sampler is not None), None)
    if not isinstance(dataset, Sized):
        raise InvalidDataError(f"The dataset {type(dataset).__name__} must define __len__, or be an IterableDataset.")
    indices = range(len(dataset)) if loader is None else _list_loader_indices(loader, len(dataset), is_collective)
    collate = None if loader is None or loader.collate_fn is torch_data.default_collate else loader.collate_fn
    read_example = functools.partial(_read_example, dataset, collate)
    return create_indexed_source(read_example, indices, _resolve_subset_indices(dataset, indices))


def create_indexed_source(
    read_example: Callable[[int], Example],
    indices: Sequence[int],
    row_ids: Sequence[RowId],
    units: str = Certificates.units,
) -> RowSource:
    """Return the rows `read_example(index)` for each of `indices`, with the corresponding `row_ids`."""
    if repeated_ids := [row_id for row_id, count in Counter(row_ids).items() if count > 1]:
        raise InvalidDataError(
            f"The data selects row {format_items(repeated_ids, 5)} more than once, but a row has one certificate. "
            "Remove the repeated indices, or the sampler that draws with replacement."
        )
    pairs = zip(row_ids, indices, strict=True)
    return RowSource(
        [LazyRow(row_id, functools.partial(read_example, index)) for row_id, index in pairs], row_ids, units
    )


def _list_loader_indices(loader: torch_data.DataLoader, dataset_size: int, is_collective: bool) -> Sequence[int]:
    """Return the indices that `loader` samples: in the order of a list, else sorted, which undoes a shuffle."""
    batch_sampler = loader.batch_sampler
    if batch_sampler is None:
        raise InvalidDataError(
            "A DataLoader with batch_size=None does not identify its rows. Give it a batch size, or pass its dataset."
        )
    # Reading the inner sampler also includes the rows that `drop_last` would omit.
    sampler = batch_sampler.sampler if type(batch_sampler) is torch_data.BatchSampler else None
    if is_collective and isinstance(sampler, torch_data.DistributedSampler):
        return range(dataset_size)
    indices = _convert_to_indices(itertools.chain(*batch_sampler) if sampler is None else sampler, dataset_size)
    return indices if isinstance(sampler, Sequence | np.ndarray | Tensor) else sorted(indices)


def _resolve_subset_indices(dataset: Any, indices: Sequence[int]) -> Sequence[int]:
    """Translate `indices` of `dataset` to those of its first ancestor that is not a `Subset`."""
    while isinstance(dataset, torch_data.Subset):
        parent: Any = dataset.dataset
        indices = _convert_to_indices([dataset.indices[index] for index in indices], len(parent))
        dataset = parent
    return indices


def _convert_to_indices(keys: Iterable[Any], dataset_size: int) -> list[int]:
    """Return `keys` as non-negative integers. As in a sequence, a negative key counts from the end."""
    all_indices, indices = range(dataset_size), []
    for key in keys:
        try:
            indices.append(all_indices[operator.index(key)])
        except (IndexError, TypeError) as error:
            raise InvalidDataError(f"{key!r} is not an index of a dataset of {dataset_size:,} rows.") from error
    return indices


def _read_example(dataset: Any, collate: Callable[[list[Any]], Any] | None, index: int) -> Example:
    if collate is None:
        return _split_input_and_label(dataset[index])
    # Collating each example alone makes its input independent of the other rows, and of their order.
    examples = _split_batch(collate([dataset[index]]))
    if len(examples) != 1:
        raise InvalidDataError(
            f"collate_fn must return one row per example, but gave {len(examples)} for index {index}."
        )
    return examples[0]


def _iter_stream(items: Iterable[Any], is_batched: bool) -> Iterator[LazyRow]:
    examples = (
        itertools.chain.from_iterable(map(_split_batch, items)) if is_batched else map(_split_input_and_label, items)
    )
    for position, example in enumerate(examples):
        yield LazyRow(position, functools.partial(tuple, example))


def _split_batch(batch: Any) -> list[Example]:
    inputs, labels = _split_input_and_label(batch)
    try:
        return list(zip(inputs, [None] * len(inputs) if labels is None else labels, strict=True))
    except (TypeError, ValueError) as error:
        raise InvalidDataError(f"A batch must hold inputs, and at most one label for each: {error}") from error


def _split_input_and_label(item: Any) -> Example:
    """Read an example or a batch: inputs alone, a sequence that starts with inputs and labels, or a mapping."""
    if isinstance(item, Mapping):
        x, label = (next((item[key] for key in keys if key in item), None) for keys in (_INPUT_KEYS, _LABEL_KEYS))
        if x is None:
            raise InvalidDataError(
                f"An example has the keys {format_items(item)}, and no input in {format_items(_INPUT_KEYS)}."
            )
        return x, label
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _convert_to_label(value: Any, row_id: RowId) -> Label:
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    label = value.item() if is_array and math.prod(value.shape) == 1 else value
    if not isinstance(label, int | float | str) or (isinstance(label, float) and not math.isfinite(label)):
        raise InvalidDataError(
            f"The label of row {row_id} must be one finite number or string, not {format_items([value])}. "
            "Convert a one-hot label with argmax."
        )
    return label
