"""Checks that a noise sample's prediction is a fixed function of that sample alone, as the binomial bound assumes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from qstrong.exceptions import QStrongError, UnsupportedModelError
from qstrong.smoothing.model_state import Model, ModelSnapshot
from qstrong.smoothing.outputs import Scores
from qstrong.smoothing.sigma_argument import DENOISER_HINT, TIMESTEP_HINT
from qstrong.utils.devices import translate_allocation_errors
from qstrong.utils.messages import format_option

BATCH_DEPENDENCE_MESSAGE = (
    "The output of the model or gap for one row depends on the other rows of the batch, or is random, which "
    "invalidates the certificate. Check for statistics over axis 0, batch-wide scales (dynamic quantization), or a "
    "missing batch_first=True."
)
_GAUSSIAN_SAMPLERS = (torch.randn, torch.randn_like, torch.normal, Tensor.normal_)


class ScoreComparator:
    """Compares scores up to rounding, on a scale that is at least that of `typical_scores`.

    A column's scale is the larger of its own magnitude and the widest range of any column. So a constant masked logit
    of −10⁹ does not loosen the comparison of the other columns.
    """

    def __init__(self, typical_scores: Scores) -> None:
        self._min_scales = [_compute_column_scales(values) for values in typical_scores]

    def are_close(self, actual_scores: Scores, expected_scores: Scores, tolerance: float) -> bool:
        """Return whether all values differ by at most `tolerance` times their column's scale. NaN equals NaN."""
        for actual, expected, min_scale in zip(actual_scores, expected_scores, self._min_scales, strict=True):
            if actual.shape != expected.shape:
                return False
            if not torch.equal(actual, expected):
                is_close = (actual - expected).abs() <= tolerance * _compute_column_scales(expected).maximum(min_scale)
                if not (is_close | (actual == expected) | (actual.isnan() & expected.isnan())).all():
                    return False
        return True


