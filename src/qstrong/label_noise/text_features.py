"""Feature vectors for texts: latent semantic analysis of TF-IDF, and a sentence-transformers model's embeddings."""

import importlib.util
import logging
from collections.abc import Sequence

import numpy as np
import torch
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.pipeline import make_union
lazy from sklearn.preprocessing import normalize
lazy from sklearn.utils.extmath import randomized_svd

from qstrong.exceptions import InvalidDataError, MissingDependencyError, UnsupportedModelError
from qstrong.utils.messages import format_option
from qstrong.utils.progress import track_progress
from qstrong.utils.subsampling import sample_row_indices

logger = logging.getLogger(__name__)

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_LSA_DIMENSION = 400
# Limits on the sample from which the vocabulary and the latent dimensions are estimated.
_MAX_LSA_ROW_COUNT, _MAX_TERM_COUNT = 20_000, 20_000
_MAX_CHARACTER_COUNT = 2_000
_TEXTS_PER_CHUNK = 2_048


def compute_text_features(
    texts: Sequence[str], text_model: str, device: torch.device, seed: int, progress: bool | None
) -> list[np.ndarray]:
    """Return float32 matrices with a unit vector per text: that of TF-IDF and, unless `text_model` is "tfidf", another.

    `text_model="auto"` is `DEFAULT_TEXT_MODEL` if sentence-transformers is installed, and otherwise "tfidf".
    """
    is_installed = importlib.util.find_spec("sentence_transformers") is not None
    install_hint = 'Install it with: pip install "qstrong[text]"'
    if text_model == "auto":
        text_model = DEFAULT_TEXT_MODEL if is_installed else "tfidf"
        if not is_installed:
            logger.info("Using TF-IDF alone. sentence-transformers finds more label issues. %s", install_hint)
    if text_model != "tfidf" and not is_installed:
        raise MissingDependencyError(f"The text model {text_model!r} needs sentence-transformers. {install_hint}")
    texts = [text[:_MAX_CHARACTER_COUNT] for text in texts]
    if not any(text.strip() for text in texts):
        raise InvalidDataError("All the texts are empty.")
    embeddings = [] if text_model == "tfidf" else [_compute_embeddings(texts, text_model, device, progress)]
    return [_compute_lsa_features(texts, seed), *embeddings]


def _compute_lsa_features(texts: list[str], seed: int) -> np.ndarray:
    """Character n-grams cover misspellings, inflections and scripts without spaces."""
    options = {"sublinear_tf": True, "max_features": _MAX_TERM_COUNT, "dtype": np.float32}
    vectorizer = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **options),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), **options),
    )
    sample = sample_row_indices(len(texts), _MAX_LSA_ROW_COUNT, np.random.default_rng(seed))
    term_matrix = vectorizer.fit_transform([texts[index] for index in sample])
    *_, components = randomized_svd(term_matrix, min(_LSA_DIMENSION, *term_matrix.shape), n_iter=2, random_state=seed)
    if len(sample) < len(texts):
        term_matrix = vectorizer.transform(texts)
    return normalize(term_matrix @ components.T)


def _compute_embeddings(texts: list[str], text_model: str, device: torch.device, progress: bool | None) -> np.ndarray:
    sentence_transformers = importlib.import_module("sentence_transformers")
    try:
        model = sentence_transformers.SentenceTransformer(
            text_model, device=str(device), trust_remote_code=False, model_kwargs={"use_safetensors": True}
        )
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(
            f"The text model {text_model!r} did not load: {str(error).strip().partition('\n')[0]} "
            f"{format_option('text_model', 'tfidf')} needs no model."
        ) from error
    # Texts of similar lengths share a batch, which needs little padding.
    unique_texts, chunks = sorted(dict.fromkeys(texts), key=len), []
    with track_progress("Embedding texts", len(unique_texts), progress) as advance:
        for start in range(0, len(unique_texts), _TEXTS_PER_CHUNK):
            chunk = unique_texts[start : start + _TEXTS_PER_CHUNK]
            chunks.append(model.encode(chunk, normalize_embeddings=True, show_progress_bar=False))
            advance(len(chunk))
    text_indices = {text: index for index, text in enumerate(unique_texts)}
    return np.concatenate(chunks, dtype=np.float32)[[text_indices[text] for text in texts]]
