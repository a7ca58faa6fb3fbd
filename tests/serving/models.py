"""The models that the serving tests use."""

import shutil
import time

import numpy as np
import tensorflow as tf

from tests import small_models
from tests.small_models import save_graph, save_module, spec

v1 = tf.compat.v1

C = np.arange(6, dtype=np.float32).reshape(3, 2)
X = np.array([[1, 2, 3]], np.float32)
TYPED_FIELDS = {
    **dict.fromkeys(["float16", "bfloat16"], "half_val"),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], "int_val"),
    **{name: f"{name}_val" for name in ["int64", "uint32", "uint64", "bool"]},
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}


def signature(inputs, outputs):
    return v1.saved_model.predict_signature_def(inputs, outputs)


def extremes(name, count=24):
    """Every bit pattern's worth of values: all lengths of varint, both signs, NaN payloads."""
    dtype = np.dtype(tf.as_dtype(name).as_numpy_dtype)
    generator = np.random.default_rng(count)
    if dtype.kind == "b":
        return generator.random(count) < 0.5
    values = np.frombuffer(generator.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind in "iu":
        values >>= generator.integers(0, 8 * dtype.itemsize, count).astype(dtype)
        values[:3] = np.iinfo(dtype).min, np.iinfo(dtype).max, 0
    elif dtype.itemsize > 2:
        values[np.isnan(values)] = np.nan  # Protobuf may quieten a signalling NaN.
    return values


def module(path):
    x = {"x": spec(None, 3)}
    compiled = tf.function(lambda x: x * 2, jit_compile=True, autograph=False)

    def scores(m, inputs):
        features = tf.io.parse_example(inputs, {"x": tf.io.FixedLenFeature([3], tf.float32)})
        return {"scores": features["x"] @ m.c}

    def python(m, x):
        return {"y": tf.py_function(lambda x: x, [x], tf.float32)}

    save_module(
        path,
        {"c": C, "state": C},
        lambda m, x: {"y": x @ m.c, "z": tf.reduce_sum(x, 1)},
        x,
        pair=(lambda m, a, b: {"y": a + b}, {"a": spec(None), "b": spec(None)}),
        twice=(lambda m, x: {"y": x * 2}, x),
        total=(lambda m, x: {"y": tf.reduce_sum(x)}, x),
        read=(lambda m: {"c": m.c * 1, "state": m.state * 1}, {}),
        add=(lambda m: {"state": m.state.assign_add(tf.ones_like(m.state))}, {}),
        compiled=(lambda m, x: {"y": compiled(x)}, x),
        python=(python, x),
        scores=(scores, {"inputs": spec(None, dtype=tf.string)}),
    )


def identities(path):
    """A signature for each dtype, and no serving_default."""

    def build():
        fed = {name: v1.placeholder(name) for name in [*TYPED_FIELDS, "string"]}
        return {name: signature({"x": x}, {"y": tf.identity(x)}) for name, x in fed.items()}

    save_graph(path, build)


def defaults(path):
    def build():
        x, k = v1.placeholder(tf.float32), v1.placeholder(tf.float32)
        optional = signature({"x": x, "k": k}, {"y": x * k})
        optional.defaults["k"].CopyFrom(tf.make_tensor_proto(3.0))
        k = v1.placeholder_with_default(3.0, [])
        return {
            "serving_default": optional,
            "placeholder": signature({"x": x, "k": k}, {"y": x * k}),
        }

    save_graph(path, build)


def examples(path):
    """The signatures that an Estimator exports behind a parsing receiver."""

    def build():
        serialized = v1.placeholder(tf.string, [None])
        x = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([3], tf.float32)})["x"]
        y = x @ v1.get_variable("c", initializer=C)
        classes = tf.tile([["u", "v"]], [tf.shape(y)[0], 1])
        saved = v1.saved_model
        return {
            "serving_default": signature({"examples": serialized}, {"y": y}),
            "classify": saved.classification_signature_def(serialized, classes, y),
            "scores": saved.classification_signature_def(serialized, None, y),
            "regress": saved.regression_signature_def(serialized, y[:, :1]),
            "wide": saved.regression_signature_def(serialized, y),
        }

    save_graph(path, build)


def json_forms(path):
    """Outputs that the REST API writes in a way of their own, or cannot write."""

    def build():
        x, text = v1.placeholder(tf.float32), v1.placeholder(tf.string)
        rows, saved = v1.placeholder(tf.float32, [None, 2]), v1.saved_model
        examples = v1.placeholder(tf.string, [None])
        kinds = {"f": tf.float32, "i": tf.int64, "s": tf.string}
        parsed = tf.io.parse_example(examples, {k: tf.io.RaggedFeature(kinds[k]) for k in kinds})
        texts = [tf.as_string(parsed["f"], precision=1), tf.as_string(parsed["i"]), parsed["s"]]
        joined = [tf.strings.reduce_join(each, axis=1, separator=",") for each in texts]
        return {
            "bytes": signature({"x": text}, {"y_bytes": tf.identity(text)}),
            "both": signature({"x": text}, {"y": tf.identity(text), "y_bytes": tf.identity(text)}),
            "number": signature({"x": x}, {"y_bytes": x * 1}),
            "uneven": signature({"x": x}, {"all": x * 1, "first": x[:1]}),
            "half": signature({"x": x}, {"y": tf.cast(x, tf.float16)}),
            "none": signature({"x": rows}, {"y": rows[:0]}),
            "b64": signature({"b64": text}, {"y": tf.identity(text)}),
            "features": saved.classification_signature_def(examples, tf.stack(joined, 1), None),
        }

    save_graph(path, build)


def graph(path, compute, *, tags=("serve",), main_op=None, dtype=tf.float32):
    """A TF1 model whose serving_default is y = compute(x)."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(dtype)
        signatures = {"serving_default": signature({"x": x}, {"y": compute(x)})}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            list(tags),
            signatures,
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=main_op and main_op(),
        )
        builder.save()
    return path


def times(path, factor=1, **options):
    """y = factor * x, with the factor in a variable."""
    return graph(path, lambda x: x * v1.get_variable("k", initializer=float(factor)), **options)


def local_variable(path, main_op=v1.local_variables_initializer):
    def compute(x):
        product = v1.get_variable("a", initializer=2.0) * v1.get_variable("b", initializer=3.0)
        return x * v1.Variable(product, name="C", collections=[v1.GraphKeys.LOCAL_VARIABLES])

    graph(path, compute, main_op=main_op)


def table(path, main_op=v1.tables_initializer):
    path.parent.mkdir(parents=True, exist_ok=True)
    words = path.parent / "words.txt"
    words.write_text("a\nb\n")

    def compute(x):
        index = tf.lookup.TextFileIndex
        initializer = tf.lookup.TextFileInitializer(
            str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        return v1.lookup.StaticHashTable(initializer, -1).lookup(x)

    graph(path, compute, main_op=main_op, dtype=tf.string)
    words.unlink()


def no_signatures(path):
    tf.saved_model.save(tf.Module(), str(path), signatures={})


BUILDERS = {
    **{
        build.__name__: build
        for build in (module, identities, defaults, examples, local_variable, table, no_signatures)
    },
    "json_forms": json_forms,
    "vocabulary": lambda path: small_models.vocabulary(str(path)),
    **{f"times{k}": lambda path, k=k: times(path, k) for k in range(1, 7)},
}


def place(source, destination):
    """Copies a model so that it appears whole."""
    hidden = destination.with_name(f".{destination.name}.copy")
    shutil.copytree(source, hidden)
    return hidden.rename(destination)


def eventually(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