def check_batch_independence(
    compute_scores: Callable[[Tensor], Scores],
    batch: Tensor,
    perturbation_mask: Tensor | int,
    batch_size: int,
    tolerance: float,
) -> ScoreComparator:
    """Raise if a row's scores are random, or depend on the other rows, the row's index or the batch size.

    `batch` holds the validation samples, and `batch_size` is the size that sampling will use. Returns a comparator on
    the scale of the scores of `batch`.
    """
    expected = compute_scores(batch)
    comparator = ScoreComparator(expected)
    # Batches of equal size run the same kernels, so their results must agree more closely.
    strict_tolerance = tolerance / 100
    if not comparator.are_close(compute_scores(batch), expected, strict_tolerance):
        with _GaussianNoiseDetector() as detector:
            compute_scores(batch)
        if detector.has_drawn_noise:
            raise UnsupportedModelError(
                f"The model adds noise itself, so it gives different outputs for the same input. {DENOISER_HINT}"
            )
        raise UnsupportedModelError(
            "The model or gap gives different outputs for the same input, but a prediction must depend only on its "
            "noise sample. Remove the randomness or state (such as F.dropout without training=self.training), and "
            "call .eval() on a module that a function wraps."
        )
    # Shift one half of the batch far up or down, and compare the scores of the other half.
    first_half, second_half = slice(len(batch) // 2), slice(len(batch) // 2, None)
    shift = perturbation_mask * (2 * batch + 4 * (perturbation_mask * batch).abs().max())
    shifted_up = compute_scores(torch.cat([batch[first_half], (batch + shift)[second_half]]))
    shifted_down = compute_scores(torch.cat([(batch - shift)[first_half], batch[second_half]]))
    comparisons = [
        (shifted_up.select_rows(first_half), expected.select_rows(first_half), strict_tolerance),
        (shifted_down.select_rows(second_half), expected.select_rows(second_half), strict_tolerance),
        (compute_scores(batch[:2]), expected.select_rows(slice(2)), tolerance),
    ]
    if not all(comparator.are_close(*comparison) for comparison in comparisons):
        raise UnsupportedModelError(BATCH_DEPENDENCE_MESSAGE)
    # The full-size batch runs last, because attention across its rows would exhaust the memory.
    row_indices = torch.arange(batch_size).flip(0) % len(batch)
    if not comparator.are_close(compute_scores(batch[row_indices]), expected.select_rows(row_indices), tolerance):
        raise UnsupportedModelError(BATCH_DEPENDENCE_MESSAGE)
    return comparator


def check_class_counts(level_scores: list[Scores]) -> int:
    """Return the number of classes, and raise unless it is the same in the scores of every noise level."""
    class_counts = [scores.logits.shape[1] for scores in level_scores]
    if len(set(class_counts)) > 1:
        raise UnsupportedModelError(
            f"The model must return the same number of classes at every noise level, not {class_counts}."
        )
    return class_counts[0]


@contextmanager
def forbid_batch_statistics(model: Model) -> Iterator[None]:
    """Raise when a BatchNorm layer is about to use batch statistics, before it updates its running statistics.

    The hook is global, so it also detects the layers that a function calls.
    """
    names = {module: f" {name!r}" for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
    thread_id = threading.get_ident()

    def check_batch_norm(module: nn.Module, inputs: Any) -> None:
        if not (isinstance(module, _BatchNorm) and threading.get_ident() == thread_id):
            return
        if module.running_mean is None:
            cause, hint = "has no running statistics", "Train it with track_running_stats=True, or use GroupNorm"
        elif module.training:
            cause, hint = "is in training mode", "Call .eval() on it, or pass the module itself"
        else:
            return
        raise UnsupportedModelError(
            f"The BatchNorm layer{names.get(module, '')} {cause}, so its output for one row depends on the other rows "
            f"of the batch, which invalidates the certificate. {hint}."
        )

    with nn.modules.module.register_module_forward_pre_hook(check_batch_norm):
        yield


@contextmanager
def forbid_state_changes(snapshot: ModelSnapshot) -> Iterator[None]:
    """Restore the model and raise if the block has changed its parameters or buffers."""
    try:
        yield
    finally:
        if not snapshot.has_same_state():
            snapshot.restore_state()
            raise UnsupportedModelError(
                "The model changes its own weights or buffers in its forward pass, so it is not a fixed classifier."
            )


@contextmanager
def translate_forward_errors(
    dtype: torch.dtype, input_shape: torch.Size, device: torch.device, sigma: float | None
) -> Iterator[None]:
    """Raise `UnsupportedModelError` if the caller's model rejects a batch. Use it only around calls to that model."""
    try:
        with translate_allocation_errors():
            yield
    except QStrongError, torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        sigma_clause = "" if sigma is None else f" and the float {sigma!r} as its second argument (pass_sigma=True)"
        # A float in place of an integer timestep fails as an index or as a tensor. Shape errors have other types.
        may_expect_timestep = sigma is not None and isinstance(error, AttributeError | LookupError | TypeError)
        hint = f"\nCheck the second argument. {TIMESTEP_HINT}" if may_expect_timestep else ""
        raise UnsupportedModelError(
            f"The model must accept a {dtype} batch of any size, with inputs of shape {tuple(input_shape)}, on "
            f"{device} ({format_option('device')} selects another device){sigma_clause}, but it raised: {error}{hint}"
        ) from error


class _GaussianNoiseDetector(TorchFunctionMode):
    """Records whether PyTorch draws Gaussian noise. It selects only the message for a model that is rejected."""

    has_drawn_noise = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_drawn_noise |= func in _GAUSSIAN_SAMPLERS
        return func(*args, **(kwargs or {}))


def _compute_column_scales(values: Tensor) -> Tensor:
    minimum, maximum = values.nan_to_num(0, 0, 0).aminmax(dim=0)
    return maximum.maximum(-minimum).clamp_min((maximum - minimum).max()) if values.numel() else maximum
