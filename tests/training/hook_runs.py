"""Trains one model function on an Estimator or in a MonitoredTrainingSession."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

v1 = tf.compat.v1

KINDS = [pytest.param("estimator", marks=pytest.mark.estimator), "session"]


def constant(name, value, dtype=None, **options):
    """A variable that no optimizer changes."""
    value = np.asarray(value, dtype or np.float32)
    initial = tf.constant(value)
    return v1.get_variable(name, initializer=initial, trainable=False, **options)


def partitioned(name, shape, parts=2, **options):
    initializer, partitioner = v1.ones_initializer(), v1.fixed_size_partitioner(parts)
    return v1.get_variable(name, shape, initializer=initializer, partitioner=partitioner, **options)


def descend(loss, optimizer=None):
    optimizer = optimizer or v1.train.GradientDescentOptimizer(1.0)
    return {"loss": loss, "train_op": optimizer.minimize(loss, v1.train.get_global_step())}


def weighted(x):
    """Each step adds `weight` to `total`, so `total` records every value that a step saw."""
    total = v1.get_variable("total", initializer=0.0)
    return descend(-total * constant("weight", 1.0) * x)


def doubled(context):
    return context.value * 2


def stored(checkpoint, key=None):
    """One tensor of a prefix or of a folder's latest checkpoint, or all of them."""
    reader = tf.train.load_checkpoint(str(checkpoint))
    if key:
        return reader.get_tensor(key)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def save_tensors(prefix, tensors):
    """A name-based checkpoint. Python floats become float32."""
    values = [tf.convert_to_tensor(value) for value in tensors.values()]
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(values),
        tensors=values,
    )
    return str(prefix)


def session_config():
    return v1.ConfigProto(
        device_count={"CPU": 2}, allow_soft_placement=True, operation_timeout_in_ms=30_000
    )


def ones(batches=None):
    return tf.data.Dataset.from_tensors([1.0]).repeat(batches)


@dataclasses.dataclass
class Run:
    """`model(x)` returns the fields of an EstimatorSpec. Each batch `x` is the scalar 1."""

    kind: str
    folder: Path
    model: object = weighted
    save_steps: int = 5
    mirrored: bool = False

    def __getitem__(self, key):
        return stored(self.folder, key)

    def at(self, step):
        return stored(self.folder / f"model.ckpt-{step}")

    def train(self, *hooks, steps=None, batches=None):
        if self.kind == "estimator":
            self.estimator().train(lambda: ones(batches), hooks=list(hooks), steps=steps)
        else:
            self._train_in_session(list(hooks), steps, batches)
        return self

    def estimator(self, **options):
        def model_fn(features, mode):
            return tf.estimator.EstimatorSpec(mode, **self.model(tf.reduce_sum(features)))

        config = tf.estimator.RunConfig(
            save_checkpoints_steps=self.save_steps,
            keep_checkpoint_max=50,
            session_config=session_config(),
            checkpoint_save_graph_def=False,
            train_distribute=self._strategy() if self.mirrored else None,
        )
        return tf.estimator.Estimator(model_fn, str(self.folder), config, **options)

    def _strategy(self):
        # The default, collective ops, waits forever in an Estimator's session on CPUs.
        reduction = tf.distribute.ReductionToOneDevice()
        return v1.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], reduction)

    def _train_in_session(self, hooks, steps, batches):
        with tf.Graph().as_default():
            x = tf.reduce_sum(v1.data.make_one_shot_iterator(ones(batches)).get_next())
            if self.mirrored:
                strategy = self._strategy()
                with strategy.scope():
                    v1.train.get_or_create_global_step()
                    spec = strategy.extended.call_for_each_replica(self.model, (x,))
                    spec["train_op"] = strategy.group(spec["train_op"])
            else:
                v1.train.get_or_create_global_step()
                spec = self.model(x)
            hooks += spec.get("training_hooks", [])
            if steps:
                hooks.append(v1.train.StopAtStepHook(steps))
            saver = v1.train.Saver(max_to_keep=50, save_relative_paths=True)
            with v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(self.folder),
                scaffold=spec.get("scaffold") or v1.train.Scaffold(saver=saver),
                hooks=hooks,
                save_checkpoint_steps=self.save_steps,
                save_graph_def=False,
                config=session_config(),
            ) as session:
                while not session.should_stop():
                    session.run(spec["train_op"])


class Replicas(v1.train.SessionRunHook):
    """After training, `values[name]` lists each replica's copy of a mirrored variable."""

    def begin(self):
        self._reads = {
            variable.name.removesuffix(":0"): [copy.read_value() for copy in variable.values]
            for variable in v1.global_variables()
            if isinstance(variable, tf.distribute.DistributedValues)
        }

    def end(self, session):
        self.values = session.run(self._reads)
