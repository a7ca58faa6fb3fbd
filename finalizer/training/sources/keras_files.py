"""Loads a .keras or .h5 file, and refuses one that would bring code of its own.

Keras' safe mode stays on, but it has gaps: Keras 2 and early Keras 3 ignore it for .h5 files, and
import whatever module a config names. So the config is read first.
"""

from __future__ import annotations

import builtins
import json
import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import h5py
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.storage.files import temporary_folder
from finalizer.training.keras.internals import IS_KERAS_3
from finalizer.training.keras.requirements import check_backend

_MAX_CONFIG_BYTES = 64 << 20
_KERAS_PACKAGES = ("keras", "tf_keras", "keras_hub", "keras_nlp", "keras_cv", "keras_rs")
_REGISTER = (
    "Register custom layers and functions with @keras.saving.register_keras_serializable(), and "
    "import their module: --import MODULE on the command line, or `import MODULE` in Python."
)
_OR_TRUST = "If you trust the file, load it yourself and call finalizer.export_model."


def load_keras_file(path: str) -> Any:
    check_backend()
    with temporary_folder(path) as folder:
        # What loads is this copy, so a training job cannot replace the file once it is examined.
        copy = os.path.join(folder, "model")
        try:
            tf.io.gfile.copy(path, copy)
        except tf.errors.PermissionDeniedError:
            raise InputError(f"Cannot read {path}. Check its permissions.") from None
        # Keras goes by the extension, and before 2.13 it wrote HDF5 under either.
        is_hdf5 = h5py.is_hdf5(copy) and not _starts_as_zip(copy)
        os.rename(copy, copy := copy + (".h5" if is_hdf5 else ".keras"))
        config, version = _read_config(path, copy, is_hdf5)
        _refuse_code(path, config)
        try:
            return tf.keras.models.load_model(copy, compile=False, safe_mode=True)
        except Exception as error:  # Whatever Keras or a custom layer raises.
            cause = cause_of(error).replace(copy, path)
            raise InputError(f"Keras cannot load {path}: {cause}\n{_advice(version)}") from error


def _starts_as_zip(file: str) -> bool:
    """HDF5 looks for its header at several offsets, so it may find a .keras file's weights."""
    with open(file, "rb") as opened:
        return opened.read(2) == b"PK"


def _read_config(path: str, file: str, is_hdf5: bool) -> tuple[Any, str]:
    """The model's config, and the version of the Keras that saved it."""
    try:
        text, version = _from_hdf5(path, file) if is_hdf5 else _from_zip(path, file)
        if len(text) > _MAX_CONFIG_BYTES:
            raise InputError(
                f"The config in {path} is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB. "
                f"{_OR_TRUST}"
            )
        config = json.loads(text)
        return {**config, "compile_config": None}, str(version)  # Which is never loaded.
    except InputError:
        raise
    except Exception as error:  # Those of zipfile, its codecs, h5py and json.
        raise InputError(
            f"{path} is truncated, damaged or not a Keras file ({str(error)[:200]}). "
            "Save or copy it again."
        ) from error


def _from_hdf5(path: str, file: str) -> tuple[Any, Any]:
    with h5py.File(file, "r") as opened:
        if "model_config" not in opened.attrs:
            raise InputError(
                f"{path} holds weights but no model. Build the model and load them, then call "
                "model.save('model.keras') or finalizer.export_model."
            )
        version = opened.attrs.get("keras_version", "")
        text = version.decode() if isinstance(version, bytes) else version
        return opened.attrs["model_config"], text


def _from_zip(path: str, file: str) -> tuple[Any, Any]:
    with zipfile.ZipFile(file) as archive:
        if "model.weights.npz" in archive.namelist():
            raise InputError(f"Keras may unpickle the .npz weights in {path}. {_OR_TRUST}")
        with archive.open("config.json") as config, archive.open("metadata.json") as metadata:
            version = json.loads(metadata.read(1 << 20)).get("keras_version", "")
            return config.read(_MAX_CONFIG_BYTES + 1), version


def _refuse_code(path: str, config: Any) -> None:
    registered = tf.keras.utils.get_custom_objects()
    for layer, entry in _entries(config):
        kinds = [entry.get(f"{key}_type") for key in ("function", "output_shape", "mask")]
        kinds.append(entry.get("dropout_fn_type"))
        if entry.get("class_name") == "__lambda__" or "lambda" in kinds:
            raise InputError(
                f"The layer {layer!r} in {path} holds Python code, as a Lambda layer does. That "
                f"is never loaded: it could do anything. Replace it with a registered layer. "
                f"{_OR_TRUST}"
            )
        module, name = entry.get("module"), entry.get("class_name")
        if not module or not name:
            continue
        is_function = name == "function"
        name = entry.get("config") if is_function else entry.get("registered_name") or name
        if module == "builtins":  # Where Keras 2 says that its own functions are.
            is_known = is_function and not hasattr(builtins, str(name))
        else:
            is_known = str(module).partition(".")[0] in _KERAS_PACKAGES
        if not is_known and str(name) not in registered:
            raise InputError(
                f"{path} uses {name!r} from the module {module!r}, which Keras does not know. "
                f"{_REGISTER}"
            )


def _entries(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every dict in a config, after the name of the layer that it is in."""
    waiting = [("", config)]
    while waiting:
        layer, value = waiting.pop()
        if isinstance(value, dict):
            yield (layer := str(value.get("name") or layer)), value
            value = list(value.values())
        if isinstance(value, list):
            waiting += ((layer, each) for each in value if isinstance(each, dict | list))


def cause_of(error: Exception) -> str:
    """Keras wraps an error once for each layer around it, in bold, and quotes whole configs."""
    text = re.sub(r"\x1b\[\d+m", "", str(error).rpartition("Exception encountered: ")[2])
    text = re.split("Full object config|(?:Call a|A)rguments received by", text)[0]
    return " ".join(text.split())[:400].rstrip(".") + "."


def _advice(saved_by: str) -> str:
    if saved_by[:1] == ("2" if IS_KERAS_3 else "3"):
        needed = "2.15" if IS_KERAS_3 else "2.16 or newer"
        return f"Keras {saved_by} saved it, so try with TensorFlow {needed}. {_REGISTER}"
    return _REGISTER
