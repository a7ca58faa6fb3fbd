"""MLflow model folders: which model one holds, and how a finalized SavedModel becomes one.

MLflow itself is not imported. Its loaders unpickle, and run the code that a folder brings.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.runtime.meta_graph import Port, signatures_of
from finalizer.runtime.session import error_text
from finalizer.serving.protocol.messages import DEFAULT_SIGNATURE
from finalizer.storage.saved_model import SavedModel, is_keras_file, is_saved_model

_FILE, _MAX_BYTES = "MLmodel", 1 << 20
_BY_SIGNATURE = "tf1-estimator"  # The only type for which MLflow needs no Python object.
_REQUIREMENTS = "requirements.txt"
_ENVIRONMENTS = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
_PICKLES = ("custom_objects.cloudpickle", "global_custom_objects.cloudpickle")
_KEPT = ("metadata", "mlflow_version", "run_id")

_origins: ContextVar[Mapping[str, str]] = ContextVar("origins", default=MappingProxyType({}))


def is_mlflow_folder(path: str) -> bool:
    with contextlib.suppress(tf.errors.OpError):  # Whoever opens the path says what is wrong.
        return tf.io.gfile.exists(os.path.join(path, _FILE))
    return False


def model_in(folder: str) -> str:
    """The SavedModel or the Keras file that MLflow would load."""
    flavor = _flavor(_description(folder))
    if "saved_model_dir" in flavor:
        return _inside(folder, flavor["saved_model_dir"])
    data = _inside(folder, flavor.get("data", "model"))
    stem = os.path.join(data, "model") if tf.io.gfile.isdir(data) else data
    if flavor.get("save_exported_model"):
        return stem
    endings = [".h5"] if flavor.get("save_format") == "h5" else [".keras", "", ".h5"]
    for path in (stem + each for each in endings):
        if is_keras_file(path):
            if any(tf.io.gfile.exists(os.path.join(data, name)) for name in _PICKLES):
                log.warning(
                    "The custom objects in %s are pickled, so they are not loaded. Any that the "
                    "model needs must come from an imported module (--import).",
                    folder,
                )
            return path
        if is_saved_model(path):
            return path
    raise InputError(f"{stem}{endings[0]} is missing. Copy or download the whole of {folder}.")


@contextlib.contextmanager
def taken_from(saved_model: str, mlflow_folder: str) -> Iterator[None]:
    """Tells `describe_result` where a SavedModel came from."""
    token = _origins.set({**_origins.get(), saved_model: mlflow_folder})
    try:
        yield
    finally:
        _origins.reset(token)


def describe_result(source: SavedModel, result: str) -> list[str]:
    """Makes the local `result` an MLflow model too, if `source` came from one. Returns notes."""
    if (folder := _origins.get().get(source.folder)) is None:
        return []
    old, signatures = _description(folder), signatures_of(source.meta_graph)
    flavor = _flavor(old)
    names = (str(flavor.get("signature_def_key")), DEFAULT_SIGNATURE, *signatures)
    if (name := next((each for each in names if each in signatures), None)) is None:
        raise InputError(f"The model in {folder} has no signature for MLflow to call. Add one.")
    copied = _copy_environment(folder, result)
    pyfunc: dict[str, Any] = {"loader_module": "mlflow.tensorflow"}
    if environments := {kind: file for kind, file in _ENVIRONMENTS.items() if file in copied}:
        pyfunc["env"] = environments
    if isinstance(before := old["flavors"].get("python_function"), dict):
        pyfunc |= {key: before[key] for key in ("python_version",) if key in before}
    new = {key: old[key] for key in _KEPT if key in old} | {"model_uuid": uuid.uuid4().hex}
    new["flavors"] = {
        "python_function": pyfunc,
        "tensorflow": {
            "model_type": _BY_SIGNATURE,
            "saved_model_dir": ".",
            "meta_graph_tags": list(source.meta_graph.meta_info_def.tags),
            "signature_def_key": name,
        },
    }
    notes = []
    if "signature_def_key" in flavor:
        new |= {key: old[key] for key in ("signature",) if key in old}
    else:
        inputs, outputs = signatures[name].inputs, signatures[name].outputs
        if schema := _schema(inputs):
            new["signature"] = {"inputs": schema, "outputs": _schema(outputs)}
        notes.append(
            f"MLflow's predict now calls the signature {name}: it takes {', '.join(inputs)}, and "
            f"returns a dict of {', '.join(outputs)}."
        )
    if b"tensorflow" not in copied.get(_REQUIREMENTS, b"tensorflow").lower():
        notes.append(f"Add tensorflow to the result's {_REQUIREMENTS}: MLflow needs it to load it.")
    with open(os.path.join(result, _FILE), "w", encoding="utf-8") as file:
        _yaml().safe_dump(new, file)
    return notes


def _copy_environment(folder: str, result: str) -> dict[str, bytes]:
    copied = {}
    for name in (_REQUIREMENTS, "constraints.txt", *_ENVIRONMENTS.values()):
        if tf.io.gfile.exists(path := os.path.join(folder, name)):
            copied[name] = _read(path)
            with open(os.path.join(result, name), "wb") as file:
                file.write(copied[name])
    return copied


def _schema(ports: Mapping[str, Port]) -> str | None:
    """None where MLflow has no words for a tensor."""
    if not ports or any(p.shape is None or p.dtype == tf.bfloat16 for p in ports.values()):
        return None

    def spec(port: Port) -> dict[str, Any]:
        shape = [-1 if size is None else size for size in port.shape or ()]
        return {"dtype": "object" if port.dtype == tf.string else port.dtype.name, "shape": shape}

    return json.dumps(
        [{"name": key, "type": "tensor", "tensor-spec": spec(port)} for key, port in ports.items()]
    )


def _description(folder: str) -> dict[str, Any]:
    yaml, path = _yaml(), os.path.join(folder, _FILE)
    try:
        description = yaml.safe_load(_read(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not valid YAML ({cause}). Save the model again.") from None
    if not isinstance(description, dict) or not isinstance(description.get("flavors"), dict):
        raise InputError(f"{path} lists no flavors. Save the model again.")
    if not _flavor(description):
        flavors = ", ".join(map(str, description["flavors"])) or "none"
        raise InputError(
            f"{folder} is an MLflow model without a tensorflow or keras flavor: it has {flavors}. "
            "Save the model itself, with mlflow.tensorflow or mlflow.keras."
        )
    return description


def _flavor(description: Mapping[str, Any]) -> dict[str, Any]:
    found = (description["flavors"].get(name) for name in ("keras", "tensorflow"))
    return next((each for each in found if isinstance(each, dict)), {})


def _inside(folder: str, name: Any) -> str:
    relative = PurePosixPath(name.replace("\\", "/") if isinstance(name, str) else "..")
    if relative.is_absolute() or ".." in relative.parts:
        raise InputError(
            f"{os.path.join(folder, _FILE)} names a model that is not inside its folder. "
            "Save the model again."
        )
    return os.path.join(folder, *relative.parts)


def _read(path: str) -> bytes:
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except tf.errors.OpError as error:
        raise InputError(
            f"Cannot read {path}: {error_text(error)}. Copy the model again."
        ) from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB. Shorten it.")
    return content


def _yaml() -> Any:
    try:
        import yaml
    except ImportError:
        raise InputError("An MLflow model needs pip install 'tf-finalizer[mlflow]'.") from None
    return yaml
