import numpy as np
import pytest
from PIL import ExifTags, Image

from qstrong.data import fit_encoding, lazy_array, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
)


@pytest.fixture
def save_image(tmp_path):
    def save_at(name, image=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (8, 6), (255, 0, 51))).save(tmp_path / name, **options)

    return save_at


def test_small_images_keep_their_size_and_skipped_files_are_noted(tmp_path, save_image):
    for name in ("dog/b.PNG", "cat/a.png", "cat/indoors/c.bmp", "logo.png", ".cache/d.png"):
        save_image(name)
    (tmp_path / "cat/notes.txt").write_text("hello")
    (tmp_path / "cat/._a.png").write_text("resource fork")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "bird").mkdir()
    dataset = load_training_data(str(tmp_path))
    assert dataset.rows.tolist() == ["cat/a.png", "cat/indoors/c.bmp", "dog/b.PNG"]
    assert dataset.y.tolist() == ["cat", "cat", "dog"]
    assert (dataset.x.shape, dataset.x.dtype) == ((3, 6, 8, 3), np.uint8)
    assert (dataset.x == [255, 0, 51]).all()
    assert [note.split("'")[1] for note in dataset.notes] == ["bird", "cat/notes.txt", "logo.png"]


def test_mixed_sizes_and_modes_are_converted_to_rgb(tmp_path, save_image):
    save_image("a/1.png", Image.new("L", (100, 30), 7))
    save_image("a/2.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)))
    save_image("a/3.png", Image.fromarray(np.full((9, 9), 128 * 257, np.uint16)))
    save_image("b/4.tif", Image.new("CMYK", (9, 9), (255, 0, 0, 0)))
    save_image("b/5.gif", Image.new("RGB", (9, 9), (0, 0, 255)))
    dataset = load_training_data(str(tmp_path))
    assert dataset.x.shape == (5, 64, 64, 3)
    np.testing.assert_allclose(
        dataset.x[:, 9, 9], [[7] * 3, [255] * 3, [128] * 3, [0, 255, 255], [0, 0, 255]], atol=1e-4
    )
    assert "A radius applies to those 64 × 64 pixels" in dataset.notes[0]
    assert load_training_data(str(tmp_path), image_size=20).x.shape == (5, 20, 20, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation_is_applied(tmp_path, save_image, suffix):
    upright = Image.linear_gradient("L").resize((16, 24))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image("a/upright.png", upright)
    save_image(f"b/sideways.{suffix}", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    x = load_training_data(str(tmp_path)).x
    assert x.shape == (2, 24, 16)
    np.testing.assert_allclose(x[1].astype(int), x[0], atol=6)


@pytest.mark.parametrize("length", [0, 60])
def test_corrupt_image_error_names_the_file(tmp_path, save_image, length):
    save_image("a/good.png")
    save_image("b/bad.png", Image.linear_gradient("L"))
    (tmp_path / "b/bad.png").write_bytes((tmp_path / "b/bad.png").read_bytes()[:length])
    with pytest.raises(InvalidDataError, match=r"Cannot read .*bad\.png.*Replace or remove"):
        load_training_data(str(tmp_path))


def test_train_and_test_directories_are_splits(tmp_path, save_image):
    for name in ("Train/0/a.png", "Train/10/b.png", "test/10/c.png", "val/0/d.png"):
        save_image(name)
    dataset = load_training_data(str(tmp_path))
    assert (dataset.y.tolist(), dataset.test.y.tolist()) == ([0, 10], [10])
    assert "'val'" in dataset.notes[0]
    assert load_inputs(str(tmp_path), fit_encoding(dataset.x)).rows.tolist() == ["test/10/c.png"]


def test_directory_named_train_can_be_a_class(tmp_path, save_image):
    for name in ("train/a.png", "bus/b.png"):
        save_image(name)
    assert load_training_data(str(tmp_path)).y.tolist() == ["bus", "train"]


def test_invalid_training_directories_are_rejected(tmp_path, save_image):
    with pytest.raises(InvalidDataError, match="contains no images"):
        load_training_data(str(tmp_path))
    save_image("a.png")
    with pytest.raises(InvalidDataError, match="one subdirectory of images per class"):
        load_training_data(str(tmp_path))
    with pytest.raises(InvalidDataError, match="limit"):
        load_training_data(str(tmp_path), image_size=5000)
    (tmp_path / "b.HEIC").touch()
    with pytest.raises(InvalidDataError, match="Export such images as JPEG"):
        load_training_data(str(tmp_path))


def test_large_directory_is_memory_mapped(tmp_path, save_image, monkeypatch):
    for gray_level in range(6):
        save_image(f"{gray_level // 3}/{gray_level}.png", Image.new("L", (8, 8), gray_level))
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 200)
    dataset = load_training_data(str(tmp_path))
    assert isinstance(dataset.x, np.memmap)
    subset = dataset.take([5, 0, 2, 4])
    assert not isinstance(subset.x, np.ndarray)
    np.testing.assert_allclose(fit_encoding(subset.x).transform_lazily(subset.x)[:][:, 0, 0, 0] * 255, [5, 0, 2, 4])
    last_row = subset.take([3])
    assert (last_row.x[0, 0, 0], last_row.y.tolist(), last_row.rows.tolist()) == (4, [1], ["1/4.png"])


@pytest.mark.parametrize("pixel_max", [np.uint8(255), 1.0, 16.0])
def test_inputs_are_converted_to_the_training_size_channels_and_range(tmp_path, save_image, pixel_max):
    preprocessor = fit_encoding(np.eye(5, dtype=np.uint8)[None] * pixel_max)
    save_image("a.png", Image.new("RGB", (30, 20), (51, 51, 51)))
    for source in (tmp_path, tmp_path / "a.png"):
        dataset = load_inputs(str(source), preprocessor)
        assert (dataset.rows.tolist(), dataset.y) == (["a.png"], None)
        np.testing.assert_allclose(preprocessor.transform(dataset.x), np.full((1, 1, 5, 5), 0.2), rtol=1e-6)


def test_image_files_are_rejected_if_the_training_scale_is_unknown(tmp_path, save_image):
    save_image("a.png")
    with pytest.raises(InvalidDataError, match="normalized"):
        load_inputs(str(tmp_path), fit_encoding(np.eye(5)[None] * 4 - 2))
    with pytest.raises(InvalidDataError, match="trained on a table"):
        load_inputs(str(tmp_path), fit_encoding(np.eye(5)))
