"""One attempt at each call, over gRPC."""

from __future__ import annotations

import time
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from finalizer.base.errors import RequestError
from finalizer.runtime.session import Array, Arrays
from finalizer.serving.protocol import responses
from finalizer.serving.protocol.channel import EMBEDDED_HEADER, Tls, open_channel
from finalizer.serving.protocol.responses import Metadata, Prediction, VersionStatus


class GrpcTransport:
    """Each method takes a request message, and a deadline on the monotonic clock."""

    port_name = "gRPC"

    def __init__(self, address: str, tls: Tls | None) -> None:
        self._channel = open_channel(address, tls)
        self._prediction = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._models = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def predict(self, request: Any, deadline: float) -> Prediction:
        return responses.read_prediction(_call(self._prediction.Predict, request, deadline)[0])

    def classify(self, request: Any, deadline: float) -> Arrays:
        return responses.read_classes(_call(self._prediction.Classify, request, deadline)[0])

    def regress(self, request: Any, deadline: float) -> Array:
        return responses.read_values(_call(self._prediction.Regress, request, deadline)[0])

    def status(self, request: Any, deadline: float) -> list[VersionStatus]:
        return responses.read_status(_call(self._models.GetModelStatus, request, deadline)[0])

    def metadata(self, request: Any, deadline: float) -> Metadata:
        response, _ = _call(self._prediction.GetModelMetadata, request, deadline)
        return responses.read_metadata(response)

    def is_embedded(self, request: Any, deadline: float) -> bool:
        _, call = _call(self._models.GetModelStatus, request, deadline)
        return EMBEDDED_HEADER in [tuple(pair) for pair in call.trailing_metadata() or ()]

    def close(self) -> None:
        self._channel.close()


def _call(method: Any, request: Any, deadline: float) -> tuple[Any, Any]:
    try:
        return method.with_call(request, timeout=max(deadline - time.monotonic(), 1e-3))
    except grpc.RpcError as error:
        raise RequestError(error.details(), code=error.code().name) from None
