"""One attempt at each call, over REST.

A Predict response names no version, no dtype, and not even a single output. So each request goes
to a version by its number, and that version's signature says what came back.
"""

from __future__ import annotations

import contextlib
import os
import re
import ssl
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import urllib3
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2

from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.meta_graph import Port, signatures_of
from finalizer.runtime.session import Array, Arrays
from finalizer.serving.protocol import messages, responses
from finalizer.serving.protocol.channel import EMBEDDED_HEADER, Tls
from finalizer.serving.protocol.codec import decode
from finalizer.serving.protocol.responses import Metadata, Prediction, VersionStatus
from finalizer.serving.rest.examples import example_json
from finalizer.serving.rest.routes import base_url, code_of, model_path
from finalizer.serving.rest.tensors import from_lists, predict_body
from finalizer.serving.rest.text import dumps, loads

_IDLE_CONNECTIONS = 256
_LOOKUPS = 10  # Behind a load balancer, one replica may have a version that the next lacks.
_VERSION_IS_GONE = "Specific("  # In both servers' messages.


class RestTransport:
    """Each method takes a request message, and a deadline on the monotonic clock."""

    port_name = "REST"

    def __init__(self, address: str, tls: Tls | None) -> None:
        self._url, options = base_url(address), {}
        if address.lower().startswith("https:"):
            options = _tls_options(tls or Tls())
        elif tls:
            raise InputError(f"{address} has no TLS. Write https://, or drop the TLS options.")
        self._pool = urllib3.PoolManager(maxsize=_IDLE_CONNECTIONS, retries=False, **options)
        self._last: tuple[Any, Metadata] | None = None  # With the JSON that it was read from.

    def predict(self, request: Any, deadline: float) -> Prediction:
        spec = request.model_spec
        if spec.HasField("version"):
            known = self._last and self._last[1]
            if not known or (known.name, known.version) != (spec.name, spec.version.value):
                known = self.metadata(request, deadline)
            return self._predict(request, known, deadline)
        for _ in range(_LOOKUPS - 1):
            try:
                return self._predict(request, self.metadata(request, deadline), deadline)
            except RequestError as error:
                if error.code != "NOT_FOUND" or _VERSION_IS_GONE not in str(error):
                    raise
        return self._predict(request, self.metadata(request, deadline), deadline)

    def _predict(self, request: Any, model: Metadata, deadline: float) -> Prediction:
        """Refuses what gRPC would: JSON has no dtypes, and a server ignores unknown inputs."""
        if (name := request.model_spec.signature_name) not in model.signatures:
            raise RequestError(f"There is no signature {name!r}.", code="FAILED_PRECONDITION")
        signature = model.signatures[name]
        ports, wanted = signature.outputs, set(request.output_filter or signature.outputs)
        faults = messages.input_faults(signature, request.inputs)
        faults += [f"There is no output {k!r}: there are {list(ports)}." for k in wanted - {*ports}]
        if faults:
            raise RequestError(" ".join(faults), code="INVALID_ARGUMENT")
        inputs = {key: decode(tensor) for key, tensor in request.inputs.items()}
        body = predict_body(signature, messages.with_defaults(signature, inputs))
        spec = model_pb2.ModelSpec(name=request.model_spec.name, version={"value": model.version})
        with self._reading(f"{model_path(spec)}:predict", deadline, body) as document:
            values = document["outputs"]
            values = dict.fromkeys(ports, values) if len(ports) == 1 else values
            prediction = Prediction({k: _output(values[k], ports[k]) for k in sorted(wanted)})
        prediction.version = model.version
        return prediction

    def classify(self, request: Any, deadline: float) -> Arrays:
        with self._results("classify", request, deadline) as document:
            labels = [[label for label, _ in row] for row in document["results"]]
            scores = [[score for _, score in row] for row in document["results"]]
            classes = from_lists(labels, tf.string)
            return {"classes": classes, "scores": from_lists(scores, tf.float32)}

    def regress(self, request: Any, deadline: float) -> Array:
        with self._results("regress", request, deadline) as document:
            return from_lists(document["results"], tf.float32)

    def status(self, request: Any, deadline: float) -> list[VersionStatus]:
        with self._reading(model_path(request.model_spec), deadline) as document:
            listed = {"model_version_status": document["model_version_status"]}
            response = _parsed(listed, get_model_status_pb2.GetModelStatusResponse())
            return responses.read_status(response)

    def metadata(self, request: Any, deadline: float) -> Metadata:
        with self._reading(f"{model_path(request.model_spec)}/metadata", deadline) as document:
            if not (last := self._last) or last[0] != document:
                spec = _parsed(document["model_spec"], model_pb2.ModelSpec())
                definitions = get_model_metadata_pb2.SignatureDefMap()
                _parsed(document["metadata"]["signature_def"], definitions)
                last = document, Metadata(spec.name, spec.version.value, signatures_of(definitions))
                self._last = last
        return last[1]

    def is_embedded(self, request: Any, deadline: float) -> bool:
        name, value = EMBEDDED_HEADER
        return self._send(model_path(request.model_spec), deadline).headers.get(name) == value

    def close(self) -> None:
        self._pool.clear()

    def _results(self, action: str, request: Any, deadline: float) -> Any:
        spec, examples = request.model_spec, request.input.example_list.examples
        body = {"signature_name": spec.signature_name, "examples": [*map(example_json, examples)]}
        return self._reading(f"{model_path(spec)}:{action}", deadline, body)

    @contextlib.contextmanager
    def _reading(self, path: str, deadline: float, body: Any = None) -> Iterator[Any]:
        """Yields the answer's JSON. Whatever the block cannot find in it is the server's fault."""
        response = self._send(path, deadline, body)
        try:
            yield loads(response.data)
        except (InputError, LookupError, TypeError, ValueError, json_format.Error) as error:
            self._last = None
            cause = error if isinstance(error, InputError) else repr(error)
            raise RequestError(f"The answer to {path} is not TF Serving's. {cause}") from None

    def _send(self, path: str, deadline: float, body: Any = None) -> urllib3.BaseHTTPResponse:
        try:
            response = self._pool.request(
                "GET" if body is None else "POST",
                self._url + path,
                body=None if body is None else dumps(body),
                headers={"Content-Type": "application/json"},
                timeout=urllib3.Timeout(total=max(deadline - time.monotonic(), 1e-3)),
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            self._last = None  # The server that comes back may hold another model.
            is_late = time.monotonic() >= deadline - 1e-3
            code = "DEADLINE_EXCEEDED" if is_late else "UNAVAILABLE"
            raise RequestError(re.sub(r"^\w+\(host=.*?\): ", "", str(error)), code=code) from None
        if response.status != 200:
            raise RequestError(_refusal(response), code=code_of(response.status))
        return response


def _refusal(response: urllib3.BaseHTTPResponse) -> str:
    with contextlib.suppress(InputError, KeyError):
        return str(loads(response.data)["error"])
    text = " ".join(response.data[:200].decode(errors="replace").split())
    advice = " (Send smaller batches, or raise the server's limit.)" * (response.status == 413)
    return f"HTTP {response.status}. {text}{advice}"


def _parsed(document: Any, message: Any) -> Any:
    return json_format.ParseDict(document, message, ignore_unknown_fields=True)


def _output(value: Any, port: Port) -> Array:
    """JSON drops the sizes after an empty axis. They are the signature's, or else 0."""
    array = from_lists(value, port.dtype)
    if array.size or port.shape is None:
        return array
    return np.empty([*array.shape, *(size or 0 for size in port.shape[array.ndim :])], array.dtype)


def _tls_options(tls: Tls) -> dict[str, Any]:
    try:
        context = ssl.create_default_context(cadata=tls.roots and tls.roots.decode(errors="ignore"))
        if tls.key and tls.chain:
            with tempfile.TemporaryDirectory() as private:  # ssl reads a key only from a file.
                Path(path := os.path.join(private, "pem")).write_bytes(tls.key + b"\n" + tls.chain)
                context.load_cert_chain(path, password="")
    except (ssl.SSLError, TypeError) as error:
        raise InputError(f"Cannot use the TLS certificates or key: {error}.") from None
    return {"ssl_context": context, "server_hostname": tls.server_name}
