"""The recommender as an Estimator, which declares its item vectors with `precompute`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.demo import task
from finalizer.storage.files import as_path
from finalizer.training.estimator.export import export_estimator
from finalizer.training.v1.declare.api import precompute
from finalizer.training.v1.hooks.finalize_hook import FinalizeHook

v1 = tf.compat.v1
API = "Estimator, with precompute, FinalizeHook and export_estimator"


def train_and_export(ratings: task.Ratings, out: str, server: str) -> task.Trained:
    model_dir = os.path.join(out, "training")
    config = tf.estimator.RunConfig(tf_random_seed=0, save_summary_steps=0)
    estimator = tf.estimator.Estimator(_model_fn, model_dir, config, {"ratings": ratings})
    observed, hook, losses = ratings.observed(), FinalizeHook(model_dir), _LossRecorder()
    estimator.train(
        lambda: tf.data.Dataset.from_tensor_slices(observed).batch(task.BATCH), hooks=[hook, losses]
    )
    version = export_estimator(estimator, os.path.join(out, "serving"), _requests, server=server)
    plain = os.path.join(out, "plain")
    os.rename(as_path(estimator.export_saved_model(out, _requests)), plain)
    by_epoch = np.reshape(losses.values, (task.EPOCHS, -1)).mean(axis=1)
    return task.Trained(by_epoch.tolist(), str(hook.checkpoint_path), version, plain)


def _model_fn(features: Any, labels: Any, mode: str, params: Any) -> Any:
    catalogue = v1.get_variable(
        "catalogue", initializer=params["ratings"].catalogue, trainable=False
    )
    users = tf.gather(v1.get_variable("users", (task.USERS, task.WIDTH)), features["user"])
    item_tower = v1.make_template("item_tower", _item_tower)
    item_vectors = precompute("item_vectors", lambda: item_tower(catalogue))
    if mode == tf.estimator.ModeKeys.PREDICT:
        scores, items = tf.math.top_k(tf.matmul(users, item_vectors, transpose_b=True), task.TOP)
        return tf.estimator.EstimatorSpec(mode, {"items": items, "scores": scores})
    predicted = tf.reduce_sum(users * item_tower(tf.gather(catalogue, features["item"])), axis=1)
    loss = tf.reduce_mean(tf.square(predicted - labels))
    step = v1.train.AdamOptimizer(task.LEARNING_RATE).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def _item_tower(rows: tf.Tensor) -> tf.Tensor:
    for index, units in enumerate((task.HIDDEN, task.HIDDEN, task.WIDTH)):
        kernel = v1.get_variable(f"kernel_{index}", (rows.shape[1], units))
        bias = v1.get_variable(f"bias_{index}", (units,), initializer=v1.zeros_initializer())
        rows = (tf.nn.relu(rows) if index else rows) @ kernel + bias
    return rows


def _requests() -> Any:
    features = {"user": v1.placeholder(tf.int64, [None])}
    return tf.estimator.export.ServingInputReceiver(features, features)


class _LossRecorder(tf.compat.v1.train.SessionRunHook):
    def __init__(self) -> None:
        self.values: list[float] = []

    def before_run(self, run_context: Any) -> Any:
        return v1.train.SessionRunArgs(v1.get_collection(v1.GraphKeys.LOSSES)[-1])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.values.append(float(run_values.results))
