"""`QuantileClipper`: the clipping threshold, the clip factors and the handling of non-finite gradients."""

import logging
import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from numbers import Real
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qstrong.clipping.autograd_graph import AutogradGraph, traverse_graph
from qstrong.clipping.clip_stats import ClipStats
from qstrong.clipping.compiled_nodes import allow_repeated_backward
from qstrong.clipping.distributed import all_gather_norms, get_process_group, track_ddp_wrapper
from qstrong.clipping.norm_window import NormWindow
from qstrong.clipping.per_sample_gradients import PerSampleGradients
from qstrong.clipping.registry import annotate_layers
from qstrong.clipping.tensor_ops import is_on_host, may_be_nonfinite
from qstrong.exceptions import InvalidParameterError, UnsupportedModelError
from qstrong.utils.devices import raise_malloc_trim_threshold
from qstrong.utils.validation import check_integer

logger = logging.getLogger(__name__)

_REENTRANT_BACKWARD_MESSAGE = (
    "A custom autograd.Function or hook wrote to .grad during the backward pass, which bypasses clipping; "
    "pass the parameters as inputs of the Function and return their gradients."
)
_NONFINITE_MESSAGE = (
    "Samples with an infinite or NaN gradient were excluded from this step; stats.nonfinite lists their indices."
)


