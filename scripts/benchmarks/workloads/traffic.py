"""Models whose real requests hold padding or repeats, each with such requests.

The text is the Python language reference, as `pydoc_data` ships it (PSF licence).
"""

import itertools
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf

from .public_models import public_model

Request = dict[str, np.ndarray]
_HISTORY, _WIDTH, _ITEMS, _CANDIDATES = 50, 64, 20_000, 300


@dataclass(frozen=True)
class Traffic:
    """`full` is like the first of `requests`, with nothing to skip. `expert` answers that first."""

    plain: Path
    requests: dict[str, Request]
    full: Request
    expert: Path | None = None


def _paragraphs() -> list[str]:
    """Prose only: no code, grammar or table."""
    blocks = (each for text in topics.values() for each in text.split("\n\n"))
    prose = (" ".join(each.split()) for each in blocks if each[:1].isupper() and "::=" not in each)
    return sorted({each for each in prose if each.endswith(".")})


def _tokenised(model: str, texts: list, length: int | None) -> Request:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(model)
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding(length=length)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {k: np.array([getattr(row, v) for row in rows], np.int32) for k, v in fields.items()}


def _text_traffic(name: str, request: Request) -> Traffic:
    lengths = request["attention_mask"].sum(1)
    low, middle, high = np.percentile(lengths, [0, 50, 100]).astype(int)
    shape, real = request["attention_mask"].shape, request["attention_mask"].mean()
    label = f"{shape[0]}x{shape[1]}, {real:.0%} real (lengths {low}, {middle}, {high})"
    full = {
        key: np.stack([np.resize(row[:n], shape[1]) for row, n in zip(value, lengths, strict=True)])
        for key, value in request.items()
    }
    return Traffic(public_model(name), {label: request}, full)


def _cross_encoder(_: Path) -> Traffic:
    """The first seed at which a quarter of the tokens are real."""
    model, paragraphs = "cross-encoder/ms-marco-MiniLM-L6-v2", _paragraphs()
    for seed in range(1000):
        pairs = [
            ("how are exceptions handled", p) for p in random.Random(seed).sample(paragraphs, 16)
        ]
        if 0.245 < (request := _tokenised(model, pairs, 256))["attention_mask"].mean() < 0.255:
            break
    return _text_traffic("cross-encoder", request)


def _sentences(name: str, unused: str = "") -> Callable[[Path], Traffic]:
    def build(_: Path) -> Traffic:
        sentences = [
            each for text in _paragraphs() for each in re.split(r"(?<=\.) (?=[A-Z])", text)
        ]
        texts = random.Random(0).sample(sentences, 32)
        request = _tokenised("sentence-transformers/all-MiniLM-L6-v2", texts, None)
        return _text_traffic(name, {key: value for key, value in request.items() if key != unused})

    return build


class _Ranker(tf.Module):
    """Two transformer blocks over the user's history, and three dense layers on each candidate."""

    def __init__(self) -> None:
        layers = keras.layers
        keras.utils.set_random_seed(0)
        self._items, self._places = (
            layers.Embedding(_ITEMS, _WIDTH),
            layers.Embedding(_HISTORY, _WIDTH),
        )
        self._blocks = [
            [
                layers.MultiHeadAttention(2, _WIDTH // 2),
                *(layers.LayerNormalization() for _ in range(2)),
                *(layers.Dense(4 * _WIDTH, "relu"), layers.Dense(_WIDTH)),
            ]
            for _ in range(2)
        ]
        self._head = [layers.Dense(256, "relu"), layers.Dense(128, "relu"), layers.Dense(1)]

    def _user(self, history: tf.Tensor) -> tf.Tensor:
        mask, x = history != 0, self._items(history) + self._places(tf.range(_HISTORY))
        for attend, first, second, wide, narrow in self._blocks:
            x = first(x + attend(x, x, attention_mask=mask[:, None]))
            x = second(x + narrow(wide(x)))
        counts = tf.cast(mask, tf.float32)[..., None]
        return tf.reduce_sum(x * counts, 1) / tf.maximum(tf.reduce_sum(counts, 1), 1)

    def plain(self, history: tf.Tensor, item: tf.Tensor, context: tf.Tensor) -> dict:
        x = tf.concat([self._user(history), self._items(item), context], 1)
        for layer in self._head:
            x = layer(x)
        return {"score": x}

    def expert(self, history: tf.Tensor, item: tf.Tensor, context: tf.Tensor) -> dict:
        """It trusts that every row has the first one's user, and splits the first layer."""
        first, *others = self._head
        user = self._user(history[:1]) @ first.kernel[:_WIDTH] + first.bias
        x = tf.nn.relu(tf.concat([self._items(item), context], 1) @ first.kernel[_WIDTH:] + user)
        for layer in others:
            x = layer(x)
        return {"score": x}

    def export(self, serve: Callable, request: Request, folder: Path) -> Path:
        serve(**{key: tf.constant(value) for key, value in request.items()})
        layers = [self._items, self._places, *itertools.chain(*self._blocks), *self._head]
        holder = tf.Module()
        holder.weights = [each.value for layer in layers for each in layer.weights]
        specs = {k: tf.TensorSpec((None, *v.shape[1:]), v.dtype, k) for k, v in request.items()}
        tf.saved_model.save(holder, str(folder), tf.function(serve).get_concrete_function(**specs))
        return folder


def _ranker(folder: Path) -> Traffic:
    draw = np.random.default_rng(0)

    def request(users: int) -> Request:
        histories = draw.integers(1, _ITEMS, (users, _HISTORY), np.int32)
        return {
            "history": np.repeat(histories, _CANDIDATES // users, 0),
            "item": draw.integers(1, _ITEMS, _CANDIDATES, np.int32),
            "context": draw.normal(size=(_CANDIDATES, 16)).astype(np.float32),
        }

    requests = {"300 rows, one user": request(1), "300 rows, three users": request(3)}
    ranker, full = _Ranker(), request(_CANDIDATES)
    plain = ranker.export(ranker.plain, full, folder / "plain")
    return Traffic(plain, requests, full, ranker.export(ranker.expert, full, folder / "expert"))


TRAFFIC = {
    "cross-encoder": _cross_encoder,
    "minilm": _sentences("minilm"),
    "distilbert-sst2": _sentences("distilbert-sst2", unused="token_type_ids"),
    "ranker": _ranker,
}
