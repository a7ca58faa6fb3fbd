"""A model with C = A @ B in its many forms, and ways to look at what it saved."""

import numpy as np
import tensorflow as tf

import finalizer
from finalizer.storage.saved_model import open_saved_model
from tests.small_models import weights

v1 = tf.compat.v1

X = weights(8, 4, seed=1)
Y = weights(8, 4, seed=2)


def factors(**options):
    return [
        v1.get_variable(name, shape, initializer=v1.glorot_normal_initializer(seed=seed), **options)
        for seed, (name, shape) in enumerate([("A", (4, 3)), ("B", (3, 4))], start=1)
    ]


def precomputed(**options):
    a, b = factors(**options)
    return finalizer.precompute("C", lambda: tf.matmul(a, b, name="product"))


def owned(name="C", **options):
    return v1.get_variable(
        name, (4, 4), initializer=v1.zeros_initializer(), trainable=False, **options
    )


def assigned(training=True, **options):
    """The model owns C: training uses the product, and serving the variable."""
    a, b = factors(**options)
    product, c = tf.matmul(a, b, name="product"), owned(**options)
    finalizer.run_at_end(c.assign(product))
    return product if training else tf.convert_to_tensor(c)


def undeclared():
    return tf.matmul(*factors(), name="product")


def minimize(loss):
    return v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_or_create_global_step())


def model_fn_of(matrix=lambda training: precomputed(), extras=lambda mode: {}):
    """y = x @ matrix(training). extras(mode) gives more arguments of the EstimatorSpec."""

    def model_fn(features, labels, mode):
        y = tf.matmul(features["x"], matrix(mode == "train"), name="request")
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"y": y}, **extras(mode))
        loss = tf.reduce_mean(tf.square(y - labels))
        train_op = minimize(loss) if mode == "train" else None
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, **extras(mode))

    return model_fn


def averaged_model_fn(matrix):
    """Training keeps moving averages of A and B. The other modes restore those in their place."""

    def model_fn(features, labels, mode):
        spec = model_fn_of(matrix)(features, labels, mode)
        averages = tf.train.ExponentialMovingAverage(0.9, name="average")
        if mode == "train":
            with tf.control_dependencies([spec.train_op]):
                return spec._replace(train_op=averages.apply(v1.trainable_variables()))
        saver = v1.train.Saver(averages.variables_to_restore())
        return spec._replace(scaffold=v1.train.Scaffold(saver=saver))

    return model_fn


def estimator_of(folder, model_fn=None, warm_start_from=None, **config):
    quiet = {"save_summary_steps": 0, "log_step_count_steps": None}
    config = {"save_checkpoints_steps": 5, "checkpoint_save_graph_def": False} | quiet | config
    return tf.estimator.Estimator(
        model_fn or model_fn_of(),
        str(folder),
        tf.estimator.RunConfig(**config),
        warm_start_from=warm_start_from,
    )


def batches(count=None):
    return lambda: tf.data.Dataset.from_tensors(({"x": X}, Y)).repeat(count)


def receiver():
    x = v1.placeholder(tf.float32, (None, 4), "x")
    return tf.estimator.export.ServingInputReceiver({"x": x}, {"x": x})


def train_in_session(folder, matrix=precomputed, steps=7, setup=None, **options):
    """Trains in a MonitoredTrainingSession. setup() gives more of its arguments."""
    with tf.Graph().as_default():
        train_op = minimize(tf.reduce_mean(tf.square(X @ matrix() - Y)))
        defaults = {
            "checkpoint_dir": str(folder),
            "hooks": [finalizer.FinalizeHook(folder)],
            "save_checkpoint_steps": 5,
            "save_summaries_steps": None,
            "save_summaries_secs": None,
            "log_step_count_steps": 0,
            "save_graph_def": False,
        }
        options = defaults | options | (setup() if setup else {})
        with v1.train.MonitoredTrainingSession(**options) as session:
            for _ in range(steps):
                session.run(train_op)


def stored(path):
    """Every tensor of a checkpoint, or of a folder's latest."""
    return read_all(tf.train.load_checkpoint(str(path)))


def read_all(reader):
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def history(folder):
    return list(tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def assert_fresh(path, step=None):
    values = stored(path)
    assert_close(values["C"], values["A"] @ values["B"])
    assert step is None or values["global_step"] == step


def exported_variables(version):
    return read_all(v1.train.NewCheckpointReader(f"{version}/variables/variables"))


def answer(version, x=X):
    with open_saved_model(version).load() as model:
        return model.run("serving_default", {"x": x})["y"]


def executed(version, x=X):
    """The op types that one request runs."""
    with open_saved_model(version).load() as model:
        return [op for _, op, _ in model.profile("serving_default", {"x": x})]


def assert_serves(version, checkpoint):
    """The export holds and uses the product of that checkpoint's factors."""
    values = stored(checkpoint)
    assert_close(exported_variables(version)["C"], values["A"] @ values["B"])
    assert_close(answer(version), X @ values["A"] @ values["B"])
