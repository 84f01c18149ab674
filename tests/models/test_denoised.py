"""`DenoisedClassifier`. Diffusers' schedulers are the reference for the one-step estimate."""

import json
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from safetensors.torch import load_file, save_file
from sklearn.dummy import DummyClassifier
from torch import nn

from qstrong import DenoisedClassifier, GapSchedule, Smoothed
from qstrong.exceptions import (
    InputNotFoundError,
    InvalidDataError,
    InvalidParameterError,
    MissingDependencyError,
    OutputConflictError,
    UnsupportedModelError,
)
from qstrong.smoothing.backends import FusedBackend
from tests.models.diffusion_models import build_pipeline
from tests.smoothing.models import needs_int8

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
WEIGHTS_PATH = "unet/diffusion_pytorch_model.safetensors"
SCHEDULER_PATH = "scheduler/scheduler_config.json"


def build_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def denoised():
    return DenoisedClassifier(build_classifier(), build_pipeline())


@pytest.fixture
def pipeline_directory(tmp_path):
    build_pipeline().save_pretrained(tmp_path / "pipeline")
    return tmp_path / "pipeline"


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize(
    ("scheduler_class", "options", "out_channels"),
    [
        (DDPMScheduler, {}, 3),
        (DDPMScheduler, {"variance_type": "learned_range", "beta_schedule": "squaredcos_cap_v2"}, 6),
        (DDPMScheduler, {"trained_betas": np.linspace(0.001, 0.2, 50), "num_train_timesteps": 50}, 3),
        (DDIMScheduler, {"rescale_betas_zero_snr": True}, 3),
    ],
)
@torch.no_grad()
def test_estimate_equals_the_schedulers(scheduler_class, options, out_channels, prediction_type):
    scheduler = scheduler_class(prediction_type=prediction_type, **options)
    scheduler.set_timesteps(len(scheduler))
    pipeline = build_pipeline(scheduler, out_channels=out_channels)
    denoised, noise = DenoisedClassifier(build_classifier(), pipeline), torch.randn_like(IMAGES)
    for timestep in (5, len(scheduler) // 3):
        sample = scheduler.add_noise(2 * IMAGES - 1, noise, torch.tensor(timestep))
        expected = scheduler.step(pipeline.unet(sample, timestep).sample, timestep, sample).pred_original_sample
        alpha_product = scheduler.alphas_cumprod[timestep].item()
        sigma = (1 / alpha_product - 1) ** 0.5 / 2
        actual = denoised.denoise(IMAGES + sigma * noise, sigma * (1 - 1e-9))
        torch.testing.assert_close(actual, (expected + 1) / 2, atol=1e-4, rtol=0)
        assert ((actual > 0) & (actual < 1)).float().mean() > 0.2


def test_timestep_is_the_first_with_enough_noise(denoised):
    # The linear schedule of Ho et al. (2020), which google/ddpm-cifar10-32 has too.
    assert [denoised.denoiser.find_timestep(sigma) for sigma in (1e-6, 0.25, 0.5, 1)] == [0, 145, 259, 396]


def test_zero_sigma_skips_the_denoiser(denoised):
    assert denoised(IMAGES, 0).equal(denoised.model(IMAGES))


@pytest.mark.parametrize("sigma", [-0.1, float("nan"), float("inf"), None, torch.ones(4)])
def test_invalid_sigma_is_rejected(denoised, sigma):
    with pytest.raises(InvalidParameterError, match="sigma must be a finite number"):
        denoised(IMAGES, sigma)


@pytest.mark.parametrize(("has_zero_snr", "sigma"), [(False, 79), (True, 1e4)])
def test_sigma_beyond_the_schedule_is_rejected(has_zero_snr, sigma):
    pipeline = build_pipeline(DDPMScheduler(rescale_betas_zero_snr=has_zero_snr))
    with pytest.raises(InvalidParameterError, match="noise level of the denoiser's last timestep"):
        Smoothed(DenoisedClassifier(build_classifier(), pipeline), sigma).certify(IMAGES, n=20)


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 8, 8), (8, 8, 3), (8, 8), (192,)])
def test_other_image_shape_is_rejected(denoised, shape):
    with pytest.raises(InvalidDataError, match=r"images of shape \(3, 8, 8\)"):
        Smoothed(denoised, 0.25).certify(torch.rand(2, *shape), n=20)


