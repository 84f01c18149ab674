"""Loading, preprocessing, splitting and corrupting data.

`load_training_data` and `load_inputs` read files and built-in datasets into a `Dataset`. `fit_encoding` fits the
`Preprocessor` that converts its rows to model inputs and defines the units of a certified radius. `flip_labels` and
`spoil_inputs` inject label noise and input noise.

Examples:
    >>> from qstrong.data import fit_encoding, load_training_data
    >>> dataset = load_training_data("digits")
    >>> fit_encoding(dataset.x).transform(dataset.x).shape
    (1797, 1, 8, 8)
"""

from qstrong.data.class_sampling import sample_by_class
from qstrong.data.corruption import draw_corruption_offsets, flip_labels, spoil_inputs
from qstrong.data.dataset import Dataset
from qstrong.data.fingerprint import compute_fingerprint
from qstrong.data.labels import encode_labels
from qstrong.data.lazy_array import iter_row_slices
from qstrong.data.loading import load_inputs, load_training_data
from qstrong.data.parsing.free_text import find_text_columns
from qstrong.data.preprocessing.base import Preprocessor
from qstrong.data.preprocessing.factory import deserialize_preprocessor, fit_encoding
from qstrong.data.readers.cifar10c import read_cifar10c
from qstrong.data.splitting import split_stratified, split_train_test
from qstrong.data.verified_labels import apply_verified_labels, get_review_ids, read_verified_labels
from qstrong.utils.csv_export import escape_formula, format_csv
lazy from qstrong.data.manifolds import generate_manifold

__all__ = [
    "Dataset",
    "Preprocessor",
    "apply_verified_labels",
    "compute_fingerprint",
    "deserialize_preprocessor",
    "draw_corruption_offsets",
    "encode_labels",
    "escape_formula",
    "find_text_columns",
    "fit_encoding",
    "flip_labels",
    "format_csv",
    "generate_manifold",
    "get_review_ids",
    "iter_row_slices",
    "load_inputs",
    "load_training_data",
    "read_cifar10c",
    "read_verified_labels",
    "sample_by_class",
    "split_stratified",
    "split_train_test",
    "spoil_inputs",
]
