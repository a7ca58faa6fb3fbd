"""`serve`: the embedded server, for the length of a `with` block."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from finalizer.serving.embedded.flags import parse_flags
from finalizer.serving.embedded.manager import serving
from finalizer.storage.files import PathLike, as_path


def serve(
    model_base_path: PathLike | None = None,
    model_name: str = "default",
    *,
    port: int = 0,
    **flags: Any,
) -> AbstractContextManager[str]:
    """Runs the embedded server in this process, as a stand-in for TF Serving during development.

    Args:
        model_base_path: The folder of numbered versions. Leave it out with `model_config_file`.
        model_name: The name that requests use.
        port: The gRPC port on 127.0.0.1. 0 takes a free one.
        **flags: Any other flag of `finalizer serve`, such as `rest_api_port=8501`.

    Returns:
        A context manager. It gives the gRPC address once every model can answer, and stops
        the server when the block ends. On an empty base path, it waits for the first version.

    Raises:
        InputError: A flag, the base path or the config cannot be used.
        FinalizerError: A model failed to load, after `max_num_load_retries` retries.
    """
    flags |= {"model_name": model_name, "port": port}
    if model_base_path is not None:
        flags["model_base_path"] = as_path(model_base_path)
    return serving(parse_flags([f"--{name}={value}" for name, value in flags.items()]))
