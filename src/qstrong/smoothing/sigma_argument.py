"""Base classifiers that take the noise level as a second argument, as `Smoothed(pass_sigma=True)` calls them."""

import inspect
from typing import Any

from torch import Tensor, nn

from qstrong.exceptions import UnsupportedModelError
from qstrong.smoothing.model_state import Model

DENOISER_HINT = (
    "Smoothed adds the noise, so the model must not. For denoised smoothing as in Carlini et al.'s script, pass the "
    "classifier and the denoiser separately to qstrong.DenoisedClassifier."
)
TIMESTEP_HINT = f"If it is a diffusion timestep, the model probably adds noise itself. {DENOISER_HINT}"


class SigmaConditionedModule(nn.Module):
    """A module whose `forward(x, sigma)` needs the noise level. `Smoothed` passes it without `pass_sigma=True`."""

    def check_inputs(self, x: Tensor) -> None:
        """Raise if the inputs `x` do not suit the module. `Smoothed` calls this before it adds noise."""


class FixedSigmaModule(nn.Module):
    """Computes model(x, sigma). A traced copy has `sigma` as a constant, so it is valid for that noise level only."""

    def __init__(self, model: nn.Module, sigma: float) -> None:
        super().__init__()
        self.model, self.sigma = model, sigma

    def forward(self, x: Tensor) -> Any:
        return self.model(x, self.sigma)


def bind_sigma(model: Model, sigma: float | None) -> Model:
    """Return the function x ↦ model(x, sigma), as a module if `model` is one. If `sigma` is None, return `model`."""
    if sigma is None:
        return model
    return FixedSigmaModule(model, sigma) if isinstance(model, nn.Module) else lambda x: model(x, sigma)


def check_sigma_parameter(model: Model, pass_sigma: bool) -> None:
    """Raise if the signature of `model` contradicts `pass_sigma`. Model validation checks an unknown signature."""
    signature = _get_signature(model)
    if signature is None:
        return
    if pass_sigma and not _accepts_arguments(signature, 2):
        raise UnsupportedModelError(
            f"pass_sigma=True calls model(x, sigma), but the model's parameters are ({', '.join(signature.parameters)}"
            "). Add a second positional parameter for the noise level, or omit pass_sigma."
        )
    if not pass_sigma and requires_second_argument(model):
        raise UnsupportedModelError(
            f"The model requires a second argument, {list(signature.parameters)[1]!r}. If that is the noise level, "
            f"set pass_sigma=True. {TIMESTEP_HINT}"
        )


def requires_second_argument(model: Model) -> bool:
    """Return whether `model` can be called with two positional arguments, but not with one."""
    signature = _get_signature(model)
    return signature is not None and _accepts_arguments(signature, 2) and not _accepts_arguments(signature, 1)


def has_default_sigma(model: Model) -> bool:
    """Return whether the second parameter of `model` has a default value."""
    parameter = get_second_parameter(model)
    return parameter is not None and parameter.default is not inspect.Parameter.empty


def get_second_parameter(model: Model) -> inspect.Parameter | None:
    """Return the second parameter of `model`, or None if it has none or its signature is unknown."""
    signature = _get_signature(model)
    parameters = [] if signature is None else list(signature.parameters.values())
    return parameters[1] if len(parameters) > 1 else None


def _get_signature(model: Model) -> inspect.Signature | None:
    """Return the signature with which `model` is called, or None for native code. A hook can change the arguments."""
    if isinstance(model, nn.Module) and (model._forward_pre_hooks or type(model).__call__ is not nn.Module.__call__):
        return None
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model, follow_wrapped=False)
    except TypeError, ValueError:
        return None


def _accepts_arguments(signature: inspect.Signature, argument_count: int) -> bool:
    try:
        signature.bind(*[None] * argument_count)
    except TypeError:
        return False
    return True
