"""The index under the fuzzer's requests and judge, on seeded spellings of a search.

The audited form must keep the contract outright. The real one must refuse the same requests, and
give distinct items with the source's scores. $FINALIZER_RANDOM_SEARCHES asks for more programs.
"""

import contextlib
import os
import random

import numpy as np
import pytest
import tensorflow as tf
from fuzzing.canvas import Canvas, Input
from fuzzing.judging import difference
from fuzzing.requests import Request, requests_for
from fuzzing.runner import Refusal, Runner

from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.index import top_k
from finalizer.rewrite.pipeline import Rewriter
from finalizer.storage.saved_model import open_saved_model
from tests.rewrite.index.catalogues import (
    COUNT,
    ITEMS,
    WIDTH,
    best,
    indexing,
    make_indexes_pay,
    recall,
)
from tests.small_models import save_graph, weights

pytestmark = pytest.mark.slow
v1 = tf.compat.v1
BIAS, IN_STOCK = weights(COUNT) / 4, weights(COUNT, seed=1) > -0.5


def given(canvas, name, *axes, dtype="float32", count=0):
    key = Input(name, axes, dtype, count)
    if key not in canvas.inputs:
        shape = [None if isinstance(each, str) else each for each in axes]
        canvas.inputs[key] = v1.placeholder(dtype, shape, name)
    return canvas.inputs[key]


def seen(canvas):
    return given(canvas, "seen", "batch", "length", dtype="int32", count=COUNT)


def is_seen(canvas):
    return tf.reduce_any(tf.equal(seen(canvas)[:, :, None], tf.range(COUNT)), 1)


def length(x):
    return tf.norm(x, axis=-1, keepdims=True)


def scattered(canvas, scores):
    ids = seen(canvas)
    rows = tf.broadcast_to(tf.range(tf.shape(scores)[0])[:, None], tf.shape(ids))
    positions = tf.reshape(tf.stack([rows, ids], -1), [-1, 2])
    return tf.tensor_scatter_nd_update(scores, positions, tf.fill([tf.size(ids)], -np.inf))


# Each with the axes of its queries, less the width.
PRODUCTS = [
    (lambda q, items: tf.matmul(q, items, transpose_b=True), ["batch"]),
    (lambda q, items: q @ tf.transpose(items), ["batch"]),
    (lambda q, items: tf.einsum("bd,nd->bn", q, items), ["batch"]),
    (lambda q, items: tf.transpose(tf.matmul(items, q, transpose_b=True)), ["batch"]),
    (lambda q, items: tf.linalg.matvec(items, q), ["batch"]),
    (lambda q, items: tf.linalg.matvec(items, q), []),
    (lambda q, items: tf.tensordot(q, items, [[2], [1]]), ["batch", "users"]),
    (lambda q, items: tf.matmul(q[None], items, transpose_b=True)[0], []),
]
STEPS = [
    lambda s, q, items: s,
    lambda s, q, items: s / 0.05,
    lambda s, q, items: tf.sigmoid(s + BIAS),
    lambda s, q, items: tf.where(IN_STOCK, s, -np.inf),
    lambda s, q, items: s + np.where(IN_STOCK, 0, -1e9).astype("float32"),
]
STEPS_IN_A_BATCH = [
    lambda s, q, items: s / length(q) / length(items)[:, 0],
    lambda s, q, items: s / (length(q) * tf.transpose(length(items))),
    lambda s, q, items: -(length(q) ** 2 + length(items)[:, 0] ** 2 - 2 * s),
]
MASKS = [
    lambda c, s: s,
    lambda c, s: s - 1e9 * tf.reduce_sum(tf.one_hot(seen(c), COUNT), 1),
    lambda c, s: tf.where(is_seen(c), -np.inf, s),
    lambda c, s: tf.where(~is_seen(c), s, tf.fill(tf.shape(s), -1e9)),
    lambda c, s: s + tf.where(is_seen(c), -1e9 * tf.ones_like(s), tf.zeros_like(s)),
    scattered,
]
KS = [lambda c: 10, lambda c: 1, lambda c: given(c, "k", dtype="int32", count=12) + 1]


