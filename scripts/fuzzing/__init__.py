"""A differential fuzzer: finalized programs against their sources, in stock TensorFlow."""
