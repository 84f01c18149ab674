"""One-step denoising with a Diffusers model, and loading one without running its code."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from qstrong.data.paths import expand_home
from qstrong.exceptions import (
    InputNotFoundError,
    InvalidDataError,
    InvalidParameterError,
    MissingDependencyError,
    UnsupportedModelError,
)
from qstrong.utils.devices import translate_allocation_errors
from qstrong.utils.messages import format_items

# Both define xₜ = √ᾱₜ·x₀ + √(1 − ᾱₜ)·ε, and give the UNet xₜ and the integer t without rescaling.
_SCHEDULER_NAMES = ("DDPMScheduler", "DDIMScheduler")
_PREDICTION_TYPES = ("epsilon", "sample", "v_prediction")
# The scheduler settings that determine the denoiser. The others configure only multi-step sampling.
_SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
    "prediction_type",
)


class DiffusionDenoiser(nn.Module):
    """(Noisy images, σ) → the diffusion model's one-step estimate of the clean images, in [0, 1]."""

    def __init__(self, unet: Any, scheduler: Any) -> None:
        super().__init__()
        _check_class_names(type(unet).__name__, type(scheduler).__name__)
        _check_configs(unet.config, scheduler.config)
        betas = scheduler.betas.tolist()
        if not (betas and betas[0] < 1 and all(0 <= beta <= 1 for beta in betas)):
            raise UnsupportedModelError("The denoiser's scheduler must have betas in [0, 1], and the first below 1.")
        self.unet, self.prediction_type = unet, scheduler.config.prediction_type
        size = unet.config.sample_size
        self.channel_count = unet.config.in_channels
        self.image_size = (size, size) if isinstance(size, int) else size and tuple(size)
        # The σ of each timestep, in pixels of [0, 1]. Python floats are unaffected by `half()` and need no GPU
        # synchronization. A timestep with ᾱ = 0 has no signal, and can only be among the last.
        alpha_products = scheduler.alphas_cumprod.tolist()
        self.sigmas = tuple(math.sqrt((1 - value) / value) / 2 for value in alpha_products if value > 0)
        # A resumable job is identified by the model's tensors, so this buffer adds the schedule to its identity.
        settings = json.dumps([scheduler.config.get(key) for key in _SCHEDULE_KEYS], default=lambda x: x.tolist())
        digest = torch.tensor(list(hashlib.sha256(settings.encode()).digest()), dtype=torch.uint8, device=unet.device)
        self.register_buffer("schedule_digest", digest, persistent=False)
        self.eval()

    @classmethod
    def from_pipeline(cls, pipeline: Any) -> Self:
        """Use the UNet of a Diffusers pipeline, without copying it."""
        _check_components([name for name, component in pipeline.components.items() if component is not None])
        return cls(pipeline.unet, pipeline.scheduler)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load a model from the Hugging Face Hub or a local directory. Only safetensors weights are read, and no code.

        Raises:
            InputNotFoundError: `name` is a path, but not of a directory.
            MissingDependencyError: Diffusers is not installed.
            UnsupportedModelError: The model does not load, or is not an unconditional DDPM on pixels.
        """
        path = expand_home(name)
        is_local = isinstance(name, Path) or name.startswith((".", "/", "~")) or path.exists()
        if is_local and not path.is_dir():
            raise InputNotFoundError(f"The denoiser {str(name)!r} is not a directory. Pass that of a Diffusers model.")
        diffusers, source = _import_diffusers(), str(path if is_local else name)
        with _translate_loading_errors(name), _silence_diffusers():
            with suppress(OSError):  # A UNet and a scheduler that were saved separately have no pipeline index.
                index = diffusers.DiffusionPipeline.load_config(source)
                _check_components([key for key, value in index.items() if isinstance(value, list) and any(value)])
            unet_config, subfolder = _load_config(diffusers.UNet2DModel, source, "unet")
            scheduler_config, _ = _load_config(diffusers.DDPMScheduler, source, "scheduler")
            _check_class_names(unet_config.get("_class_name"), scheduler_config.get("_class_name"))
            if unet_config.get("quantization_config"):  # Diffusers may download kernels for it.
                raise UnsupportedModelError(f"The denoiser {str(name)!r} is quantized. Use its floating-point weights.")
            scheduler = getattr(diffusers, scheduler_config["_class_name"]).from_config(scheduler_config)
            unet, loading_info = diffusers.UNet2DModel.from_pretrained(
                source, subfolder=subfolder, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
            )
        for key, cause in (("missing_keys", "lack"), ("unexpected_keys", "have the unused tensors")):
            if tensor_names := sorted(loading_info[key]):
                raise UnsupportedModelError(
                    f"The weights of the denoiser {str(name)!r} do not match its config.json: they {cause} "
                    f"{format_items(tensor_names, 3)}."
                )
        return cls(unet.float().requires_grad_(False), scheduler)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def find_timestep(self, sigma: float) -> int:
        """Return the first timestep whose noise level is at least `sigma`."""
        for timestep, timestep_sigma in enumerate(self.sigmas):
            if timestep_sigma >= sigma:
                return timestep
        raise InvalidParameterError(
            f"σ = {sigma:g} exceeds {self.sigmas[-1]:.4g}, the noise level of the denoiser's last timestep. Give σ for "
            "pixels in [0, 1]."
        )

    def check_shape(self, images: Tensor) -> None:
        """Raise unless `images` is a batch with the channel count and image size that the UNet was trained on."""
        shape = tuple(images.shape)
        if len(shape) != 4 or shape[1:] != (self.channel_count, *(self.image_size or shape[2:])):
            height, width = self.image_size or ("height", "width")
            raise InvalidDataError(
                f"The denoiser takes a batch of images of shape ({self.channel_count}, {height}, {width}), channels "
                f"first, but one input has shape {shape[1:]}. Convert the images before certifying, or use a denoiser "
                "that was trained on their shape."
            )

    def forward(self, images: Tensor, sigma: float) -> Tensor:
        self.check_shape(images)
        timestep = self.find_timestep(sigma)
        signal_scale = 1 / math.sqrt(1 + 4 * self.sigmas[timestep] ** 2)  # √ᾱ
        noise_scale = 2 * self.sigmas[timestep] * signal_scale  # √(1 − ᾱ)
        # The estimate is a small difference of large terms, so only the UNet may run in 16 bits.
        dtype = torch.promote_types(images.dtype, torch.float32)
        sample = signal_scale * (2 * images.to(dtype) - 1)
        timesteps = torch.full((1,), timestep, device=images.device)
        # A model with a learned variance returns it in additional channels.
        output = self.unet(sample.to(images.dtype), timesteps).sample[:, : self.channel_count].to(dtype)
        if self.prediction_type == "epsilon":
            estimate = (sample - noise_scale * output) / signal_scale
        elif self.prediction_type == "v_prediction":
            estimate = signal_scale * sample - noise_scale * output
        else:
            estimate = output
        return ((estimate + 1) / 2).clamp(0, 1)


def _check_components(names: list[str]) -> None:
    if sorted(names) != ["scheduler", "unet"]:
        raise UnsupportedModelError(
            f"The denoiser's pipeline has the components {format_items(names)}, but must have only 'unet' and "
            "'scheduler'. A latent or conditional diffusion model cannot denoise pixels."
        )


def _check_class_names(unet_name: str | None, scheduler_name: str | None) -> None:
    if unet_name != "UNet2DModel":
        raise UnsupportedModelError(f"The denoiser must be an unconditional UNet2DModel, not a {unet_name}.")
    if scheduler_name not in _SCHEDULER_NAMES:
        raise UnsupportedModelError(
            f"The denoiser's scheduler must be a {' or '.join(_SCHEDULER_NAMES)}, not a {scheduler_name}. If the model "
            "was trained as a DDPM, replace it with DDPMScheduler.from_config(scheduler.config)."
        )


def _check_configs(unet: Mapping[str, Any], scheduler: Mapping[str, Any]) -> None:
    """Raise unless the configurations of a UNet and its scheduler describe an unconditional DDPM on [−1, 1]."""
    if unet["class_embed_type"] is not None or unet["num_class_embeds"] is not None:
        raise UnsupportedModelError("The denoiser is class-conditional, so it needs labels. Use an unconditional UNet.")
    if unet["time_embedding_type"] == "fourier":
        raise UnsupportedModelError("The denoiser has time_embedding_type='fourier': it is a score model, not a DDPM.")
    has_learned_variance = scheduler.get("variance_type") in ("learned", "learned_range")
    if unet["out_channels"] not in (unet["in_channels"], unet["in_channels"] * (2 if has_learned_variance else 1)):
        raise UnsupportedModelError(
            f"The denoiser has in_channels={unet['in_channels']} and out_channels={unet['out_channels']}. An "
            "unconditional UNet returns as many channels as it takes, or twice as many if its scheduler's "
            "variance_type is 'learned' or 'learned_range'."
        )
    if scheduler["prediction_type"] not in _PREDICTION_TYPES:
        raise UnsupportedModelError(
            f"The denoiser's prediction_type must be one of {format_items(_PREDICTION_TYPES)}, not "
            f"{scheduler['prediction_type']!r}."
        )
    if scheduler.get("predict_epsilon") is False and scheduler["prediction_type"] == "epsilon":
        raise UnsupportedModelError(
            "The denoiser's scheduler has the obsolete predict_epsilon=False, which Diffusers ignores. Set "
            "prediction_type='sample'."
        )
    if scheduler["clip_sample"] and scheduler["clip_sample_range"] != 1:
        raise UnsupportedModelError(
            f"The denoiser's scheduler has clip_sample_range={scheduler['clip_sample_range']}, but the model must be "
            "trained on pixels in [−1, 1]."
        )


def _load_config(component_class: Any, source: str, subfolder: str) -> tuple[dict[str, Any], str | None]:
    """Return a component's configuration and `subfolder` in the pipeline layout, or with None in the flat layout."""
    if not Path(source).is_dir() or Path(source, subfolder).is_dir():
        with suppress(OSError):
            return component_class.load_config(source, subfolder=subfolder), subfolder
    return component_class.load_config(source), None


@contextmanager
def _translate_loading_errors(name: str | Path) -> Iterator[None]:
    try:
        with translate_allocation_errors():
            yield
    except UnsupportedModelError:
        raise
    except (AttributeError, ImportError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"The denoiser {str(name)!r} did not load as a Diffusers model with safetensors weights, from the Hugging "
            f"Face Hub or a directory: {' '.join(str(error).split())[:400]}"
        ) from error


@contextmanager
def _silence_diffusers() -> Iterator[None]:
    """Diffusers logs the loading errors that are raised here, and passes a deprecated argument to the Hub's client."""
    logging = _import_diffusers().utils.logging
    previous_level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument is deprecated")
            yield
    finally:
        logging.set_verbosity(previous_level)


def _import_diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise MissingDependencyError(
            'A denoiser from the Hugging Face Hub or a directory needs Diffusers: pip install ".[diffusers]"'
        ) from None
    return diffusers
