"""Times the client's codec against tf.make_tensor_proto and tf.make_ndarray, on 4 MB tensors.

python scripts/measure_codec.py [DTYPE ...]
"""

import sys
import time

import numpy as np
import tensorflow as tf

from finalizer.serving.codec import decode, encode

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", *INTEGERS]


def milliseconds(function, argument):
    """The least CPU time of up to 20 calls, or of as many as fit in 0.3 s."""
    times = []
    while len(times) < 20 and sum(times) < 0.3:
        start = time.process_time()
        function(argument)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main(names):
    print(f"TensorFlow {tf.__version__}; milliseconds, ours / TensorFlow's")
    for name in names:
        dtype = tf.as_dtype(name)
        numbers = np.random.default_rng(0).integers(-30_000, 30_000, 4_000_000 // dtype.size)
        values = numbers.astype(dtype.as_numpy_dtype)
        ours, theirs = milliseconds(encode, values), milliseconds(tf.make_tensor_proto, values)
        line = f"{name:10}"
        for encoding, typed in (("typed", True), ("tensor_content", False)):
            answer = encode(values, typed=typed)
            line += f"  {encoding} {ours + milliseconds(decode, answer):6.1f}"
            line += f" / {theirs + milliseconds(tf.make_ndarray, answer):6.1f}"
        print(line)


if __name__ == "__main__":
    main(sys.argv[1:] or DTYPES)
