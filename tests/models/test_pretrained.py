"""Tiny local models, compared with their own processor and output."""

import json
import os

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

import qstrong
from qstrong.exceptions import UnsupportedModelError
from qstrong.models import PretrainedBackbone

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
VIT |= {"image_size": 32, "initializer_range": 0.2}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}


def build_mobilevit():
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
    return hf.MobileViTModel(hf.MobileViTConfig(image_size=32, initializer_range=0.3, **sizes))


def build_efficientnet():
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
    return hf.EfficientNetModel(hf.EfficientNetConfig(image_size=32, initializer_range=0.5, **sizes))


def build_resnet():
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"))


MODELS = {
    "mobilevit": (build_mobilevit, lambda: hf.MobileViTImageProcessor(**CROPPED)),
    "efficientnet": (
        build_efficientnet,
        lambda: hf.EfficientNetImageProcessor(size=SQUARE, rescale_offset=True, resample=0),
    ),
    "beit": (lambda: hf.BeitModel(hf.BeitConfig(**VIT)), lambda: hf.BeitImageProcessor(size=SQUARE)),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**VIT)), lambda: hf.BitImageProcessor(**CROPPED)),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**VIT)), lambda: hf.ViTImageProcessor(size=SQUARE)),
    "resnet": (build_resnet, lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VIT)),
        lambda: hf.CLIPImageProcessor(**CROPPED),
    ),
}


def save_backbone(directory, model, processor):
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def draw_image(height, width):
    """Return the same random image for a processor and for `PretrainedBackbone`."""
    pixels = np.random.default_rng(1).integers(50, 206, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels), torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def assert_features_match(actual, expected):
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("size", [(32, 32), (20, 51)])
@pytest.mark.parametrize("name", MODELS)
def test_features_equal_the_reference_pooled_output(tmp_path, name, size):
    model, processor = (build() for build in MODELS[name])
    backbone = PretrainedBackbone.from_pretrained(save_backbone(tmp_path, model, processor), (3, *size))
    image, tensor = draw_image(*size)
    rebuilt = PretrainedBackbone.from_metadata(json.loads(json.dumps(backbone.metadata)))
    rebuilt.load_state_dict(backbone.state_dict())
    assert rebuilt(tensor).equal(backbone(tensor))
    model_inputs = []
    backbone.model.register_forward_pre_hook(lambda _, args, kwargs: model_inputs.append(kwargs), with_kwargs=True)
    features = backbone(tensor)
    # The processor rounds to 8 bits, which an untrained network can amplify, so the two stages are compared separately.
    expected = processor(images=image, return_tensors="pt")["pixel_values"]
    assert (model_inputs[0]["pixel_values"] - expected).abs().max() < 0.02 * (expected.max() - expected.min())
    pooled = getattr(model, "vision_model", model).eval()(**model_inputs[0]).pooler_output.flatten(1)
    assert_features_match(features, pooled)


def test_vit_classifier_gives_the_features_that_its_head_reads(tmp_path):
    model, processor = hf.ViTForImageClassification(hf.ViTConfig(**VIT)).eval(), hf.ViTImageProcessor(size=SQUARE)
    image, tensor = draw_image(32, 32)
    features = PretrainedBackbone.from_pretrained(save_backbone(tmp_path, model, processor))(tensor)
    assert_features_match(model.classifier(features), model(**processor(images=image, return_tensors="pt")).logits)


def test_timm_model_trains_saves_and_loads(tmp_path):
    import timm

    model = timm.create_model("test_resnet").eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9}
    timm.models.save_for_hf(model, tmp_path / "backbone", safe_serialization=True)
    image, tensor = draw_image(24, 24)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model.forward_head(model.forward_features(transform(image)[None]), pre_logits=True)
    assert_features_match(PretrainedBackbone.from_pretrained(str(tmp_path / "backbone"))(tensor), expected)

    x = np.random.default_rng(0).integers(0, 256, (20, 8, 8), dtype=np.uint8)
    classifier = qstrong.QStrongClassifier(backbone=str(tmp_path / "backbone"), epochs=1, progress=False)
    classifier.fit(x, np.arange(20) % 2).save(tmp_path / "model")
    np.testing.assert_array_equal(qstrong.load(tmp_path / "model").predict_proba(x), classifier.predict_proba(x))


@pytest.mark.parametrize(
    ("build_model", "build_processor", "message"),
    [
        (lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)), MODELS["vit"][1], "features are random"),
        (
            lambda: hf.Siglip2Model(hf.Siglip2Config(text_config=TEXT, vision_config=VIT)),
            lambda: hf.Siglip2ImageProcessor(),
            r"Siglip2Model.*returns patches",
        ),
        (build_resnet, lambda: hf.CLIPImageProcessor(size=SQUARE, crop_size=48), "does more to a 224 × 224 image"),
        (MODELS["vit"][0], lambda: hf.ViTImageProcessor(), "doesn't match model"),
    ],
    ids=["masked autoencoder", "patch input", "padding", "size mismatch"],
)
def test_unsupported_model_raises_with_the_cause(tmp_path, build_model, build_processor, message):
    with pytest.raises(UnsupportedModelError, match=message):
        PretrainedBackbone.from_pretrained(save_backbone(tmp_path, build_model(), build_processor()))


@pytest.mark.parametrize(("key", "is_used"), [("layernorm.weight", True), ("embeddings.mask_token", False)])
def test_missing_weights_raise_only_if_features_depend_on_them(pretrained_directory, key, is_used):
    path, tensor = pretrained_directory / "model.safetensors", draw_image(8, 8)[1]
    expected = PretrainedBackbone.from_pretrained(str(pretrained_directory))(tensor)
    weights = {name: value.clone() for name, value in load_file(path).items() if name != key}
    path.unlink()
    save_file(weights, path)
    if is_used:
        with pytest.raises(UnsupportedModelError, match=f"lacks 1 weight tensors, such as {key}"):
            PretrainedBackbone.from_pretrained(str(pretrained_directory))
    else:
        assert PretrainedBackbone.from_pretrained(str(pretrained_directory))(tensor).equal(expected)


def test_weights_with_older_key_names_load(pretrained_directory):
    backbone = PretrainedBackbone.from_pretrained(str(pretrained_directory))
    # Transformers writes checkpoints with the key names that its modules had before they were renamed.
    weights = {f"0.model.{key}": value for key, value in load_file(pretrained_directory / "model.safetensors").items()}
    network = torch.nn.Sequential(PretrainedBackbone.from_metadata(backbone.metadata))
    assert weights.keys() != network.state_dict().keys()
    network.load_state_dict(weights)
    tensor = draw_image(224, 224)[1]
    assert network(tensor).equal(backbone(tensor))
    del weights["0.model.layernorm.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        network.load_state_dict(weights)


@pytest.mark.parametrize("user_value", [None, "0"])
def test_no_safetensors_conversion_is_requested(pretrained_directory, monkeypatch, user_value):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    if user_value:
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", user_value)
    values = []

    def record_variable(*args, **kwargs):
        values.append(hf.modeling_utils.is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION"))
        raise OSError("no safetensors weights")

    monkeypatch.setattr(hf.modeling_utils, "_get_resolved_checkpoint_files", record_variable)
    with pytest.raises(UnsupportedModelError, match="no safetensors weights"):
        PretrainedBackbone.from_pretrained(str(pretrained_directory))
    assert values == [True]
    assert os.environ.get("DISABLE_SAFETENSORS_CONVERSION") == user_value
