"""A scripted export: publishes a checkpoint of example_estimator.py's model, with no training.

    python scripts/example_export.py MODEL_DIR EXPORT_BASE

Needs the `estimator` extra. Any checkpoint will do, also one left by a crash.
"""

import argparse
import sys

import tensorflow as tf
from example_estimator import model_fn, serving_input_fn

import finalizer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_dir")
    parser.add_argument("export_base")
    parser.add_argument("--checkpoint", help="a prefix; by default the latest")
    parser.add_argument("--server", default="auto", help="auto, container, binary or embedded")
    arguments = parser.parse_args()

    try:
        version = finalizer.export_estimator(
            tf.estimator.Estimator(model_fn, arguments.model_dir),
            arguments.export_base,
            serving_input_fn,
            checkpoint_path=arguments.checkpoint,
            server=arguments.server,
        )
    except finalizer.FinalizerError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    print(f"Published: {version}")


if __name__ == "__main__":
    main()
