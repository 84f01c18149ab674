"""Reading logits, gaps and predicted classes from the output of a base classifier."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.smoothing.noise import NoiseStream
from qstrong.smoothing.readout import RandomReadout

GapName = Literal["spectral", "metric", "margin"]
Gap = GapName | Callable[[Any], Tensor] | None


class SamplePredictions(NamedTuple):
    """The result of `predict_class_indices` and the gap for each noise sample. Both have shape (inputs, samples)."""

    class_indices: Tensor
    gaps: Tensor


class Scores(NamedTuple):
    """The outputs that model validation compares, in float64 on the CPU.

    `logits` has shape (rows, classes). `gaps` has shape (rows, 1), or (rows, 0) if the gap is the logit margin.
    """

    logits: Tensor
    gaps: Tensor

    def select_rows(self, indices: Tensor | slice) -> Scores:
        return Scores(self.logits[indices], self.gaps[indices])

    @staticmethod
    def concatenate_rows(parts: list[Scores]) -> Scores:
        return Scores(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class OutputReader:
    """Converts a backend's outputs to logits and gaps, first applying `head` in `dtype` if the model has one.

    `readout` applies only to the samples that are counted, not to the scores that validation compares.
    """

    head: Callable[[Tensor], Any] | None
    dtype: torch.dtype
    gap: Gap
    readout: RandomReadout | None = None

    def read_block(
        self, outputs: list[Any], row_count: int, with_gap: bool, noise: NoiseStream
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits and gaps of consecutive batches. Without a head, `outputs` must hold one batch."""
        output = outputs[0]
        if self.head is not None:
            features, readout = torch.cat(outputs).to(self.dtype), self.readout
            output = (
                self.head(features) if readout is None else readout.run_head(self.head, features, noise.readout_rng)
            )
        return read_logits(output, row_count), read_gap(output, row_count, self.gap) if with_gap else None

    def read_scores(self, output: Any, row_count: int) -> Scores:
        """Return a copy of the logits and gaps of one batch."""
        output = output if self.head is None else self.head(output.to(self.dtype))
        logits = read_logits(output, row_count)
        gaps = logits[:, :0] if uses_margin(output, self.gap) else read_gap(output, row_count, self.gap)[:, None]
        return Scores(*(values.cpu().to(torch.float64, copy=True) for values in (logits, gaps)))


def read_logits(output: Any, row_count: int) -> Tensor:
    """Return the logits, of shape (row_count, classes), from a tensor, a mapping or an object with `.logits`."""
    logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise UnsupportedModelError(
            f"The model must return logits or an object with .logits, not a {type(logits).__name__}."
        )
    if logits.ndim != 2 or len(logits) != row_count or logits.shape[1] < 2:
        raise UnsupportedModelError(
            f"For {row_count} inputs the model must return logits of shape ({row_count}, classes) with at least 2 "
            f"classes, not {tuple(logits.shape)}.{_get_single_output_hint(logits, row_count)}"
        )
    return logits


def read_gap(output: Any, row_count: int, gap: Gap) -> Tensor:
    """Return the gap of each row of `output`. `gap` has the meaning that it has in `Smoothed`."""
    if uses_margin(output, gap):
        logits = read_logits(output, row_count).float()
        max_logit, class_index = logits.max(1, keepdim=True)
        return max_logit[:, 0] - logits.scatter(1, class_index, -torch.inf).amax(1)
    if callable(gap):
        values = torch.as_tensor(gap(output))
    elif getattr(output, attribute := "metric_gap" if gap == "metric" else "gap", None) is None:
        raise InvalidParameterError(
            f"gap={gap!r} needs an output with .{attribute}, which the model does not return. Use gap='margin'."
        )
    else:
        values = torch.as_tensor(output.metric_gap() if gap == "metric" else output.gap)
    if values.shape != (row_count,):
        raise UnsupportedModelError(
            f"The gap must be one number per input, of shape ({row_count},), not {tuple(values.shape)}."
        )
    return values


def predict_class_indices(logits: Tensor) -> Tensor:
    """Return the argmax of each row.

    If a logit is NaN or the largest is infinite, the result is the number of classes, which counts toward no class.
    """
    max_logit, class_index = logits.max(1)
    return class_index.where(max_logit.isfinite(), logits.shape[1])


def uses_margin(output: Any, gap: Gap) -> bool:
    """Return whether the gap is the margin between the top two logits: the default if `output` has no `.gap`."""
    return gap == "margin" or (gap is None and not hasattr(output, "gap"))


def _get_single_output_hint(output: Tensor, row_count: int) -> str:
    """Return how to convert one value per input to one score per class, or "" for any other shape."""
    if output.shape not in ((row_count,), (row_count, 1)):
        return ""
    if not output.is_floating_point():
        return " For a class index c, return torch.nn.functional.one_hot(c.flatten().long(), class_count).float()."
    return (
        " For a probability p (after a sigmoid, threshold 0.5), return torch.column_stack([1 - p, p]). "
        "For a logit z (before any sigmoid, threshold 0), return torch.column_stack([-z, z])."
    )
