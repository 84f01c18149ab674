"""A frozen Hugging Face image model as a backbone."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qstrong.exceptions import InvalidDataError, MissingDependencyError, UnsupportedModelError
from qstrong.models.preprocessing import apply_preprocessing, measure_preprocessing, translate_model_errors
from qstrong.smoothing.backends.fusion import fuse_if_equivalent
from qstrong.utils.progress import track_progress

_DEFAULT_INPUT_SHAPE = (3, 224, 224)
_BATCH_SIZE = 16
_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"


class PretrainedBackbone(nn.Module):
    """Images in [0, 1] → features. The module resizes and normalizes, so both follow any added noise.

    `metadata` is JSON from which `from_metadata` builds the same module offline, without its weights. It has
    the model's `config`, the `pooling`, and the `preprocessing` for images of `image_size`. In format 1 it has
    `config`, `side`, `resizing`, `mean` and `std`.
    """

    def __init__(self, model: nn.Module, metadata: dict[str, Any], processor: Any = None) -> None:
        """With the model's image `processor`, the module also takes images of other sizes than `image_size`."""
        super().__init__()
        self.metadata, self._processor = metadata, processor
        self.model: Any = getattr(model, "vision_model", model).float().requires_grad_(False).eval()
        self._preprocessing_by_size = {}
        if "preprocessing" in metadata:
            self._preprocessing_by_size[tuple(metadata["image_size"])] = metadata["preprocessing"]
        self.register_load_state_dict_pre_hook(_convert_renamed_keys)

    @classmethod
    def from_pretrained(cls, name: str, shape: tuple[int, ...] = _DEFAULT_INPUT_SHAPE) -> Self:
        """Load a model from the Hugging Face Hub or a local directory. Only safetensors weights are read, and no code.

        Raises:
            MissingDependencyError: Transformers is not installed.
            UnsupportedModelError: The model does not load or, for images of `shape`, its features
                cannot be reproduced or are random.
        """
        transformers = _import_transformers()
        try:
            processor = _load_processor(name)
            with _disable_safetensors_conversion():
                model, loading_info = transformers.AutoModel.from_pretrained(
                    name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
                )
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise UnsupportedModelError(
                f"The backbone {name!r} is not auto, mlp, conv4, slim or resnet18, and did not load as a Hugging "
                f"Face image model or a directory with one: {str(error).strip().partition('\n')[0]}"
            ) from error
        try:
            channel_count = getattr(model.config, "num_channels", 3) if shape[0] == 1 else shape[0]
            metadata = {
                "config": _sanitize_config(json.loads(model.config.to_json_string(use_diff=False))),
                "image_size": list(shape[1:]),
                "preprocessing": measure_preprocessing(processor, (channel_count, *shape[1:])),
            }
            backbone = cls(model, metadata, processor)
            missing_keys = loading_info["missing_keys"]
            missing = {key: value for key, value in model.state_dict().items() if key in missing_keys}
            metadata["pooling"] = backbone._select_pooling(shape, missing)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(
                f"Cannot use {name!r} ({type(model).__name__}) as a backbone: {str(error).rstrip('.')}. "
                "Choose another, such as facebook/dinov2-small."
            ) from error
        return backbone

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        """Build the module of a saved model offline, with random weights."""
        transformers = _import_transformers()
        try:
            with translate_model_errors():
                config = transformers.AutoConfig.for_model(**_sanitize_config(metadata["config"]))
                model = transformers.AutoModel.from_config(config, trust_remote_code=False)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"Cannot build the saved pretrained backbone: {str(error)[:300]}") from error
        return cls(model, metadata)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=self._preprocess_images(images))
        return _pool_features(output, self.metadata.get("pooling") or self._get_format1_pooling(output))

    def extract_features(self, images: Any, sigma: float = 0.0, progress: bool | None = None) -> Tensor:
        """Return the features of one noise sample of each image. A slice of `images` must be a float32 array."""
        feature_batches, device = [], next(self.parameters()).device
        with torch.no_grad(), track_progress("Computing features", len(images), progress) as advance:
            forward = fuse_if_equivalent(self, torch.from_numpy(images[:1]).to(device))
            for start in range(0, len(images), _BATCH_SIZE):
                batch = torch.from_numpy(images[start : start + _BATCH_SIZE]).to(device)
                feature_batches.append(forward(batch + sigma * torch.randn_like(batch) if sigma else batch).clone())
                advance(len(batch))
        return torch.cat(feature_batches)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        size, metadata = tuple(images.shape[2:]), self.metadata
        if "preprocessing" not in metadata:  # Format 1.
            if size != (square := (metadata["side"],) * 2):
                images = F.interpolate(images, square, mode=metadata["resizing"], antialias=True)
            mean, std = (torch.tensor(metadata[key], device=images.device).view(-1, 1, 1) for key in ("mean", "std"))
            return (images - mean) / std
        if size not in self._preprocessing_by_size:
            if self._processor is None:
                raise InvalidDataError(f"The saved backbone takes images of size {metadata['image_size']}, not {size}.")
            channel_count = len(metadata["preprocessing"]["weight"][0])
            self._preprocessing_by_size[size] = measure_preprocessing(self._processor, (channel_count, *size))
        return apply_preprocessing(images, self._preprocessing_by_size[size])

    def _has_class_token(self) -> bool:
        return hasattr(getattr(self.model, "embeddings", None), "cls_token")

    def _get_format1_pooling(self, output: Any) -> str:
        if self._has_class_token():
            return "class_token"
        return "mean" if getattr(output, "pooler_output", None) is None else "pooler_output"

    def _select_pooling(self, shape: tuple[int, ...], missing: dict[str, Tensor]) -> str:
        """Return the model's own pooling. Raise if it is random or depends on `missing`, the unloaded weights."""
        missing = {key: tensor for key, tensor in missing.items() if tensor.is_floating_point()}
        for tensor in missing.values():
            tensor.fill_(torch.nan)  # NaN propagates to exactly the outputs that depend on the tensor.
        with torch.no_grad(), torch.random.fork_rng([]):
            pixel_values = self._preprocess_images(torch.rand(2, *shape))
            with translate_model_errors():
                outputs = [self.model(pixel_values=pixel_values) for _ in range(3)]
        for tensor in missing.values():
            tensor.zero_()

        pooled = getattr(outputs[0], "pooler_output", None)
        # A ViT classifier reads the class token, so its checkpoint has no weights for the pooler's dense layer.
        if pooled is None or (pooled.isnan().any() and any("pooler.dense." in key for key in missing)):
            pooling = "class_token" if self._has_class_token() else "mean"
        else:
            pooling = "pooler_output"
        with translate_model_errors():
            features, *repeats = (_pool_features(output, pooling) for output in outputs)
        if not features.isfinite().all():
            raise UnsupportedModelError(
                f"its checkpoint lacks {len(missing)} weight tensors, such as {min(missing)}"
                if missing
                else "its features are not finite"
            )
        if not all(features.equal(repeat) for repeat in repeats):
            raise UnsupportedModelError("its features are random, as when a masked autoencoder drops patches")
        return pooling


