"""An Estimator pipeline: train, evaluate, keep the best checked export, save a final checkpoint.

    python scripts/example_estimator.py MODEL_DIR

Needs the `estimator` extra. The model learns a linear map of rank 4 as C = A @ B.
"""

import argparse

import numpy as np
import tensorflow as tf

import finalizer

WIDTH, RANK = 64, 4


def model_fn(features, labels, mode):
    a = tf.compat.v1.get_variable("A", (WIDTH, RANK))
    b = tf.compat.v1.get_variable("B", (RANK, WIDTH))
    c = finalizer.precompute("C", lambda: a @ b)
    y = features["x"] @ c
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    loss = tf.reduce_mean(tf.square(y - labels))
    if mode == tf.estimator.ModeKeys.EVAL:
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    step = tf.compat.v1.train.get_global_step()
    train_op = tf.compat.v1.train.AdamOptimizer(0.02).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def batches(seed):
    truth = np.random.default_rng(0).normal(size=(2, WIDTH, RANK))
    x = np.random.default_rng(seed).normal(size=(1024, WIDTH))
    y = x @ truth[0] @ truth[1].T / WIDTH**0.5
    rows = ({"x": x.astype("float32")}, y.astype("float32"))
    return tf.data.Dataset.from_tensor_slices(rows).batch(64)


def serving_input_fn():
    """Requests are serialized tf.Example protos."""
    features = {"x": tf.io.FixedLenFeature([WIDTH], tf.float32)}
    return tf.estimator.export.build_parsing_serving_input_receiver_fn(features)()


def has_lower_loss(best_eval_result, current_eval_result):
    return current_eval_result["loss"] < best_eval_result["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_dir")
    parser.add_argument("--steps", type=int, default=300, help="how many more steps to train")
    parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
    arguments = parser.parse_args()

    config = tf.estimator.RunConfig(save_checkpoints_steps=100)
    estimator = tf.estimator.Estimator(finalizer.use_cache(model_fn), arguments.model_dir, config)
    hook = finalizer.FinalizeHook(arguments.model_dir)
    exporter = finalizer.FinalizeExporter(
        "best",
        serving_input_fn,
        compare_fn=has_lower_loss,
        exports_to_keep=2,
        server=arguments.server,
    )
    metrics, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: batches(1).repeat().take(arguments.steps), hooks=[hook]),
        tf.estimator.EvalSpec(lambda: batches(2), exporters=exporter, throttle_secs=0),
    )
    print(f"Evaluation loss: {metrics['loss']:.6f}")
    print(f"Final checkpoint: {hook.checkpoint_path}")
    print(f"Best exports: {arguments.model_dir}/export/best")


if __name__ == "__main__":
    main()
