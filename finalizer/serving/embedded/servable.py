"""One loaded version: answers Predict, Classify and Regress, and fails as TF Serving would."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import classification_pb2, inference_pb2, predict_pb2, regression_pb2

from finalizer.base.errors import InputError, RequestError
from finalizer.runtime.effects import PYTHON_OPS, needs_xla
from finalizer.runtime.meta_graph import (
    INIT_SIGNATURE,
    INPUT_CHECK,
    Signature,
    all_nodes,
    reachable_nodes,
)
from finalizer.runtime.session import Array, Arrays, SessionModel, error_text
from finalizer.serving.embedded.flags import Flags
from finalizer.serving.protocol.codec import decode, encode
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE, input_faults
from finalizer.serving.protocol.warmup import read_warmup
from finalizer.storage.saved_model import open_saved_model

PREDICT, CLASSIFY, REGRESS = (
    f"tensorflow/serving/{method}" for method in ("predict", "classify", "regress")
)
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def invalid(message: str) -> RequestError:
    return RequestError(message, code="INVALID_ARGUMENT")


def load_servable(folder: str, flags: Flags, session_config: Any = None) -> Servable:
    """Loads and warms a version. Unlike TF Serving, it refuses one whose files are incomplete."""
    try:
        model = open_saved_model(folder, flags.saved_model_tags)
    except InputError as error:
        is_file = tf.io.gfile.exists(folder) and not tf.io.gfile.isdir(folder)
        code = "FAILED_PRECONDITION" if is_file else "DATA_LOSS" if error.__cause__ else "NOT_FOUND"
        raise RequestError(str(error), code=code) from error
    for node in model.meta_graph.graph_def.node:
        if node.op in ("PyFunc", "PyFuncStateless"):
            raise invalid(f"{node.name} is a {node.op}, and a server cannot run Python.")
    try:
        servable = Servable(model.load(session_config), flags)
    except InputError as error:
        code = _CODE_NAMES.get(getattr(error.__cause__, "error_code", None), "INVALID_ARGUMENT")
        raise RequestError(str(error), code=code) from error
    try:
        if flags.enable_model_warmup:
            for record in read_warmup(model.folder):
                for _ in range(flags.num_request_iterations_for_warmup):
                    servable.replay(record)
    except RequestError as error:
        servable.close()
        raise RequestError(f"The warmup failed. {error}", code=error.code) from error
    return servable


class Servable:
    def __init__(self, session: SessionModel, flags: Flags) -> None:
        self.session, self._flags = session, flags
        self._refusals: dict[str, tuple[str, str]] = {}
        graph_def = session.meta_graph.graph_def
        if any(map(self._refusal, all_nodes(graph_def))):
            for name, signature in session.signatures.items():
                for refusal in map(self._refusal, reachable_nodes(graph_def, signature)):
                    if refusal:
                        self._refusals[name] = refusal

    def _refusal(self, node: Any) -> tuple[str, str] | None:
        """What this process could run, but TF Serving could not."""
        if node.op in PYTHON_OPS:
            return "INVALID_ARGUMENT", f"{node.name} is a {node.op}: a server cannot run Python."
        if needs_xla(node) and not self._flags.xla_cpu_compilation_enabled:
            return "INTERNAL", "XLA compilation is disabled. Use --xla_cpu_compilation_enabled."
        return None

    def close(self) -> None:
        self.session.close()
        del self.session  # The weights go with the last reference, not with close().

    def predict(self, request: Any, timeout: float | None = None) -> Any:
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if name == INIT_SIGNATURE and name in self.session.meta_graph.signature_def:
            raise RequestError(f"{name} has no output to fetch.", code="OUT_OF_RANGE")
        signature = self._signature(name, "FAILED_PRECONDITION", (PREDICT, CLASSIFY, REGRESS))
        inputs = {}
        for key, tensor in request.inputs.items():
            try:
                inputs[key] = decode(tensor)
            except InputError as error:
                raise invalid(f"Cannot parse the input {key!r}. {error}") from error
        if faults := input_faults(signature, request.inputs):
            raise invalid(" ".join(faults))
        wanted = list(request.output_filter) or list(signature.definition.outputs)
        for key in request.output_filter:
            if key not in signature.definition.outputs:
                raise invalid(f"There is no output {key!r}: there are {list(signature.outputs)}.")
            if wanted.count(key) > 1:
                raise invalid(f"The output {key!r} is in output_filter twice.")
        response = predict_pb2.PredictResponse(model_spec={"signature_name": name})
        raw = self._flags.enable_serialization_as_tensor_content
        for key, value in self._run(signature, inputs, wanted, timeout).items():
            if (dtype := signature.outputs[key].dtype).is_quantized:
                value = value.view(dtype.as_numpy_dtype)
            encode(value, into=response.outputs[key], typed=not raw, pack_strings=raw)
        return response

    def classify(self, request: Any, timeout: float | None = None) -> Any:
        signature = self._example_signature(request.model_spec, CLASSIFY)
        keys = [key for key in ("classes", "scores") if key in signature.outputs]
        if not keys or len(signature.outputs) > 2:
            present = list(signature.outputs)
            raise invalid(f"Classify needs the outputs classes, scores or both, not {present}.")
        examples = _serialized_examples(request.input)
        outputs = self._run(signature, {"inputs": examples}, keys, timeout)
        for key, value in outputs.items():
            dtype = tf.string if key == "classes" else tf.float32
            if (
                value.ndim != 2
                or len(value) != len(examples)
                or value.dtype != dtype.as_numpy_dtype
            ):
                raise invalid(
                    f"{key} must be {dtype.name} of shape [{len(examples)}, classes], "
                    f"not {signature.outputs[key].dtype.name} of shape {list(value.shape)}."
                )
        shape = outputs[keys[0]].shape
        if outputs[keys[-1]].shape != shape:
            raise invalid("classes and scores must have the same shape.")
        response = classification_pb2.ClassificationResponse()
        response.model_spec.signature_name = signature.name
        labels = outputs.get("classes", np.full(shape, b"", object)).tolist()
        scores = outputs.get("scores", np.zeros(shape)).tolist()
        for row in zip(labels, scores, strict=True):
            classes = response.result.classifications.add().classes
            for label, score in zip(*row, strict=True):
                classes.add(label=label, score=score)
        return response

    def regress(self, request: Any, timeout: float | None = None) -> Any:
        signature = self._example_signature(request.model_spec, REGRESS)
        if (keys := list(signature.outputs)) != ["outputs"]:
            raise invalid(f"Regress needs exactly one output, named outputs, not {keys}.")
        examples = _serialized_examples(request.input)
        values = self._run(signature, {"inputs": examples}, keys, timeout)["outputs"]
        count = len(examples)
        if values.shape not in ((count,), (count, 1)) or values.dtype != np.float32:
            raise invalid(
                f"outputs must be float32 of shape [{count}] or [{count}, 1], "
                f"not {values.dtype} of shape {list(values.shape)}."
            )
        return regression_pb2.RegressionResponse(
            model_spec={"signature_name": signature.name},
            result={"regressions": [{"value": value} for value in values.ravel().tolist()]},
        )

    def multi_inference(self, request: Any, timeout: float | None = None) -> Any:
        names = [task.model_spec.signature_name or DEFAULT_SIGNATURE for task in request.tasks]
        if len({task.model_spec.name for task in request.tasks}) > 1:
            raise invalid("All tasks must use one model.")
        for name, task in zip(names, request.tasks, strict=True):
            if names.count(name) > 1:
                raise invalid(f"The signature {name!r} is in two tasks.")
            self._signature(name, "INVALID_ARGUMENT", ())
            if task.method_name not in (CLASSIFY, REGRESS):
                message = f"A task cannot have the method {task.method_name!r}."
                raise RequestError(message, code="UNIMPLEMENTED")
        response = inference_pb2.MultiInferenceResponse()
        for task in request.tasks:
            single = regression_pb2.RegressionRequest(
                model_spec=task.model_spec, input=request.input
            )
            classifies = task.method_name == CLASSIFY
            answer = (self.classify if classifies else self.regress)(single, timeout)
            field = "classification_result" if classifies else "regression_result"
            response.results.add(model_spec=answer.model_spec, **{field: answer.result})
        return response

    def replay(self, record: Any) -> None:
        """Runs the request in a PredictionLog."""
        kind = record.WhichOneof("log_type")
        if kind in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
            getattr(self, kind.removesuffix("_log"))(getattr(record, kind).request)
        elif kind is not None:
            raise RequestError(f"A {kind} cannot be replayed.", code="UNIMPLEMENTED")

    def _signature(self, name: str, code: str, methods: Sequence[str]) -> Signature:
        if name not in self.session.signatures:
            raise RequestError(f"The model has no signature {name!r}.", code=code)
        signature = self.session.signatures[name]
        method = signature.definition.method_name
        if self._flags.enable_signature_method_name_check and methods and method not in methods:
            raise invalid(f"The signature {name!r} has the method {method!r}, not {methods[0]}.")
        return signature

    def _example_signature(self, spec: Any, method: str) -> Signature:
        name = spec.signature_name or DEFAULT_SIGNATURE
        signature = self._signature(name, "INVALID_ARGUMENT", (method,))
        if (keys := list(signature.inputs)) != ["inputs"]:
            raise invalid(f"{name!r} must have one input, named inputs, not {keys}. Use Predict.")
        return signature

    def _run(
        self, signature: Signature, inputs: Arrays, outputs: Sequence[str], timeout: float | None
    ) -> Arrays:
        dense_inputs = set(signature.inputs) == set(signature.definition.inputs)
        if not dense_inputs or not set(outputs) <= set(signature.outputs):
            raise invalid(f"Predict cannot carry {signature.name!r}'s sparse or ragged tensors.")
        if signature.name in self._refusals:
            code, message = self._refusals[signature.name]
            raise RequestError(message, code=code)
        try:
            return self.session.run(signature.name, inputs, outputs, timeout=timeout)
        except tf.errors.OpError as error:
            # The name of a failed input check says which input, and what is wrong with it.
            check = re.findall(rf"{INPUT_CHECK}/[\w./-]+", error.message)[-1:]
            message = " at ".join([error_text(error), *check])
            raise RequestError(message, code=_CODE_NAMES[error.error_code]) from None


def _serialized_examples(given: Any) -> Array:
    if given.WhichOneof("kind") == "example_list_with_context":
        listed = given.example_list_with_context
        context = listed.context.SerializeToString()  # Joined messages parse as one, merged.
    else:
        listed, context = given.example_list, b""
    if not listed.examples:
        raise invalid("The input is empty.")
    return np.array([context + example.SerializeToString() for example in listed.examples], object)
