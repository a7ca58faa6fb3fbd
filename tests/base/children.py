"""Functions for a child process to run. Nothing here imports TensorFlow."""

import ctypes
import os
import sys
import threading


def describe(jobs):
    for name in jobs:
        print("noise", flush=True)
        yield os.environ.get(name), hasattr(sys.modules["__main__"], "__file__")


def crash(jobs):
    ctypes.string_at(0)


def divide_by_zero(jobs):
    yield 1 / 0


def hang(jobs):
    """After its first reply."""
    yield next(jobs)
    threading.Event().wait()
