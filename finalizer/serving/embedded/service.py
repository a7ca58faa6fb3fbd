"""PredictionService and ModelService on grpcio."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    model_management_pb2,
    model_pb2,
    model_service_pb2_grpc,
    prediction_service_pb2_grpc,
)

from finalizer.base.cpus import schedulable_cpus
from finalizer.base.errors import InputError, RequestError
from finalizer.serving.embedded.config import channel_arguments, server_credentials
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.embedded.servable import invalid
from finalizer.serving.embedded.version_table import VersionTable
from finalizer.serving.protocol.channel import EMBEDDED_HEADER, MESSAGE_LIMITS

Reload = Callable[[Any], None]

_MAX_ERROR_BYTES = 1024
_HEALTH_SERVING = b"\x08\x01"  # HealthCheckResponse(status=SERVING)


@contextlib.contextmanager
def _status_codes(context: Any) -> Iterator[None]:
    try:
        yield
    except (RequestError, InputError) as error:
        text = str(error).encode(errors="replace")
        suffix = "...TRUNCATED" if len(text) > _MAX_ERROR_BYTES else ""
        code = error.code if isinstance(error, RequestError) else "INVALID_ARGUMENT"
        context.abort(
            grpc.StatusCode[code], text[:_MAX_ERROR_BYTES].decode(errors="ignore") + suffix
        )


def _time_left(context: Any) -> float | None:
    seconds = context.time_remaining()
    return seconds if seconds is not None and seconds < 1e8 else None


def _name_version(response_spec: Any, request_spec: Any, number: int) -> None:
    response_spec.name = request_spec.name
    response_spec.version.value = number


class _PredictionService(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, versions: VersionTable) -> None:
        self._versions = versions

    def _answer(self, method: str, request: Any, context: Any) -> Any:
        with _status_codes(context), self._versions.lease(request.model_spec) as (number, servable):
            response = getattr(servable, method)(request, _time_left(context))
        _name_version(response.model_spec, request.model_spec, number)
        return response

    def Predict(self, request: Any, context: Any) -> Any:
        return self._answer("predict", request, context)

    def Classify(self, request: Any, context: Any) -> Any:
        return self._answer("classify", request, context)

    def Regress(self, request: Any, context: Any) -> Any:
        return self._answer("regress", request, context)

    def MultiInference(self, request: Any, context: Any) -> Any:
        spec = request.tasks[0].model_spec if request.tasks else model_pb2.ModelSpec()
        with _status_codes(context), self._versions.lease(spec) as (number, servable):
            response = servable.multi_inference(request, _time_left(context))
        for result in response.results:
            _name_version(result.model_spec, spec, number)
        return response

    def GetModelMetadata(self, request: Any, context: Any) -> Any:
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        with _status_codes(context):
            if set(fields := list(request.metadata_field)) != {"signature_def"}:
                raise invalid(f"metadata_field must be ['signature_def'], not {fields}.")
            with self._versions.lease(request.model_spec) as (number, servable):
                definitions = servable.session.meta_graph.signature_def
                signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=definitions)
        response.metadata["signature_def"].Pack(signatures)
        _name_version(response.model_spec, request.model_spec, number)
        return response


class _ModelService(model_service_pb2_grpc.ModelServiceServicer):
    def __init__(self, versions: VersionTable, reload: Reload | None) -> None:
        self._versions, self._reload = versions, reload

    def GetModelStatus(self, request: Any, context: Any) -> Any:
        context.set_trailing_metadata([EMBEDDED_HEADER])
        with _status_codes(context):
            if not request.HasField("model_spec"):
                raise invalid("The ModelSpec is missing.")
            return self._versions.status(request.model_spec)

    def HandleReloadConfigRequest(self, request: Any, context: Any) -> Any:
        with _status_codes(context):
            if self._reload is None:
                raise RequestError("This server holds one fixed model.", code="UNIMPLEMENTED")
            self._reload(request.config)
        response = model_management_pb2.ReloadConfigResponse()
        response.status.SetInParent()
        return response


@contextlib.contextmanager
def listening(versions: VersionTable, flags: Flags, reload: Reload | None = None) -> Iterator[str]:
    """Serves until the block ends, and yields the address."""
    # With port sharing, a second server on this port would silently take half of the requests.
    options = {**dict(MESSAGE_LIMITS), "grpc.so_reuseport": 0, **channel_arguments(flags)}
    threads = flags.grpc_max_threads or 4 * schedulable_cpus()
    with ThreadPoolExecutor(threads, thread_name_prefix="finalizer-serve") as pool:
        server = grpc.server(pool, options=list(options.items()))
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(
            _PredictionService(versions), server
        )
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(
            _ModelService(versions, reload), server
        )
        if flags.enable_grpc_healthcheck_service:
            check = {"Check": grpc.unary_unary_rpc_method_handler(lambda *_: _HEALTH_SERVING)}
            health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", check)
            server.add_generic_rpc_handlers([health])
        address = _bind(server, flags)
        server.start()
        try:
            yield address
        finally:
            server.stop(None).wait()


def _bind(server: Any, flags: Flags) -> str:
    credentials = server_credentials(flags.ssl_config_file) if flags.ssl_config_file else None

    def bind(address: str) -> int:
        try:
            if credentials is None:
                return server.add_insecure_port(address)
            return server.add_secure_port(address, credentials)
        except RuntimeError as error:
            cause = "it is in use or is not this machine's"
            cause += ", or the TLS key does not fit its certificate" if credentials else ""
            raise InputError(f"Cannot listen on {address}: {cause}. Try another --port.") from error

    if flags.grpc_socket_path:
        bind(address := f"unix:{flags.grpc_socket_path}")
        if not flags.port:
            return address
    return f"{flags.url_host}:{bind(f'{flags.url_host}:{flags.port}')}"
