"""Errors, reports, the session runner and private TensorFlow imports."""