class QuantileClipper:
    """Clip each sample's gradient to a quantile of the per-sample gradient norms.

    Call `backward(losses)` instead of `losses.mean().backward()`. A sample is one entry of `losses`. The rows that
    contribute to each loss are inferred from the autograd graph of every step, so several noise samples per example
    may be stacked in any order, and the order may change between steps.

    The backward of a custom `autograd.Function` runs two or three additional times to infer its batch layout. The
    class attribute `rowwise = True` skips this, and asserts that row r of each output depends only on row r of each
    input.

    Under `DistributedDataParallel`, all processes use one threshold. As a context manager, the clipper calls `remove`
    on exit.

    Args:
        model: The model whose trainable parameters the norms cover, or its `DistributedDataParallel` wrapper.
        quantile: The quantile of the norms that is the clipping threshold, in (0, 1]. 1 disables clipping.
        scaler: The `GradScaler` of a float16 training loop. Pass unscaled losses to `backward`, then call
            `scaler.step` and `scaler.update` as usual.
        window_size: The threshold is the quantile of the last `window_size` norms, and of at least the whole batch.
            So 1 gives each batch its own threshold. By default, a batch of fewer than 2 / (1 − `quantile`) samples
            uses a window of 256 norms, or of that many if it is more, and a larger batch has its own threshold.

    Raises:
        InvalidParameterError: If `model` is not an `nn.Module`, `quantile` is outside (0, 1], or `window_size` is not
            a positive integer.

    Examples:
        >>> import torch
        >>> from qstrong import QuantileClipper
        >>> model = torch.nn.Linear(4, 3)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> clipper = QuantileClipper(model, quantile=0.9)
        >>> x, y = torch.randn(20, 4), torch.randint(3, (20,))
        >>> optimizer.zero_grad()
        >>> stats = clipper.backward(torch.nn.functional.cross_entropy(model(x), y, reduction="none"))
        >>> optimizer.step()
        >>> int((stats.norms > stats.threshold).sum())  # The number of clipped samples.
        2

    References:
        Anonymous, "Q-STRONG: Quantum-Statistical Robustness with Noise-Guarded Dynamics for Learning" (dynamic
        clipping).

        Li et al. (2022), "Large Language Models Can Be Strong Differentially Private Learners" (ghost norms).
    """

    _quantile: float
    _parameter_names: dict[Tensor, str]

    def __init__(
        self,
        model: nn.Module,
        quantile: float = 0.9,
        scaler: torch.amp.GradScaler | None = None,
        *,
        window_size: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidParameterError(f"model must be an nn.Module, not {type(model).__name__}.")
        if window_size is not None:
            check_integer("window_size", window_size)
        self.quantile = quantile
        self._window = NormWindow(window_size)
        self._model: nn.Module | None = model
        self._scaler = scaler
        self._logged_fallback_names: set[str] = set()
        self._refresh_parameter_names()
        self._hook_handles = annotate_layers(model)
        self._has_registered_layers = bool(self._hook_handles)
        self._hook_handles += track_ddp_wrapper(model)
        raise_malloc_trim_threshold()

    @property
    def quantile(self) -> float:
        """The quantile of the norms that is the clipping threshold, in (0, 1]. It may be set between steps.

        Examples:
            >>> import torch
            >>> from qstrong import QuantileClipper
            >>> clipper = QuantileClipper(torch.nn.Linear(2, 1), quantile=0.95)
            >>> clipper.quantile = 0.8
            >>> clipper.quantile
            0.8
        """
        return self._quantile

    @quantile.setter
    def quantile(self, quantile: float) -> None:
        if not (isinstance(quantile, Real) and 0 < float(quantile) <= 1):
            raise InvalidParameterError(f"quantile must be above 0 and at most 1, such as 0.9, not {quantile!r}.")
        self._quantile = float(quantile)

    def backward(self, losses: Tensor) -> ClipStats:
        """Add the mean of the clipped per-sample gradients to the `.grad` of each parameter.

        A sample whose gradient is infinite or NaN contributes zero and is excluded from the quantile, with a
        `RuntimeWarning` on a CPU. With a `scaler`, a non-finite gradient from a finite loss is treated as an overflow
        instead, and the scaler skips the step. An empty batch adds nothing.

        Args:
            losses: One unscaled loss per sample, of shape (batch,), as from `reduction="none"`.

        Returns:
            The per-sample norms, the threshold, the non-finite samples and the parameters on the fallback path.

        Raises:
            InvalidParameterError: If `losses` has another shape or does not depend on a trainable parameter of the
                model, or if `remove` has been called.
            UnsupportedModelError: If the model uses reentrant checkpointing, `SyncBatchNorm` across processes,
                `static_graph=True` or a Function that writes to `.grad`, or a registered rule returns an invalid shape.

        Examples:
            The gradient of the loss w·x is x. The median norm is 2, so only the last sample is clipped.

            >>> import torch
            >>> from qstrong import QuantileClipper
            >>> model = torch.nn.Linear(2, 1, bias=False)
            >>> x = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 8.0]])
            >>> stats = QuantileClipper(model, quantile=0.5).backward(model(x)[:, 0])
            >>> stats.norms, stats.threshold
            (tensor([1., 2., 8.]), 2.0)
            >>> model.weight.grad
            tensor([[1.0000, 0.6667]])
        """
        if self._model is None:
            raise InvalidParameterError("This clipper has been removed from its model; create a new QuantileClipper.")
        _check_losses(losses)
        if not len(losses):
            return self._skip_empty_batch(self._model, losses)
        device_type = losses.device.type
        is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        graph = traverse_graph(losses.grad_fn)
        with (
            torch.no_grad(),
            torch.autocast(device_type, enabled=False) if is_autocast else nullcontext(),
            allow_repeated_backward(graph.edges),
        ):
            return self._clip_and_accumulate(self._model, losses, graph)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the window of recent norms. Save it with the optimizer's state, so that training resumes exactly.

        Examples:
            >>> import torch
            >>> from qstrong import QuantileClipper
            >>> model = torch.nn.Linear(1, 1, bias=False)
            >>> clipper = QuantileClipper(model, window_size=2)
            >>> stats = clipper.backward(model(torch.tensor([[1.0], [2.0], [3.0]]))[:, 0])
            >>> clipper.state_dict()
            {'norms': tensor([2., 3.])}
        """
        return {"norms": self._window.norms.clone()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Restore the window of recent norms. `quantile` and `window_size` are not part of the state.

        Args:
            state_dict: A result of `state_dict`.

        Raises:
            InvalidParameterError: If `state_dict` has no one-dimensional tensor under the key "norms".

        Examples:
            >>> import torch
            >>> from qstrong import QuantileClipper
            >>> model = torch.nn.Linear(1, 1, bias=False)
            >>> clipper = QuantileClipper(model, quantile=0.5, window_size=3)
            >>> clipper.load_state_dict({"norms": torch.tensor([2.0, 3.0])})
            >>> clipper.backward(model(torch.tensor([[100.0]]))[:, 0]).threshold
            3.0
        """
        norms = state_dict.get("norms") if isinstance(state_dict, Mapping) else None
        if not isinstance(norms, Tensor) or norms.ndim != 1:
            raise InvalidParameterError(
                'state_dict must come from QuantileClipper.state_dict(), with a one-dimensional tensor under "norms".'
            )
        self._window.norms = norms.detach().clone()

    def remove(self) -> None:
        """Remove the clipper's hooks from the model. The clipper cannot be used afterwards.

        Examples:
            >>> import torch
            >>> from qstrong import QuantileClipper
            >>> model = torch.nn.Linear(2, 1)
            >>> clipper = QuantileClipper(model)
            >>> stats = clipper.backward(model(torch.randn(4, 2))[:, 0])
            >>> clipper.remove()
        """
        for handle in self._hook_handles:
            handle.remove()
        self._model, self._hook_handles, self._parameter_names = None, [], {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()

    def _get_enabled_scaler(self) -> torch.amp.GradScaler | None:
        return self._scaler if self._scaler is not None and self._scaler.is_enabled() else None

    def _skip_empty_batch(self, model: nn.Module, losses: Tensor) -> ClipStats:
        scaler, process_group = self._get_enabled_scaler(), get_process_group(model)
        norms = torch.empty(0, dtype=self._get_norm_dtype(), device=losses.device)
        threshold = self._update_threshold(norms, process_group)
        # The other ranks wait for this rank's gradients, and `scaler.step` raises an error without any. They are zero.
        if losses.requires_grad and (scaler or process_group is not None):
            (scaler.scale(losses) if scaler else losses).sum().backward()
        return ClipStats(norms, threshold, ())

    def _get_norm_dtype(self) -> torch.dtype:
        """Return a dtype that does not depend on the batch, so that it is the same on all ranks."""
        has_double = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in self._parameter_names)
        return torch.float64 if has_double else torch.float32

    def _update_threshold(self, norms: Tensor, process_group: dist.ProcessGroup | None) -> Tensor:
        if process_group is not None:
            norms = all_gather_norms(norms.to(self._get_norm_dtype()), process_group)
        return self._window.update_threshold(norms, self._quantile) if len(norms) else norms.new_full((), math.nan)

    def _clip_and_accumulate(self, model: nn.Module, losses: Tensor, graph: AutogradGraph) -> ClipStats:
        scaler = self._get_enabled_scaler()
        # The same output gradient as in `losses.mean().backward()`, so half-precision gradients have the same range.
        loss_scale = (scaler.scale(torch.ones((), device=losses.device)) if scaler else 1) / len(losses)
        process_group, parameters = get_process_group(model), list(self._parameter_names)
        grad_versions = _get_grad_versions(parameters)
        gradients = PerSampleGradients(
            losses,
            graph,
            torch.empty_like(losses).fill_(loss_scale),
            self._is_model_parameter,
            use_registered_layers=self._has_registered_layers,
            has_equal_factors=self._quantile == 1,
        )
        if _get_grad_versions(parameters) != grad_versions:
            raise UnsupportedModelError(_REENTRANT_BACKWARD_MESSAGE)

        norms = gradients.norms.div_(loss_scale)
        threshold = self._update_threshold(norms, process_group)
        clip_factors, is_excluded = (threshold / norms).clamp_max_(1).nan_to_num_(1), None  # 0 / 0 gives 1.
        if may_be_nonfinite(norms):
            is_excluded = is_nonfinite = ~norms.isfinite()
            if scaler:
                # The loss scale may have caused an overflow. NaN gradients make the scaler skip the step and reduce it.
                has_overflow = (is_nonfinite & losses.isfinite()).any()
                clip_factors.masked_fill_(has_overflow, math.nan)
                is_excluded = is_nonfinite & ~has_overflow
            clip_factors.masked_fill_(is_excluded, 0)
            if is_on_host(is_excluded) and is_excluded.any():
                warnings.warn(_NONFINITE_MESSAGE, RuntimeWarning, stacklevel=3)
        gradients.accumulate_weighted_sum(clip_factors, is_excluded)

        fallback_causes = {self._parameter_names[tensor]: cause for tensor, cause in gradients.fallback_causes.items()}
        self._log_fallbacks(fallback_causes)
        return ClipStats(norms, threshold, tuple(sorted(fallback_causes)))

    def _log_fallbacks(self, causes: dict[str, str]) -> None:
        """Log the cause for each parameter name in `causes`, once per clipper."""
        for name, cause in causes.items():
            if name not in self._logged_fallback_names:
                self._logged_fallback_names.add(name)
                logger.debug("Parameter %r falls back to one autograd pass per sample: %s.", name, cause)

    def _is_model_parameter(self, tensor: Tensor) -> bool:
        if tensor in self._parameter_names:
            return True
        self._refresh_parameter_names()  # A layer may have been replaced.
        return tensor in self._parameter_names

    def _refresh_parameter_names(self) -> None:
        named_parameters = () if self._model is None else self._model.named_parameters()
        self._parameter_names = {parameter: name for name, parameter in named_parameters}


def _get_grad_versions(parameters: list[Tensor]) -> list[int | None]:
    """Return the version counter of each parameter's `.grad`, which an in-place update increments."""
    return [None if (gradient := parameter.grad) is None else gradient._version for parameter in parameters]


def _check_losses(losses: Tensor) -> None:
    if not isinstance(losses, Tensor) or losses.ndim != 1:
        actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InvalidParameterError(
            f"losses must be a tensor of shape (batch,), not {actual}; "
            'use reduction="none" and average over any other axes.'
        )
    if len(losses) and losses.grad_fn is None:
        raise InvalidParameterError(
            "losses has no autograd graph; compute it from a trainable model, outside torch.no_grad()."
        )