@pytest.mark.parametrize("sample_size", [(8, 12), None])
def test_rectangular_or_unspecified_image_size_is_accepted(sample_size):
    denoised = DenoisedClassifier(nn.Flatten(), build_pipeline(sample_size=sample_size))
    assert denoised(torch.rand(2, 3, 8, 12), 0.25).shape == (2, 3 * 8 * 12)


def test_integer_pixels_are_rejected(denoised):
    with pytest.raises(InvalidDataError, match=r"torch\.uint8"):
        denoised((255 * IMAGES).byte(), 0.25)


@pytest.mark.parametrize("images", [255 * IMAGES, 2 * IMAGES - 1], ids=["8-bit", "centered"])
def test_input_check_rejects_other_pixel_ranges(denoised, images):
    smoothed = Smoothed(denoised, 0.25)
    smoothed.certify(1.2 * IMAGES - 0.1, n=10)
    DenoisedClassifier(build_classifier(), nn.Identity()).check_inputs(images)
    with pytest.raises(InvalidDataError, match=r"takes pixels in \[0, 1\]"):
        smoothed.certify(images, n=10)
    with pytest.raises(InvalidDataError, match=r"takes pixels in \[0, 1\]"):
        smoothed.certify(torch.utils.data.TensorDataset(torch.cat([IMAGES, images])), n=10)


