"""Numerical inference of the input layouts of an operation that has no batch-axis rule.

The node's backward runs on a random output gradient, and again with each sample's elements multiplied by that sample's
*tag*. Tags are signed powers of two, so they do not change rounding. An element of an input gradient that depends on
one sample is therefore multiplied by exactly that sample's tag, and an element that mixes samples is not.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qstrong.clipping.autograd_graph import Node, run_node_backward
from qstrong.clipping.batch_layout import BatchLayout

# The number of distinct tags per pass. The largest tag, 2^(base/2 − 1), must not overflow the gradient's dtype.
_TAG_BASE = 128
_FLOAT16_TAG_BASE = 16


def infer_input_layouts(
    node: Node, output_layouts: dict[int, BatchLayout], input_indices: Collection[int]
) -> dict[int, BatchLayout | None]:
    """Return the layout of the gradient of each input in `input_indices`, or None for one that mixes samples."""
    output_metadata = node._input_metadata
    input_metadata = [child._input_metadata[index] for child, index in node.next_functions if child is not None]
    if any(0 in output_metadata[index].shape for index in output_layouts):
        return dict.fromkeys(input_indices)
    first_index, first_layout = next(iter(output_layouts.items()))
    batch_size, device = first_layout.batch_size, output_metadata[first_index].device
    generator = torch.Generator(device).manual_seed(0)  # The state of the global generator must not change.
    random_grads = {index: _sample_uniform(output_metadata[index], generator) for index in output_layouts}

    def compute_input_grads(tags: Tensor | None) -> list[Any]:
        output_grads: list[Tensor | None] = [None] * len(output_metadata)
        for index, gradient in random_grads.items():
            output_grads[index] = gradient if tags is None else output_layouts[index].scale_samples(gradient, tags)
        return [
            gradient.to_dense() if gradient is not None and index in input_indices else None
            for index, gradient in enumerate(run_node_backward(node, output_grads))
        ]

    has_float16 = any(metadata.dtype == torch.float16 for metadata in (*output_metadata, *input_metadata))
    base = _FLOAT16_TAG_BASE if has_float16 else _TAG_BASE
    tags_by_pass = _build_tags(batch_size, base, device)
    period_count = math.prod(output_metadata[first_index].shape) // first_layout.period
    input_layouts: dict[int, BatchLayout | None] = dict.fromkeys(input_indices)
    grads_by_input = zip(compute_input_grads(None), *map(compute_input_grads, tags_by_pass), strict=True)
    for input_index, (untagged_grad, *tagged_grads) in enumerate(grads_by_input):
        if untagged_grad is None or not untagged_grad.numel():
            continue
        if any(gradient is None for gradient in tagged_grads):
            continue
        candidates = itertools.chain(
            _iter_cyclic_layouts(untagged_grad.numel(), batch_size, period_count),
            _iter_decoded_layouts(untagged_grad, tagged_grads, batch_size, base),
        )
        input_layouts[input_index] = next(
            (layout for layout in candidates if _is_consistent(layout, untagged_grad, tagged_grads, tags_by_pass)), None
        )
    return input_layouts


def _sample_uniform(metadata: Any, generator: torch.Generator) -> Tensor:
    tensor = torch.empty(metadata.shape, dtype=metadata.dtype, device=metadata.device)
    return tensor.uniform_(-1, 1, generator=generator)


@lru_cache(maxsize=8)
def _build_tags(batch_size: int, base: int, device: torch.device) -> list[Tensor]:
    """Return the tags (batch,) of each pass. Pass k encodes digit k of the sample index, so any two samples differ."""
    digit_weight, tags_by_pass = 1, []
    while digit_weight < batch_size:
        digits = [sample_index // digit_weight % base for sample_index in range(batch_size)]
        tags_by_pass.append(torch.tensor([(-1.0) ** digit * 2.0 ** (digit // 2) for digit in digits], device=device))
        digit_weight *= base
    return tags_by_pass


def _iter_cyclic_layouts(element_count: int, batch_size: int, period_count: int) -> Iterator[BatchLayout]:
    """Yield each layout without `sample_indices` for a tensor of `element_count` elements.

    A sparse gradient is consistent with several. The one that has the output's `period_count` comes first, because it
    is the most likely to be valid for earlier operations too.
    """
    if element_count % batch_size == 0:
        sample_size = element_count // batch_size
        if sample_size % period_count == 0:
            yield BatchLayout(batch_size, sample_size // period_count)
        small_divisors = [divisor for divisor in range(1, math.isqrt(sample_size) + 1) if sample_size % divisor == 0]
        block_sizes = {size for divisor in small_divisors for size in (divisor, sample_size // divisor)}
        for block_size in sorted(block_sizes, reverse=True):
            if block_size * period_count != sample_size:
                yield BatchLayout(batch_size, block_size)


def _iter_decoded_layouts(
    untagged_grad: Tensor, tagged_grads: list[Tensor], batch_size: int, base: int
) -> Iterator[BatchLayout]:
    """For each row size, yield the layout that assigns a row to the sample whose tags scale its largest element.

    Rows with a zero gradient are assigned round-robin.
    """
    device = untagged_grad.device
    for axis in range(max(untagged_grad.ndim - 1, 1) if untagged_grad.ndim else 0):
        rows = untagged_grad.reshape(-1, math.prod(untagged_grad.shape[axis + 1 :]))
        argmax = rows.abs().argmax(1, keepdim=True)
        indices = torch.zeros(len(rows), device=device)
        for digit_index, tagged_grad in enumerate(tagged_grads):
            tags = (tagged_grad.reshape(rows.shape).gather(1, argmax) / rows.gather(1, argmax)).real.float()[:, 0]
            indices += base**digit_index * (2 * tags.abs().log2().round() + (tags < 0))
        indices = torch.where(indices.isfinite(), indices.long(), torch.arange(len(rows), device=device))
        yield BatchLayout(batch_size, rows.shape[1], tuple((indices % batch_size).tolist()))


def _is_consistent(
    layout: BatchLayout, untagged_grad: Tensor, tagged_grads: list[Tensor], tags_by_pass: list[Tensor]
) -> bool:
    """Return whether dividing each of `tagged_grads` by its tags according to `layout` gives `untagged_grad`."""
    for tagged_grad, tags in zip(tagged_grads, tags_by_pass, strict=True):
        actual = layout.scale_samples(tagged_grad, 1 / tags)
        if not torch.equal(actual, untagged_grad):
            # Scaling a subnormal number does round, and a sample with non-finite activations gives no information.
            is_close = torch.isclose(actual, untagged_grad, rtol=1e-6, atol=torch.finfo(untagged_grad.dtype).tiny)
            is_finite = untagged_grad.isfinite()
            if not (is_finite.any() and (is_close | ~is_finite).all()):
                return False
    return True
