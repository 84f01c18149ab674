"""Files are written byte by byte, because Pillow cannot write most of these sample formats."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from qstrong.data import deserialize_preprocessor, fit_encoding, load_inputs, load_training_data
from qstrong.exceptions import (
    InvalidDataError,
)


def encode_tiff(values, dtype, bit_count=None, photometric=None, is_compressed=False, is_planar=False):
    dtype, (height, width, band_count) = np.dtype(dtype), values.shape
    order = ">" if dtype.byteorder == ">" else "<"
    strips = [plane.astype(dtype).tobytes() for plane in (values.transpose(2, 0, 1) if is_planar else [values])]
    if bit_count == 12:
        strips = [bytes.fromhex("".join(f"{value:03x}" for value in values.ravel()))]
    strips = [zlib.compress(strip) if is_compressed else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [bit_count or 8 * dtype.itemsize] * band_count,
        259: [8 if is_compressed else 1],
        262: [(1 if band_count == 1 else 2) if photometric is None else photometric],
        273: np.cumsum([8, *lengths[:-1]]).tolist(),
        277: [band_count],
        278: [height],
        279: lengths,
        284: [2 if is_planar else 1],
        339: ["uif".index(dtype.kind) + 1] * band_count,
    }
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(tags))
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers).ljust(4, b"\0")
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        directory += struct.pack(f"{order}HHI", tag, 3, len(numbers)) + packed
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + directory + bytes(4)


def encode_16_bit_png(values):
    height, width, band_count = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[band_count], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encode_netpbm(values, maxval, is_plain=False):
    height, width, band_count = values.shape
    header = f"P{(2 if is_plain else 5) + (band_count == 3)} {width} {height} {maxval}\n".encode()
    if is_plain:
        return header + " ".join(map(str, values.ravel())).encode()
    return header + values.astype(">u2" if maxval > 255 else "u1").tobytes()


def draw_values(white_level, band_count=1):
    values = np.random.default_rng(0).integers(0, white_level + 1, (6, 8, band_count))
    values[0, 0] = white_level
    return values


def write_classes(directory, *contents):
    """Pillow identifies a file by its content, so one suffix serves every format."""
    for name, content in zip("ab", contents * 2, strict=False):
        (directory / name).mkdir(parents=True, exist_ok=True)
        (directory / name / "image.tif").write_bytes(content)
    return directory


CASES = {
    "packed 12-bit TIFF": (4095, 1, lambda v: encode_tiff(v, "<u2", bit_count=12)),
    "12 bits in 16-bit TIFF": (4095, 1, lambda v: encode_tiff(v, "<u2")),
    "big-endian 16-bit TIFF": (65535, 1, lambda v: encode_tiff(v, ">u2")),
    "16-bit WhiteIsZero": (65535, 1, lambda v: encode_tiff(65535 - v, "<u2", photometric=0)),
    "compressed WhiteIsZero": (65535, 1, lambda v: encode_tiff(65535 - v, ">u2", photometric=0, is_compressed=True)),
    "8-bit WhiteIsZero": (255, 1, lambda v: encode_tiff(255 - v, "u1", photometric=0)),
    "8 bits in int32": (255, 1, lambda v: encode_tiff(v, "<i4")),
    "16 bits in int32": (65535, 1, lambda v: encode_tiff(v, ">i4", is_compressed=True)),
    "10 bits in int16": (1023, 1, lambda v: encode_tiff(v, "<i2")),
    "uint32": (2**32 - 1, 1, lambda v: encode_tiff(v, "<u4")),
    "float TIFF": (65535, 1, lambda v: encode_tiff(v / 65535, "<f4")),
    "float WhiteIsZero": (255, 1, lambda v: encode_tiff(1 - v / 255, ">f4", photometric=0)),
    "16-bit RGB TIFF": (65535, 3, lambda v: encode_tiff(v, "<u2")),
    "compressed 16-bit RGB TIFF": (4095, 3, lambda v: encode_tiff(v, ">u2", is_compressed=True)),
    "16-bit PNG": (65535, 1, encode_16_bit_png),
    "8 bits in 16-bit PNG": (255, 1, encode_16_bit_png),
    "16-bit RGB PNG": (65535, 3, encode_16_bit_png),
    "16-bit RGBA PNG": (4095, 3, lambda v: encode_16_bit_png(np.dstack([v, np.full(v.shape[:2], 65535)]))),
    "16-bit PGM": (65535, 1, lambda v: encode_netpbm(v, 65535)),
    "PGM with maxval 1000": (1000, 1, lambda v: encode_netpbm(v, 1000)),
    "plain PGM with maxval 1000": (1000, 1, lambda v: encode_netpbm(v, 1000, is_plain=True)),
    "PGM with maxval 100": (100, 1, lambda v: encode_netpbm(v, 100)),
    "PPM with maxval 4095": (4095, 3, lambda v: encode_netpbm(v, 4095)),
    "16-bit PPM": (65535, 3, lambda v: encode_netpbm(v, 65535)),
}


@pytest.mark.parametrize(("white_level", "band_count", "encode"), CASES.values(), ids=CASES)
def test_range_and_precision_are_preserved(tmp_path, white_level, band_count, encode):
    values = draw_values(white_level, band_count)
    # The darker file must be read on the scale of the training set, not on that of its own range.
    dataset = load_training_data(write_classes(tmp_path, encode(values), encode(values // 32)))
    expected = np.stack([values, values // 32]).transpose(0, 3, 1, 2) / white_level
    preprocessor = deserialize_preprocessor(json.loads(json.dumps(fit_encoding(dataset.x).to_json())))
    np.testing.assert_allclose(preprocessor.transform(dataset.x), expected, atol=3e-7)
    np.testing.assert_allclose(
        preprocessor.transform(load_inputs(tmp_path / "b", preprocessor).x), expected[1:], atol=3e-7
    )


def test_16_bit_alpha_is_composited(tmp_path):
    values = draw_values(65535, 2)
    gray, alpha = values.transpose(2, 0, 1) / 65535
    x = load_training_data(write_classes(tmp_path, encode_16_bit_png(values))).x
    np.testing.assert_allclose(x[0, ..., 0] / 255, gray * alpha + 1 - alpha, atol=3e-7)


def test_file_radius_is_a_fraction_of_the_declared_range(tmp_path):
    dataset = load_training_data(write_classes(tmp_path, encode_16_bit_png(draw_values(4095))))
    assert "white at 4095" in dataset.notes[0]
    np.testing.assert_allclose(dataset.conversion.compute_file_radius(np.ones(2)), 4095 / 65535, rtol=1e-4)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_rounding_error_bounds_truncated_samples(tmp_path, is_compressed):
    values = draw_values(65535, 3)
    content = encode_tiff(values, "<u2", is_planar=True, is_compressed=is_compressed)
    dataset = load_training_data(write_classes(tmp_path, content))
    assert 0 < 2 * np.linalg.norm(dataset.x[0] / 255 - values / 65535) < dataset.conversion.rounding_error[0] < 0.2


@pytest.mark.parametrize(
    "contents",
    [
        [encode_tiff(draw_values(255), "<f4")],
        [encode_tiff(draw_values(255) * np.nan, "<f4")],
        [encode_tiff(draw_values(2000) - 1000, "<i2")],
        [encode_tiff(draw_values(200) - 100, "i1")],
        [encode_tiff(draw_values(4095), "<u2"), encode_tiff(draw_values(255), "u1")],
    ],
    ids=["float above 1", "NaN", "negative int16", "negative int8", "dark 16-bit with 8-bit"],
)
def test_ambiguous_training_range_is_rejected(tmp_path, contents):
    with pytest.raises(InvalidDataError, match=r"pixel range of .*image\.tif is ambiguous"):
        load_training_data(write_classes(tmp_path, *contents))


@pytest.mark.parametrize(
    ("training", "inputs"), [((255, "u1"), (4095, "<u2")), ((255, "u1"), (999, "<i4")), ((4095, "<u2"), (65535, "<u2"))]
)
def test_input_with_another_range_than_training_is_rejected(tmp_path, training, inputs):
    for name, (white_level, dtype) in {"training": training, "inputs": inputs}.items():
        write_classes(tmp_path / name, encode_tiff(draw_values(white_level), dtype))
    with pytest.raises(InvalidDataError, match="is ambiguous"):
        load_inputs(tmp_path / "inputs", fit_encoding(load_training_data(tmp_path / "training").x))


def test_dropped_frames_are_noted(tmp_path):
    frames = [Image.new("L", (8, 8), gray_level) for gray_level in (10, 20)]
    frames[0].save(tmp_path / "stack.tif", append_images=frames[1:])
    dataset = load_inputs(tmp_path, fit_encoding(np.zeros((1, 8, 8), np.uint8)))
    assert dataset.notes == ("Read only the first frame of 'stack.tif'.",)
