"""What a user would name with --import."""

import tensorflow as tf

keras = tf.keras


@keras.utils.register_keras_serializable("tests")
class Scaled(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=[shape[-1]], initializer="random_normal")

    def call(self, x):
        return x * tf.exp(self.scale)


@keras.utils.register_keras_serializable("tests")
class TracesWrongly(keras.layers.Layer):
    """Any export of it agrees with any other, and none with Keras."""

    def call(self, x):
        return x * (1.0 if tf.executing_eagerly() else 1.01)


@keras.utils.register_keras_serializable("tests")
class RefusesEagerly(keras.layers.Layer):
    def call(self, x):
        if tf.executing_eagerly():
            raise ValueError("no such value")
        return x * 2
