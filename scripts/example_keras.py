"""A Keras pipeline: fit with early stopping, then publish a checked export of the best weights.

    python scripts/example_keras.py EXPORT_BASE

Runs on Keras 2 and 3. The model learns a linear map of rank 4 with a weight-normalised layer,
whose normalisation the export does once.
"""

import argparse

import numpy as np
import tensorflow as tf

import finalizer

WIDTH, RANK = 64, 4


class NormalizedDense(tf.keras.layers.Layer):
    def build(self, input_shape):
        self.direction = self.add_weight(name="direction", shape=(input_shape[-1], WIDTH))
        self.length = self.add_weight(name="length", shape=(WIDTH,), initializer="ones")

    def call(self, x):
        return x @ (tf.math.l2_normalize(self.direction, axis=0) * self.length)


def rows(seed):
    left, right = np.random.default_rng(0).normal(size=(2, WIDTH, RANK))
    x = np.random.default_rng(seed).normal(size=(2048, WIDTH)).astype("float32")
    return x, (x @ left @ right.T / WIDTH**0.5).astype("float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export_base")
    parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
    arguments = parser.parse_args()

    model = tf.keras.Sequential([tf.keras.Input((WIDTH,), name="x"), NormalizedDense()])
    model.compile(tf.keras.optimizers.Adam(0.05), "mse")
    x, y = rows(seed=2)
    export = finalizer.FinalizeCallback(
        arguments.export_base, inputs={"x": x[:8]}, exports_to_keep=2, server=arguments.server
    )
    stop = tf.keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    history = model.fit(
        *rows(seed=1),
        batch_size=128,
        epochs=100,
        validation_data=(x, y),
        callbacks=[export, stop],
        verbose=0,
    )

    served = tf.saved_model.load(export.export_path).signatures["serving_default"](x=tf.constant(x))
    print(f"Best validation loss: {min(history.history['val_loss']):.4g}")
    print(f"Loss of the export: {np.mean(np.square(served['output_0'] - y)):.4g}")
    print(f"Final checkpoint: {export.checkpoint_path}")
    print(f"Published: {export.export_path}")


if __name__ == "__main__":
    main()
