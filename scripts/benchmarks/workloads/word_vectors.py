"""A real catalogue: the 250,037 word vectors of a multilingual MiniLM, shuffled, of length 1."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from .public_models import CACHE

_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FOLDER = CACHE / "top-k"
_FILE = FOLDER / "vectors.npy"


def word_vectors() -> np.ndarray:
    """The first call downloads them."""
    if not _FILE.exists():
        with safe_open(hf_hub_download(_MODEL, "model.safetensors"), "np") as weights:
            rows = weights.get_tensor("embeddings.word_embeddings.weight")
        rows = np.random.default_rng(0).permutation(rows)
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = FOLDER / "partial.npy"
        np.save(partial, rows / np.linalg.norm(rows, axis=1, keepdims=True))
        partial.rename(_FILE)
    return np.load(_FILE, mmap_mode="r")
