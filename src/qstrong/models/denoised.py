"""`DenoisedClassifier`, the base classifier of denoised smoothing."""

import math
import numbers
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qstrong.exceptions import InvalidDataError, InvalidParameterError, UnsupportedModelError
from qstrong.models.diffusion import DiffusionDenoiser
from qstrong.smoothing.model_state import Model, get_input_dtype, get_model_device
from qstrong.smoothing.sigma_argument import SigmaConditionedModule, get_second_parameter, requires_second_argument

# Clean pixels may leave [0, 1] by this much, which covers the overshoot of bicubic resizing.
_PIXEL_RANGE_TOLERANCE = 0.25
# This fraction of the pixels may exceed that tolerance, as an adversarial perturbation can make them.
_MAX_OUTLIER_FRACTION = 0.01


class DenoisedClassifier(SigmaConditionedModule):
    """A denoiser followed by a classifier, so that `Smoothed` can certify a classifier that never saw noise.

    `denoised(x, sigma)` computes `model(denoised.denoise(x, sigma))`, and adds no noise. `Smoothed` passes it the σ
    of each noise level, so schedules and `calibrate` work. The denoiser affects accuracy, but not the guarantee.

    Args:
        model: The classifier: a module or function that maps a batch of images in [0, 1], channels first, to logits or
            to an object with `.logits`. It must do its own resizing and normalization.
        denoiser: An unconditional DDPM on pixels, as a Hugging Face name, a local directory or a Diffusers pipeline.
            Or your own module or function, which returns the clean images. That is called as `denoiser(x, sigma)` if
            its second parameter is required or is named `sigma`, and otherwise as `denoiser(x)`.

    Attributes:
        model: The classifier.
        denoiser: Your own denoiser, or a module that runs the diffusion model and is always in eval mode.

    Raises:
        InputNotFoundError: If `denoiser` is a path, but not of a directory.
        MissingDependencyError: If `denoiser` is a name or a directory, and Diffusers is not installed.
        UnsupportedModelError: If `model` cannot be called with one batch, or the diffusion model does not load, is
            conditional or latent, or has a scheduler other than `DDPMScheduler` or `DDIMScheduler`.

    Examples:
        With a diffusion model, the call is `DenoisedClassifier(model, denoiser="google/ddpm-cifar10-32")`. This
        denoiser replaces each image by its mean, for a classifier that reads one pixel:

        >>> import torch
        >>> from qstrong import DenoisedClassifier, Smoothed
        >>> def classify(x):
        ...     return torch.column_stack([1 - x[:, 0, 0, 0], x[:, 0, 0, 0]])
        >>> denoised = DenoisedClassifier(classify, denoiser=lambda x: x.mean((2, 3), keepdim=True).expand_as(x))
        >>> images = torch.full((1, 1, 8, 8), 0.75)
        >>> for model in (classify, denoised):
        ...     print(Smoothed(model, sigma=0.5).certify(images, n=10_000, seed=0).radius > 1)
        [False]
        [ True]

    References:
        Carlini et al. (2023), "(Certified!!) Adversarial Robustness for Free!".
    """

    def __init__(self, model: Model, denoiser: str | Path | Model) -> None:
        super().__init__()
        if not callable(model):
            raise UnsupportedModelError(
                f"A denoiser needs a model that is a torch module or a function, not a {type(model).__name__}."
            )
        if requires_second_argument(model):
            raise UnsupportedModelError(
                "The model behind a denoiser is called as model(x), but this one requires a second argument. Pass the "
                "classifier alone, without a denoiser or noise of its own."
            )
        self.model = model
        self.denoiser = _build_denoiser(denoiser, model)
        parameter = get_second_parameter(self.denoiser)
        self._passes_sigma = requires_second_argument(self.denoiser) or bool(parameter and parameter.name == "sigma")
        if self._passes_sigma and parameter and parameter.name in ("t", "timestep", "timesteps"):
            raise UnsupportedModelError(
                f"The denoiser's second parameter is {parameter.name!r}, but it would receive σ and not a timestep. "
                "Pass a Diffusers UNet as DDPMPipeline(unet, scheduler), or wrap the model as denoiser(x, sigma)."
            )

    def forward(self, x: Tensor, sigma: float) -> Any:
        """Return the classifier's output for `denoise(x, sigma)`."""
        return self.model(self.denoise(x, sigma).to(get_input_dtype(self.model)).contiguous())

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        """Estimate the clean images.

        Args:
            x: A batch of images in [0, 1] plus Gaussian noise, without clipping.
            sigma: The standard deviation of that noise. If it is 0, the result is `x`.

        Returns:
            A batch with the shape of `x`. A diffusion model's result is clipped to [0, 1].

        Raises:
            InvalidParameterError: If `sigma` is negative, or exceeds the noise level of the last timestep.
            InvalidDataError: If `x` is not floating-point, or has another shape than the diffusion model's images.
            UnsupportedModelError: If your own denoiser returns anything but a tensor with the shape of `x`.
        """
        if not (isinstance(sigma, numbers.Real) and 0 <= sigma < math.inf):
            raise InvalidParameterError(f"sigma must be a finite number of at least 0, not {sigma!r}.")
        if not x.is_floating_point():
            raise InvalidDataError(f"x must hold floating-point pixels in [0, 1], not {x.dtype}.")
        if sigma == 0:
            return x
        images = x.to(get_input_dtype(self.denoiser))
        output = self.denoiser(images, sigma) if self._passes_sigma else self.denoiser(images)
        if not (isinstance(output, Tensor) and output.shape == x.shape):
            actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UnsupportedModelError(f"The denoiser must return a tensor of shape {tuple(x.shape)}, not {actual}.")
        return output

    def check_inputs(self, x: Tensor) -> None:
        """Check that the images `x`, before any noise is added, suit the diffusion model. `Smoothed` calls this.

        Args:
            x: A batch of clean images. Your own denoiser accepts any.

        Raises:
            InvalidDataError: If `x` has another shape than the diffusion model's images, or is far outside [0, 1].
        """
        if not isinstance(self.denoiser, DiffusionDenoiser):
            return
        self.denoiser.check_shape(x)
        is_outlier = (x - 0.5).abs() > 0.5 + _PIXEL_RANGE_TOLERANCE
        if is_outlier.flatten(1).float().mean(1).max() > _MAX_OUTLIER_FRACTION:
            minimum, maximum = map(float, x.aminmax())
            raise InvalidDataError(
                f"The denoiser takes pixels in [0, 1], but the input ranges from {minimum:.3g} to {maximum:.3g}. "
                "Scale the images to [0, 1], and move any normalization into the classifier."
            )


def _build_denoiser(denoiser: Any, model: Model) -> Model:
    if isinstance(denoiser, str | Path):
        return DiffusionDenoiser.from_pretrained(denoiser).to(get_model_device(model))
    if not isinstance(denoiser, nn.Module) and hasattr(type(denoiser), "components"):
        return DiffusionDenoiser.from_pipeline(denoiser)
    if not callable(denoiser):
        raise UnsupportedModelError(
            "denoiser must be a Hugging Face name, a directory, a Diffusers pipeline, a torch module or a function, "
            f"not a {type(denoiser).__name__}."
        )
    return denoiser