@pytest.mark.parametrize("layout", ["flat", "pipeline"])
def test_directory_loads_the_same_denoiser(tmp_path, layout):
    pipeline = build_pipeline(DDPMScheduler(prediction_type="v_prediction", beta_end=0.03))
    for component in [pipeline] if layout == "pipeline" else [pipeline.unet, pipeline.scheduler]:
        component.save_pretrained(tmp_path)
    actual, expected = (DenoisedClassifier(nn.Identity(), source) for source in (tmp_path, pipeline))
    torch.testing.assert_close(actual(IMAGES, 0.5), expected(IMAGES, 0.5))
    assert not any(parameter.requires_grad for parameter in actual.parameters())


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        (SCHEDULER_PATH, {"_class_name": "ScoreSdeVeScheduler"}, "not a ScoreSdeVeScheduler"),
        (SCHEDULER_PATH, {"prediction_type": "flow"}, "prediction_type must be one of"),
        (SCHEDULER_PATH, {"predict_epsilon": False}, "obsolete predict_epsilon"),
        (SCHEDULER_PATH, {"clip_sample_range": 4}, "clip_sample_range=4"),
        (SCHEDULER_PATH, {"beta_schedule": "cubic"}, "did not load.*cubic"),
        (SCHEDULER_PATH, {"beta_end": 2}, r"betas in \[0, 1\]"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "unconditional UNet2DModel"),
        ("unet/config.json", {"quantization_config": {"quant_method": "gguf"}}, "is quantized"),
        ("unet/config.json", {"add_attention": False}, "unused tensors"),
        ("unet/config.json", {"in_channels": 1}, "did not load"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "'vqvae'.*latent"),
    ],
)
def test_unsupported_configuration_is_rejected(pipeline_directory, path, changes, message):
    update_json(pipeline_directory / path, **changes)
    with pytest.raises(UnsupportedModelError, match=message):
        DenoisedClassifier(build_classifier(), pipeline_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_class_embeds": 10}, "class-conditional"),
        ({"class_embed_type": "timestep"}, "class-conditional"),
        ({"in_channels": 6}, "in_channels=6 and out_channels=3"),
        ({"out_channels": 6}, "variance_type"),
        ({"time_embedding_type": "fourier"}, "score model"),
        ({"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}, "not a FlowMatchEulerDiscreteScheduler"),
    ],
)
def test_unsupported_pipeline_is_rejected(options, message):
    with pytest.raises(UnsupportedModelError, match=message):
        DenoisedClassifier(build_classifier(), build_pipeline(**options))


def test_latent_pipeline_is_rejected():
    class LatentPipeline(diffusers.DiffusionPipeline):
        def __init__(self, vqvae, unet, scheduler):
            self.register_modules(vqvae=vqvae, unet=unet, scheduler=scheduler)

    with pytest.raises(UnsupportedModelError, match="latent"):
        DenoisedClassifier(build_classifier(), LatentPipeline(diffusers.VQModel(), **build_pipeline().components))


def test_missing_weight_tensor_is_rejected(pipeline_directory):
    weights = {name: tensor.clone() for name, tensor in load_file(pipeline_directory / WEIGHTS_PATH).items()}
    del weights["conv_out.weight"]
    save_file(weights, pipeline_directory / WEIGHTS_PATH)
    with pytest.raises(UnsupportedModelError, match=r"lack 'conv_out\.weight'"):
        DenoisedClassifier(build_classifier(), pipeline_directory)


def test_pickled_weights_are_not_read(tmp_path):
    build_pipeline().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(UnsupportedModelError, match=r"no file named diffusion_pytorch_model\.safetensors"):
        DenoisedClassifier(build_classifier(), tmp_path)


def test_missing_scheduler_is_rejected(pipeline_directory):
    shutil.rmtree(pipeline_directory / "scheduler")
    with pytest.raises(UnsupportedModelError, match=r"scheduler_config\.json"):
        DenoisedClassifier(build_classifier(), pipeline_directory)


@pytest.mark.parametrize("path", [WEIGHTS_PATH, "missing"])
def test_path_that_is_not_a_directory_is_rejected(pipeline_directory, path):
    with pytest.raises(InputNotFoundError, match="is not a directory"):
        DenoisedClassifier(build_classifier(), str(pipeline_directory / path))


def test_missing_diffusers_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(MissingDependencyError, match=r"\[diffusers\]"):
        DenoisedClassifier(build_classifier(), tmp_path)


@pytest.mark.parametrize(
    ("denoiser", "expected_offset"),
    [
        (nn.Identity(), 0),
        (lambda x, noise_level: x + noise_level, 0.5),
        (lambda x, sigma=9: x + sigma, 0.5),
        (lambda x, offset=2: x + offset, 2),
    ],
)
def test_custom_denoiser_receives_sigma_only_if_it_takes_it(denoiser, expected_offset):
    assert DenoisedClassifier(nn.Identity(), denoiser)(IMAGES, 0.5).equal(IMAGES + expected_offset)


@pytest.mark.parametrize(
    ("model", "denoiser", "message"),
    [
        (nn.Flatten(), lambda x: x[:, :1], r"not shape \(4, 1, 8, 8\)"),
        (nn.Flatten(), lambda x: (x,), "not a tuple"),
        (nn.Flatten(), None, "not a NoneType"),
        (nn.Flatten(), build_pipeline().unet, r"DDPMPipeline\(unet, scheduler\)"),
        (DummyClassifier(), nn.Identity(), "not a DummyClassifier"),
        (DenoisedClassifier(nn.Flatten(), nn.Identity()), nn.Identity(), "requires a second argument"),
    ],
)
def test_unsupported_model_or_custom_denoiser_is_rejected(model, denoiser, message):
    with pytest.raises(UnsupportedModelError, match=message):
        DenoisedClassifier(model, denoiser)(IMAGES, 0.5)


def test_radius_approaches_the_distance_to_the_composed_boundary(device):
    # The denoiser subtracts σ, so the boundary is at x = σ.
    denoised = DenoisedClassifier(lambda x: torch.cat([-x, x], dim=1), lambda x, sigma: x - sigma)
    certificates = Smoothed(denoised, 0.5).certify([[1.25], [0.25]], n=20_000, seed=0)
    assert certificates.label.tolist() == [1, 0]
    np.testing.assert_array_less(certificates.radius, [0.75, 0.25])
    np.testing.assert_array_less([0.7, 0.2], certificates.radius)


def test_schedule_and_calibration_use_each_levels_timestep(denoised, device):
    timesteps = set()
    denoised.denoiser.unet.register_forward_pre_hook(lambda _, arguments: timesteps.add(int(arguments[1])))
    smoothed = Smoothed(denoised, GapSchedule((1.0, 0.25)), batch_size=32)
    smoothed.certify(IMAGES[:1], n=20)
    assert timesteps == {396, 145}
    timesteps.clear()
    smoothed.calibrate(IMAGES, [0, 1, 2, 0], radii=[0], levels=[0.5, 0.25], sample_count=8)
    assert timesteps == {259, 145}


def test_fused_backend_gives_the_eager_certificates(denoised, device):
    fused, eager = (Smoothed(denoised, 0.25, backend=name, batch_size=32) for name in ("auto", "eager"))
    actual, expected = (smoothed.certify(IMAGES, n=50, alpha=0.1, seed=0) for smoothed in (fused, eager))
    assert isinstance(fused._prepared_model.get_backend(0.25), FusedBackend)
    assert expected.radius.any()
    np.testing.assert_allclose(actual.radius, expected.radius)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_forward_compiles_as_one_graph(denoised):
    compiled = torch.compile(lambda x: denoised(x, 0.25), backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(IMAGES), denoised(IMAGES, 0.25))


@needs_int8
def test_quantized_classifier_approximates_the_float32_one(denoised):
    quantized = Smoothed(denoised, 0.25, batch_size=32).quantize(torch.rand(8, 3, 8, 8))
    quantized.certify(IMAGES, n=20)
    assert len(quantized.scales.ranges[0.25]) > 10  # The classifier has one layer.
    with torch.no_grad():
        actual, expected = quantized._prepared_model.get_backend(0.25).run_batch(IMAGES.clone()), denoised(IMAGES, 0.25)
    assert 0 < (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attribute", ["model", "denoiser"])
@torch.no_grad()
def test_classifier_and_denoiser_may_have_different_dtypes(denoised, attribute, dtype):
    expected = denoised(IMAGES, 0.25)
    getattr(denoised, attribute).to(dtype)
    torch.testing.assert_close(denoised(IMAGES, 0.25).float(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_precision_predicts_the_float32_classes(denoised, precision, device):
    actual, expected = (
        Smoothed(denoised, 0.05, precision=name, batch_size=32).predict(IMAGES, n=20, alpha=0.1, seed=0)
        for name in (precision, "float32")
    )
    assert (expected >= 0).any() and actual.tolist() == expected.tolist()


def test_diffusion_model_stays_in_eval_mode():
    denoised = DenoisedClassifier(build_classifier(), build_pipeline(dropout=0.5))
    assert denoised(IMAGES, 0.25).equal(denoised.train()(IMAGES, 0.25))
    assert denoised.model.training


def test_input_gradient_matches_finite_differences(denoised):
    assert torch.autograd.gradcheck(denoised.double(), (IMAGES[:1].double().requires_grad_(), 0.25), fast_mode=True)


def test_log_does_not_resume_with_another_denoiser(pipeline_directory, tmp_path):
    model = build_classifier()

    def certify_images():
        smoothed = Smoothed(DenoisedClassifier(model, pipeline_directory), 0.25, backend="eager", batch_size=32)
        return smoothed.certify(IMAGES[:1], n=20, output_path=tmp_path / "log.csv")

    assert certify_images().radius == certify_images().radius
    # This change is too small for the comparison of outputs to detect.
    update_json(pipeline_directory / SCHEDULER_PATH, beta_end=0.020001)
    with pytest.raises(OutputConflictError, match="another model"):
        certify_images()