def _pool_features(output: Any, pooling: str) -> Tensor:
    if pooling == "pooler_output":
        return output.pooler_output.flatten(1)
    hidden_states = output.last_hidden_state
    if pooling == "class_token":
        return hidden_states[:, 0]
    return hidden_states.mean(1) if hidden_states.ndim == 3 else hidden_states.mean((2, 3))


def _load_processor(name: str) -> Any:
    processor = _import_transformers().AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # If a configuration gives `size` alone, a default crop that is larger would pad the image with black.
    if getattr(processor, "do_center_crop", False) and "crop_size" not in processor.get_image_processor_dict(name)[0]:
        side = processor.size.shortest_edge or processor.size.height
        processor.do_center_crop = not (side and processor.crop_size and side < processor.crop_size.height)
    return processor


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """For a Hub model with only .bin weights, Transformers would ask a public service to open a pull request."""
    previous_value = os.environ.get(_CONVERSION_VARIABLE)
    os.environ[_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[_CONVERSION_VARIABLE]
        else:
            os.environ[_CONVERSION_VARIABLE] = previous_value


def _convert_renamed_keys(backbone: PretrainedBackbone, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Convert weights saved under another Transformers version's key names, as `from_pretrained` does for checkpoints.

    If they still do not match, `state_dict` is unchanged, and `load_state_dict` reports the mismatch.
    """
    model, prefix = backbone.model, f"{prefix}model."
    saved = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
    if saved.keys() == model.state_dict().keys():
        return
    converted, loading_info = type(model).from_pretrained(
        None, config=model.config, state_dict=dict(saved), dtype=torch.float32, output_loading_info=True
    )
    if not (loading_info["missing_keys"] or loading_info["unexpected_keys"]):
        for key in saved:
            del state_dict[prefix + key]
        state_dict.update(converted.state_dict(prefix=prefix))


def _sanitize_config(config: Any) -> Any:
    """Return `config` without local paths, and without settings that make Transformers download kernels or code."""
    if not isinstance(config, dict):
        return config
    # timm reads the file `checkpoint_path`, and fetches an `architecture` such as "hf-hub:owner/name".
    if ":" in str(config.get("architecture")):
        raise UnsupportedModelError(f"the timm architecture {config['architecture']!r} is not a built-in one")
    unsafe_keys = [
        key
        for key in config
        if key.startswith("_") or "implementation" in key or key in ("auto_map", "checkpoint_path")
    ]
    return {key: _sanitize_config(value) for key, value in config.items() if key not in unsafe_keys}


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise MissingDependencyError(
            'A backbone other than auto, mlp, conv4, slim or resnet18 needs Transformers: pip install ".[pretrained]"'
        ) from None
    return transformers
