"""A corrupt file raises InvalidDataError, and a bug in a reader is not reported as a corrupt file."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from qstrong.data import encode_labels, fit_encoding, load_inputs
from qstrong.exceptions import InvalidDataError

FRAME = pd.DataFrame({"a": np.arange(6) / 4, "b": list("uvuvuv")})
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "xlsx": lambda path: FRAME.to_excel(path, index=False),
    "parquet": FRAME.to_parquet,
    "npz": lambda path: np.savez(path, x=PIXELS[None]),
    **dict.fromkeys(["png", "jpg", "tif", "gif", "bmp", "webp", "ppm"], Image.fromarray(PIXELS).save),
}


def write_source(directory, suffix):
    """Write a valid file, and return its path and a preprocessor for it."""
    path = directory / f"source.{suffix}"
    WRITERS[suffix](path)
    return path, fit_encoding(FRAME if suffix in ("csv", "xlsx", "parquet") else PIXELS[None])


@pytest.mark.parametrize("suffix", [suffix for suffix in WRITERS if suffix != "csv"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.7])
def test_truncated_file_raises_invalid_data_error(tmp_path, suffix, fraction):
    path, preprocessor = write_source(tmp_path, suffix)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InvalidDataError, match=f"Cannot read .*{path.name}"):
        load_inputs(path, preprocessor)


@pytest.mark.parametrize("error_type", [ValueError, KeyError, TypeError])
@pytest.mark.parametrize(
    ("suffix", "function"),
    [
        ("csv", "tabular.delimited.clean_table"),
        ("xlsx", "tabular.excel._parse_format_unit"),
        ("xlsx", "tabular.excel.clean_table"),
        ("parquet", "tabular.parquet.parse_column_names"),
        ("npz", "array_files._build_dataset"),
        ("png", "images.decoding.get_sample_format"),
        ("png", "images.decoding.read_samples"),
    ],
)
def test_bug_in_reader_is_not_translated(tmp_path, monkeypatch, suffix, function, error_type):
    def raise_error(*arguments):
        raise error_type("injected")

    path, preprocessor = write_source(tmp_path, suffix)
    monkeypatch.setattr(f"qstrong.data.readers.{function}", raise_error)
    with pytest.raises(error_type, match="injected") as error:
        load_inputs(path, preprocessor)
    assert error.type is error_type


def test_scikit_learn_validation_errors_are_translated():
    with pytest.raises(InvalidDataError, match="Expected 2D array"):
        fit_encoding([1.0, 2.0])
    with pytest.raises(InvalidDataError, match="y should be a 1d array"):
        encode_labels(np.eye(3))