def export(folder, seed, *, all_scores=False):
    """The first seeds go through every product, step and mask."""
    canvas, draw = Canvas({}, WIDTH), random.Random(seed)

    def pick(options, turn):
        return options[turn % len(options)] if seed < len(PRODUCTS) else draw.choice(options)

    product, axes = pick(PRODUCTS, seed)
    is_batch = axes == ["batch"]
    step = pick(STEPS + STEPS_IN_A_BATCH * is_batch, seed + 3 if is_batch else seed)
    mask, count = pick(MASKS if is_batch else MASKS[:1], seed + 1), pick(KS, seed)

    def build():
        items = v1.Variable(ITEMS, use_resource=True)
        queries, k = given(canvas, "queries", *axes, WIDTH), count(canvas)

        def search():
            scores = mask(canvas, step(product(queries, items), queries, items))
            return {"scores": scores} if all_scores else best(scores, k)

        results = search()
        if seed % 3 == 2:
            results = tf.cond(tf.size(queries) >= 0, search, search)
        outputs = {key: tf.identity(r, key) for key, r in results.items()}
        inputs = {each.name: tensor for each, tensor in canvas.inputs.items()}
        return {"serving_default": v1.saved_model.predict_signature_def(inputs, outputs)}

    save_graph(folder, build)
    return canvas


@pytest.fixture(scope="module")
def runners():
    with contextlib.closing(Runner(True)) as on, contextlib.closing(Runner(False)) as off:
        yield on, off


@pytest.mark.parametrize("seed", range(int(os.environ.get("FINALIZER_RANDOM_SEARCHES", 8))))
def test_a_search_keeps_the_contract_but_for_recall(seed, runners, tmp_path, monkeypatch):
    make_indexes_pay(monkeypatch)
    canvas, runner = export(tmp_path / "source", seed), runners[seed // 2 % 2]
    export(tmp_path / "all", seed, all_scores=True)
    rewriter, built = Rewriter(open_saved_model(tmp_path / "source"), RewriteOptions()), {}
    for name in ("index", "audit"):
        decisions = indexing("ids", is_audit=name == "audit", built=built)
        result = rewriter.run(decisions, str(tmp_path / name))
        assert top_k.PASS.name in {each.rule for each in result.sites}, result.changes.declined

    requests = list(requests_for(canvas, seed))
    single = requests[1].arrays
    for k in (-5, -1, 400, COUNT - 1, COUNT) if "k" in single else ():
        requests.append(Request("other k", single | {"k": np.int32(k)}))
    for query in weights(12, *single["queries"].shape, seed=seed):
        requests.append(Request("usual", single | {"queries": query}))
    arrays = [each.arrays for each in requests]
    answers = (runner.answers(tmp_path / n, arrays) for n in ("source", "all", "index", "audit"))
    recalls = []
    for request, exact, everything, found, audited in zip(requests, *answers, strict=True):
        if not isinstance(exact, Refusal) and not isinstance(found, Refusal):
            if not np.isfinite(request.arrays["queries"]).all():
                # The order of NaNs is the kernel's secret.
                exact, found, audited = ({"scores": e["scores"]} for e in (exact, found, audited))
            elif exact["ids"].size:
                assert_sound(found, everything["scores"])
                recalls += [recall(exact["ids"], found["ids"])] * (request.kind == "usual")
                assert difference(request, {"scores": exact["scores"]}, audited) is None
                assert all(found[key].shape == exact[key].shape for key in exact)
                continue
        assert difference(request, exact, found) is None, request
        assert difference(request, exact, audited) is None, request
    assert np.mean(recalls) > 0.7
    assert not runner.cpu_ops_on_a_gpu(tmp_path / "index")


def assert_sound(found, all_scores):
    with np.errstate(invalid="ignore"):
        assert not (np.diff(found["scores"]) > 0).any()
    assert np.diff(np.sort(found["ids"])).all()
    wanted = np.take_along_axis(all_scores, found["ids"], -1)
    np.testing.assert_allclose(found["scores"], wanted, rtol=1e-4, atol=1e-4)
