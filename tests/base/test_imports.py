import subprocess
import sys

PROGRAM = """
import gc, sys
from finalizer.base.imports import quick_imports

with quick_imports():
    import tensorflow as tf
assert not {"keras.src.optimizers", "jax", "scipy"} & sys.modules.keys() and gc.isenabled()
from tensorflow.keras.optimizers import SGD
assert SGD is tf.keras.optimizers.SGD
"""


def test_keras_is_left_out_and_can_be_imported_later():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
