"""A gRPC and REST client for TF Serving that takes and returns NumPy arrays."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    regression_pb2,
)

from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array, Arrays
from finalizer.serving.protocol import messages
from finalizer.serving.protocol.channel import Pem, Tls
from finalizer.serving.protocol.codec import MAX_MESSAGE_BYTES
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE
from finalizer.serving.protocol.responses import Metadata, Prediction, VersionStatus
from finalizer.serving.rest.routes import is_rest
from finalizer.serving.transports.over_grpc import GrpcTransport
from finalizer.serving.transports.over_rest import RestTransport

Result = TypeVar("Result")

_NOT_READY_YET = ("UNAVAILABLE", "NOT_FOUND", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED")


class Client:
    """Calls one model on one server. Safe to share between threads.

    Args:
        address: HOST:PORT or unix:PATH for gRPC, or http://HOST:PORT or https://... for REST.
        model_name: The name that the server knows the model by.
        version, label: Either pins a version. By default the newest answers.
        timeout: Seconds for one call, its retries included.
        retries: How often to repeat a call that ends in UNAVAILABLE.
        tls: Use TLS with the default roots. The next arguments imply it.
        root_certificates: The roots to trust, as a PEM file or bytes.
        private_key, certificate_chain: The client's identity for mutual TLS, in the same form.
        server_name: The name expected in the server's certificate. By default the host.

    Raises:
        InputError: An argument cannot be used.
    """

    def __init__(
        self,
        address: str,
        model_name: str,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float = 30.0,
        retries: int = 3,
        tls: bool = False,
        root_certificates: Pem = None,
        private_key: Pem = None,
        certificate_chain: Pem = None,
        server_name: str | None = None,
    ) -> None:
        if not isinstance(model_name, str) or not model_name:
            raise InputError("Give the name that the server knows the model by.")
        if version is not None and label is not None:
            raise InputError("Give a version or a label, not both.")
        if version is not None and not (
            isinstance(version, int | np.integer) and -(2**63) <= version < 2**63
        ):
            raise InputError(f"The version must be a 64-bit integer, not {version!r}.")
        if not isinstance(retries, int) or retries < 0:
            raise InputError(f"retries must be 0 or more, not {retries!r}.")
        self.address, self.model_name = address, model_name
        self.version, self.label = version, label
        self.timeout, self.retries = _seconds(timeout), retries
        pems = (root_certificates, private_key, certificate_chain)
        secure = tls or server_name or any(pem is not None for pem in pems)
        transport = RestTransport if is_rest(address) else GrpcTransport
        self._transport = transport(address, Tls.read(*pems, server_name) if secure else None)
        self._signatures: dict[str, Signature] = {}
        self._closed = False

    def predict(
        self,
        inputs: Mapping[str, Any],
        signature: str = DEFAULT_SIGNATURE,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """Runs a signature.

        Args:
            inputs: Values by input name. Arrays are sent as they are. Lists and plain values take
                the signature's dtype.
            signature: The signature's name.
            outputs: The names of the outputs to fetch. By default all.
            timeout: Seconds for this call, in place of the client's.

        Returns:
            A dict of arrays by output name, whose `.version` is the version that answered.

        Raises:
            InputError: A value cannot be sent.
            RequestError: The call failed.
        """
        if not isinstance(inputs, Mapping):
            raise InputError("Give the inputs as a dict by name, such as {'x': array}.")
        deadline, signature = self._deadline(timeout), signature or DEFAULT_SIGNATURE
        request = messages.predict_request(signature, self._arrays(inputs, signature, deadline))
        request.output_filter.extend([outputs] if isinstance(outputs, str) else outputs or ())
        # Measuring a message costs as much as serializing it, so only a huge one is measured.
        if sum(getattr(value, "nbytes", 0) for value in inputs.values()) > MAX_MESSAGE_BYTES:
            raise InputError("The inputs are more than gRPC's 2 GiB. Send smaller batches.")
        try:
            return self._call(self._transport.predict, request, deadline)
        except RequestError as error:
            if faults := self._explain(error, request, deadline):
                raise RequestError(" ".join([*faults, str(error)]), code=error.code) from None
            raise

    def classify(
        self,
        examples: Iterable[Any],
        signature: str = DEFAULT_SIGNATURE,
        *,
        timeout: float | None = None,
    ) -> Arrays:
        """Runs a classification signature.

        Args:
            examples: `tf.train.Example` messages, serialized or not.
            signature: The signature's name.
            timeout: Seconds for this call, in place of the client's.

        Returns:
            `classes` and `scores`, a row for each example. What a model lacks is b"" or 0.

        Raises:
            InputError: A value cannot be sent.
            RequestError: The call failed.
        """
        request = classification_pb2.ClassificationRequest(model_spec={"signature_name": signature})
        messages.add_examples(request, examples)
        return self._call(self._transport.classify, request, self._deadline(timeout))

    def regress(
        self,
        examples: Iterable[Any],
        signature: str = DEFAULT_SIGNATURE,
        *,
        timeout: float | None = None,
    ) -> Array:
        """Runs a regression signature.

        Args:
            examples: `tf.train.Example` messages, serialized or not.
            signature: The signature's name.
            timeout: Seconds for this call, in place of the client's.

        Returns:
            One value for each example.

        Raises:
            InputError: A value cannot be sent.
            RequestError: The call failed.
        """
        request = regression_pb2.RegressionRequest(model_spec={"signature_name": signature})
        messages.add_examples(request, examples)
        return self._call(self._transport.regress, request, self._deadline(timeout))

    def status(self) -> list[VersionStatus]:
        """Asks which versions the server has. Servers ignore a label here.

        Returns:
            The pinned version, or else every version, newest first.

        Raises:
            RequestError: The call failed.
        """
        return self._status(self._deadline(None))

    def metadata(self) -> Metadata:
        """Asks about the version that would answer.

        Returns:
            Its `name`, `version` and `signatures`.

        Raises:
            RequestError: The call failed.
        """
        return self._metadata(self._deadline(None))

    def signatures(self) -> dict[str, Signature]:
        """Asks for the signatures of the version that would answer.

        Returns:
            Each by name, with `inputs` and `outputs` that have a `dtype` and a `shape`.

        Raises:
            RequestError: The call failed.
        """
        return self.metadata().signatures

    def is_embedded(self) -> bool:
        """Asks what kind of server this is.

        Returns:
            True for finalizer's embedded server, which is not TF Serving.

        Raises:
            RequestError: The call failed.
        """
        request = get_model_status_pb2.GetModelStatusRequest()
        return self._call(self._transport.is_embedded, request, self._deadline(None))

    def wait_until_ready(self, timeout: float = 60.0) -> None:
        """Waits until the version can answer.

        Args:
            timeout: How many seconds to wait.

        Raises:
            RequestError: The time is up or, at once, the load has failed for good.
        """
        deadline, cause = self._deadline(timeout), None
        while time.monotonic() < deadline:
            try:
                self._metadata(deadline)
            except RequestError as error:
                if error.code not in _NOT_READY_YET:
                    raise
                if cause is None or error.code != "DEADLINE_EXCEEDED":
                    cause = error
                if error.code == "NOT_FOUND":
                    self._raise_failed_load(deadline)
                time.sleep(0.05)
            else:
                return
        message = f"{self.model_name!r} was not ready within {timeout:g} s. {cause or ''}"
        raise RequestError(message.strip(), code="DEADLINE_EXCEEDED")

    def close(self) -> None:
        """Closes the connection, as leaving a `with` block does."""
        self._closed = True
        self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else _seconds(timeout))

    def _call(self, method: Callable[..., Result], request: Any, deadline: float) -> Result:
        if self._closed:
            raise InputError("This client is closed. Make a new one.")
        request.model_spec.name = self.model_name
        if self.version is not None:
            request.model_spec.version.value = self.version
        elif self.label is not None:
            request.model_spec.version_label = self.label
        attempt = 0
        while True:
            try:
                return method(request, deadline)
            except RequestError as error:
                code, pause = error.code, min(0.1 * 2 ** min(attempt, 5), 2.0)
                in_time = time.monotonic() + pause < deadline
                if code != "UNAVAILABLE" or attempt == self.retries or not in_time:
                    raise RequestError(self._describe(code, str(error)), code=code) from None
            time.sleep(pause)
            attempt += 1

    def _describe(self, code: str, details: str) -> str:
        port = f"its {self._transport.port_name} port"
        advice = {
            "UNAVAILABLE": f" (Is the server running, is this {port}, and does TLS match?)",
            "DEADLINE_EXCEEDED": " (Raise the timeout, or send less.)",
        }
        return f"{code} from {self.address}: {details}{advice.get(code, '')}"

    def _status(self, deadline: float) -> list[VersionStatus]:
        request = get_model_status_pb2.GetModelStatusRequest()
        return self._call(self._transport.status, request, deadline)

    def _metadata(self, deadline: float) -> Metadata:
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        metadata = self._call(self._transport.metadata, request, deadline)
        self._signatures = metadata.signatures
        return metadata

    def _raise_failed_load(self, deadline: float) -> None:
        try:
            versions = self._status(deadline)
        except RequestError:
            return
        if versions and versions[0].error_code != "OK" and {v.state for v in versions} == {"END"}:
            raise RequestError(
                f"Version {versions[0].version} of {self.model_name!r} failed to load: "
                f"{versions[0].error}",
                code=versions[0].error_code,
            ) from None

    def _arrays(self, inputs: Mapping[str, Any], signature: str, deadline: float) -> dict[str, Any]:
        plain = [name for name, value in inputs.items() if not hasattr(value, "__array__")]
        if plain and signature not in self._signatures:
            self._metadata(deadline)
        known = self._signatures.get(signature)
        ports = known.inputs if known else {}
        cast = {key: messages.cast_python_value(key, inputs[key], ports.get(key)) for key in plain}
        return {**inputs, **cast}

    def _explain(self, error: RequestError, request: Any, deadline: float) -> list[str]:
        """TF Serving's own messages name an argument's index or a kernel, not the input."""
        if error.code not in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"):
            return []
        try:
            signatures = self._metadata(deadline).signatures
        except RequestError:
            return []
        if (name := request.model_spec.signature_name) not in signatures:
            faults = [f"The model's signatures are {list(signatures)}."]
        else:
            faults = messages.input_faults(signatures[name], request.inputs)
            faults += messages.shape_faults(signatures[name], request.inputs)
        return [fault for fault in faults if fault not in str(error)]


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    return min(timeout, 1e8)  # gRPC's clock overflows on a larger one.
