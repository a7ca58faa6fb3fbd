"""tensorflow_model_server's flags. Nothing here imports TensorFlow."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from finalizer.base.errors import InputError

_NOT_IMPLEMENTED = {
    "batching": "Batching",
    "monitoring": "Monitoring",
    "tflite": "TensorFlow Lite",
}
_LARGEST = {
    "port": 65535,
    "rest_api_port": 65535,
    "rest_api_num_threads": 4096,
    "rest_api_max_body_bytes": 2**31 - 1,
}


def _flag(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Flags:
    model_name: str = _flag("default", "The name that requests use.")
    model_base_path: str = _flag("", "The folder of numbered versions.")
    model_config_file: str = _flag(
        "", "A file with a ModelServerConfig in text form, in place of the two flags above."
    )
    port: int = _flag(8500, "The gRPC port. 0 takes a free one.")
    rest_api_port: int = _flag(0, "The REST port. 0: no REST. Needs tf-finalizer[rest].")
    host: str = _flag("127.0.0.1", "The address to listen on. Not a TF Serving flag.")
    grpc_socket_path: str = _flag("", "Also listen on this Unix socket; with --port=0, only on it.")
    ssl_config_file: str = _flag("", "Serve with TLS: a file with an SSLConfig in text form.")
    saved_model_tags: str = _flag("serve", "The graph's comma-separated tags.")
    file_system_poll_wait_seconds: float = _flag(
        1.0, "Seconds between scans for new versions. 0: scan once, at the start."
    )
    model_config_file_poll_wait_seconds: float = _flag(
        0.0, "Seconds between reads of the model config file. 0: read once."
    )
    max_num_load_retries: int = _flag(5, "How many times to retry a failed load.")
    load_retry_interval_micros: int = _flag(60_000_000, "Microseconds before each retry.")
    allow_version_labels_for_unavailable_models: bool = _flag(
        False, "Let a new label point to a version that has not loaded yet."
    )
    enable_model_warmup: bool = _flag(True, "Replay a version's warmup requests at load.")
    num_request_iterations_for_warmup: int = _flag(
        1, "How many times to replay each warmup request."
    )
    enable_serialization_as_tensor_content: bool = _flag(
        False, "Send outputs as raw bytes, which is faster than typed fields."
    )
    enable_signature_method_name_check: bool = _flag(
        False, "Refuse a call that its signature's method name does not allow."
    )
    enable_grpc_healthcheck_service: bool = _flag(False, "Answer gRPC health checks.")
    xla_cpu_compilation_enabled: bool = _flag(False, "Run signatures made with jit_compile.")
    tensorflow_session_parallelism: int = _flag(
        0, "Sets both the intra-op and the inter-op parallelism."
    )
    tensorflow_intra_op_parallelism: int = _flag(0, "Threads within an op. 0: automatic.")
    tensorflow_inter_op_parallelism: int = _flag(0, "Ops that run at once. 0: automatic.")
    tensorflow_session_config_file: str = _flag(
        "", "Session settings: a file with a ConfigProto in text form."
    )
    grpc_max_threads: int = _flag(0, "Requests that run at once. 0: four for each CPU.")
    grpc_channel_arguments: str = _flag("", "Comma-separated KEY=VALUE options of gRPC.")
    rest_api_num_threads: int = _flag(0, "REST requests that run at once. 0: four for each CPU.")
    rest_api_timeout_in_ms: int = _flag(30_000, "How long a REST request may run. 0: no limit.")
    rest_api_enable_cors_support: bool = _flag(False, "Let any web page call the REST API.")
    rest_api_max_body_bytes: int = _flag(
        128 << 20, "The largest REST request. Not a TF Serving flag."
    )

    @property
    def url_host(self) -> str:
        return f"[{self.host.strip('[]')}]" if ":" in self.host else self.host


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `finalizer serve --help`.")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in ("true", "1")


def flags_help() -> list[tuple[str, str]]:
    """Each flag with its default, and what it does."""
    return [
        (f"--{field.name}={str(field.default).lower() or '...'}", field.metadata["help"])
        for field in dataclasses.fields(Flags)
    ]


def parse_flags(arguments: Sequence[str]) -> Flags:
    """Takes `--flag=value` and `--flag value`, and a bare `--flag` for true. The last one wins."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for field in dataclasses.fields(Flags):
        kind: dict[str, Any] = {"type": type(field.default)}
        if isinstance(field.default, bool):
            kind = {"type": _boolean, "nargs": "?", "const": True}
        names = dict.fromkeys([f"--{field.name}", f"--{field.name.replace('_', '-')}"])
        parser.add_argument(*names, default=field.default, **kind)
    # We lack batching. Its flag is accepted where it turns it off.
    parser.add_argument("--enable_batching", type=_boolean, nargs="?", const=True, default=False)
    known, unknown = parser.parse_known_args(arguments)
    values = vars(known)
    unknown += ["--enable_batching"] if values.pop("enable_batching") else []
    if unknown:
        _refuse(unknown[0].partition("=")[0])
    for name, value in values.items():
        if isinstance(value, int | float) and not 0 <= value <= _LARGEST.get(name, 2**53 - 1):
            raise InputError(f"--{name}={value} is out of range.")
    flags = Flags(**values)
    if not flags.model_base_path and not flags.model_config_file:
        raise InputError("Say what to serve, with --model_base_path or --model_config_file.")
    if flags.rest_api_port == flags.port != 0:
        raise InputError(f"gRPC and REST cannot share port {flags.port}. Change --rest_api_port.")
    return flags


def _refuse(flag: str) -> NoReturn:
    for word, feature in _NOT_IMPLEMENTED.items():
        if word in flag:
            raise InputError(
                f"{feature} is not implemented in the embedded server. "
                f"Drop {flag}, or use TF Serving."
            )
    raise InputError(f"The embedded server has no flag {flag}. See `finalizer serve --help`.")
