"""A file radius is checked against explicit Jacobians and against perturbed files read by the real decoder."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import qstrong
from qstrong.data import fit_encoding, lazy_array, load_inputs, load_training_data
from qstrong.data.readers.images.resampling import build_resampling_matrix, compute_axis_norm
from qstrong.workflows.result_tables import build_certificate_table, build_prediction_table


def save_image(path, pixels, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()) if mode else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def draw_pixels(shape, seed=0, low=0, high=256):
    return np.random.default_rng(seed).integers(low, high, shape, dtype=np.uint8)


def build_preprocessor(shape, is_format1=False, scale=None):
    preprocessor = fit_encoding(np.zeros((1, *shape), np.uint8), scale)
    return replace(preprocessor, resampling=None, white_levels=None) if is_format1 else preprocessor


def encode_images(directory, images, mode, preprocessor):
    """Write `images` as files, and return the flattened model inputs and the dataset."""
    for index, pixels in enumerate(images):
        save_image(directory / f"{index:04}.tif", pixels, mode)
    dataset = load_inputs(directory, preprocessor)
    return preprocessor.transform(dataset.x).reshape(len(images), -1).astype(np.float64), dataset


@pytest.mark.parametrize("kernel", ["bilinear", "bicubic"])
@pytest.mark.parametrize("sizes", [(8, 32), (32, 224), (100, 64), (301, 7), (1, 5), (63, 64)])
def test_resampling_matrix_and_norm_match_pillow(sizes, kernel):
    identity = Image.fromarray(np.eye(sizes[0], dtype=np.float32))
    expected = np.asarray(identity.resize(sizes, Image.Resampling[kernel.upper()]), dtype=np.float64)
    np.testing.assert_allclose(build_resampling_matrix(*sizes, kernel).toarray(), expected, atol=1e-7)
    assert compute_axis_norm(*sizes, kernel) == pytest.approx(np.linalg.norm(expected, 2), rel=1e-6)


@pytest.mark.parametrize(
    ("mode", "file_size", "shape", "scale"),
    [
        ("L", (4, 4), (1, 16, 16), None),
        ("L", (5, 9), (3, 12, 6), None),
        ("RGB", (7, 6), (1, 5, 5), None),
        ("RGB", (5, 5), (1, 5, 5), None),
        ("RGB", (3, 4), (3, 9, 9), 2.0),
        ("RGBA", (3, 3), (3, 6, 6), None),
        ("LA", (5, 5), (3, 5, 5), None),
        ("CMYK", (3, 3), (3, 5, 5), None),
    ],
)
def test_lipschitz_constant_equals_the_jacobian_norm(tmp_path, mode, file_size, shape, scale):
    # The slope of compositing is largest at opaque black, and that of CMYK at white.
    base = np.zeros((*file_size, len(mode)), np.int64)
    base[..., -1] = 255 * mode.endswith("A")
    steps = np.eye(base.size, dtype=np.int64).reshape(-1, *base.shape) * np.where(base, -1, 1)
    images = np.concatenate([base[None], base + 255 * steps]).astype(np.uint8)
    inputs, dataset = encode_images(tmp_path, images, mode, build_preprocessor(shape, scale=scale))
    np.testing.assert_allclose(
        dataset.conversion.lipschitz_constant, np.linalg.norm(inputs[1:] - inputs[0], 2), rtol=1e-5
    )


@pytest.mark.parametrize("is_format1", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize(("file_size", "shape"), [((8, 8), (3, 32, 32)), ((21, 13), (1, 8, 8)), ((9, 9), (1, 9, 9))])
def test_no_pair_of_files_violates_the_bound(tmp_path, mode, file_size, shape, is_format1):
    base = draw_pixels((*file_size, len(mode)), low=20, high=236)
    images = [base, *(base + step for step in (1, 2, 19)), draw_pixels(base.shape, 1), 255 * (base > 128)]
    images += [base + (draw_pixels(base.shape, seed) < 3) for seed in range(10)]
    images = np.array(images, np.uint8)
    inputs, dataset = encode_images(tmp_path, images, mode, build_preprocessor(shape, is_format1))
    pixels = images.reshape(len(images), -1) / 255
    input_distances, file_distances = (np.linalg.norm(x[:, None] - x, axis=2) for x in (inputs, pixels))
    if dataset.conversion is None:
        np.testing.assert_allclose(input_distances, file_distances, atol=1e-5)
    else:
        assert (dataset.conversion.compute_file_radius(input_distances) <= file_distances).all()


def test_file_radius_of_a_linear_classifier_is_tight_and_sound(tmp_path):
    for index in range(2):
        save_image(tmp_path / f"train/{index}/a.png", draw_pixels((32, 32), index))
    path = save_image(tmp_path / "test/0/a.png", np.full((8, 8), 100, np.uint8))
    dataset = load_training_data(tmp_path)
    assert dataset.conversion is None
    assert "Resized the test images from 8 × 8 to 32 × 32" in dataset.notes[0]
    # Class 1 if the mean exceeds 110.5 levels, so the nearest file of class 1 is 11 levels brighter in every pixel.
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1024, 2))
    model[1].weight.data = torch.stack([torch.zeros(1024), torch.ones(1024) / 1024])
    model[1].bias.data = torch.tensor([110.5 / 255, 0])
    preprocessor, smoothed = fit_encoding(dataset.x), qstrong.Smoothed(model, 1.0)
    table = build_certificate_table(
        smoothed.certify(preprocessor.transform(dataset.test.x), n=5000, seed=0), dataset.test
    )
    save_image(path, np.full((8, 8), 111, np.uint8))
    assert model(torch.tensor(preprocessor.transform(load_inputs(path, preprocessor).x))).argmax() == 1
    distance = 8 * 11 / 255
    assert 0.75 * distance < table["file_radius"][0] < distance < table["radius"][0]
    assert table["resized_from"][0] == "8 × 8"
    assert "resized" in table["units"][0]


def test_every_chunk_has_the_same_columns(tmp_path):
    for index in range(8):
        save_image(tmp_path / f"train/{index % 2}/{index}.png", draw_pixels((8, 8), index) // 8 + 200 * (index % 2))
    dataset = load_training_data(tmp_path / "train")
    classifier = qstrong.QStrongClassifier(backbone="mlp", sigma=0.25, epochs=1, progress=False).fit(
        dataset.x, dataset.y
    )
    assert "file_radius" not in build_certificate_table(classifier.certify(dataset.x, n=100), dataset)
    assert "resized_from" not in build_prediction_table(classifier, dataset, with_all_classes=False)

    save_image(tmp_path / "new/a.png", draw_pixels((8, 8)))
    save_image(tmp_path / "new/b.png", draw_pixels((4, 6)))
    dataset = load_inputs(tmp_path / "new", classifier.preprocessor_)
    assert build_prediction_table(classifier, dataset, with_all_classes=False)["resized_from"].tolist() == ["", "6 × 4"]
    certificates = replace(classifier.certify(dataset.x[:1], n=100), radius=np.array([0.3]))
    unchanged, resized = (build_certificate_table(certificates, dataset.take([index])) for index in range(2))
    assert list(unchanged) == list(resized)
    assert unchanged["file_radius"][0] == 0.3 > resized["file_radius"][0] > 0.1
    assert build_certificate_table(replace(certificates, radius=np.zeros(1)), dataset.take([1]))["file_radius"][0] == 0


def test_format1_model_keeps_pillow_preprocessing(tmp_path):
    pixels = draw_pixels((80, 96, 3))
    save_image(tmp_path / "a.png", pixels)
    save_image(tmp_path / "b.jpg", pixels)
    dataset = load_inputs(tmp_path, build_preprocessor((3, 8, 8), is_format1=True))
    for row, name in zip(dataset.x, dataset.rows, strict=True):
        with Image.open(tmp_path / name) as image:
            image.draft(None, (16, 16))
            np.testing.assert_array_equal(row, image.resize((8, 8), Image.Resampling.BICUBIC))
    png_radius, jpeg_radius = dataset.conversion.compute_file_radius(np.ones(2))
    assert png_radius > jpeg_radius == 0
    assert dataset.conversion.resized_from.tolist() == ["96 × 80"] * 2


def test_large_jpeg_is_a_function_of_its_full_size_pixels(tmp_path):
    with Image.open(save_image(tmp_path / "a.jpg", draw_pixels((300, 400, 3)))) as image:
        image.save(tmp_path / "b.png")
        expected = [band.convert("F").resize((8, 8), Image.Resampling.BILINEAR) for band in image.split()]
    x = load_inputs(tmp_path, build_preprocessor((3, 8, 8))).x
    np.testing.assert_array_equal(x[0], x[1])
    np.testing.assert_allclose(x[0], np.stack(expected, axis=2), atol=1e-4)


def test_color_key_transparency_has_no_file_radius(tmp_path):
    path = save_image(tmp_path / "a.png", np.zeros((8, 8, 3), np.uint8), transparency=(0, 0, 0))
    dataset = load_inputs(path, build_preprocessor((3, 8, 8)))
    assert (dataset.x == 255).all()
    assert dataset.conversion.compute_file_radius(np.ones(1)) == 0


def test_range_mapping_gives_a_file_radius(tmp_path):
    preprocessor = fit_encoding(np.eye(8)[None] * 16, scale=2)
    dataset = load_inputs(save_image(tmp_path / "a.png", draw_pixels((8, 8))), preprocessor)
    assert 0.999 / 8 < dataset.conversion.compute_file_radius(np.ones(1))[0] <= 1 / 8


@pytest.mark.parametrize("max_value", [1, 90])
@pytest.mark.parametrize("side", [5, 20])
def test_resized_images_keep_the_8_bit_scale(tmp_path, max_value, side):
    for index in range(4):
        save_image(tmp_path / f"{index % 2}/{index}.png", draw_pixels((side, side), index, high=max_value + 1))
    dataset = load_training_data(tmp_path, image_size=10)
    preprocessor = fit_encoding(dataset.take([1, 2]).x)
    assert (preprocessor.pixel_min, preprocessor.pixel_max, preprocessor.units) == (0, 255, "pixels in [0, 1]")
    np.testing.assert_allclose(
        preprocessor.transform(load_inputs(tmp_path, preprocessor).x)[:, 0], dataset.x / 255, rtol=1e-6
    )
    assert fit_encoding(dataset.x / 255).pixel_max == 1


def test_enlarged_images_are_not_stored_enlarged(tmp_path, monkeypatch):
    for index in range(4):
        save_image(tmp_path / f"{index % 2}/{index}.png", draw_pixels((4, 4, 3), index))
    expected = load_training_data(tmp_path, image_size=28)
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    dataset = load_training_data(tmp_path, image_size=28)
    np.testing.assert_array_equal(dataset.x[:], expected.x)
    assert fit_encoding(dataset.x) == fit_encoding(expected.x)
    assert math.isclose(dataset.conversion.lipschitz_constant[0], 7, rel_tol=0.01)
