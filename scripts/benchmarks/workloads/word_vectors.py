"""A real catalogue: the 250,037 word vectors of a multilingual MiniLM, shuffled, of length 1."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

_SCRIPTS = Path(__file__).resolve().parents[2]
_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FOLDER = Path(os.environ.get("FINALIZER_MODELS") or _SCRIPTS.parent / ".models").resolve() / "top-k"
_FILE = FOLDER / "vectors.npy"


def word_vectors() -> np.ndarray:
    """The first call downloads them, in the environment that has Hugging Face's libraries."""
    if not _FILE.exists():
        script = (
            'set -e; source "$1/environment.sh"; prepare hub; "$root/.venvs/hub/bin/python" "$2"'
        )
        subprocess.run(
            ["bash", "-c", script, "bash", _SCRIPTS, __file__], check=True, stdout=sys.stderr
        )
    return np.load(_FILE, mmap_mode="r")


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(_MODEL, "model.safetensors"), "np") as weights:
        rows = weights.get_tensor("embeddings.word_embeddings.weight")
    rows = np.random.default_rng(0).permutation(rows)
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.save(partial := FOLDER / "partial.npy", rows / np.linalg.norm(rows, axis=1, keepdims=True))
    partial.rename(_FILE)
