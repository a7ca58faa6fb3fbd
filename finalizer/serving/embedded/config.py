"""Reads and checks the config files that the flags name."""

from __future__ import annotations

import os
from typing import Any

import grpc
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from tensorflow_serving.config import model_server_config_pb2

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.serving.embedded.flags import Flags
from finalizer.storage.files import is_local


def read_text_proto(path: str, message: Any, *, secret: bool = False) -> Any:
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return text_format.Parse(file.read().decode("utf-8-sig"), message)
    except tf.errors.OpError as error:
        raise InputError(f"Cannot read {path}: {error.message}") from error
    except (text_format.ParseError, UnicodeError) as error:
        detail = "" if secret else f": {error}"  # A parse error quotes its line.
        raise InputError(f"{path} is not a valid {message.DESCRIPTOR.name}{detail}.") from None


def server_config(flags: Flags) -> Any:
    """The ModelServerConfig that the flags describe."""
    config = model_server_config_pb2.ModelServerConfig()
    if flags.model_config_file:
        return read_text_proto(flags.model_config_file, config)
    path = flags.model_base_path
    if is_local(path) and not os.path.isabs(path):
        path = os.path.abspath(path)
        log.info("Serving from %s. TF Serving would need this absolute path.", path)
    config.model_config_list.config.add(
        name=flags.model_name, base_path=path, model_platform="tensorflow"
    )
    return config


def model_configs(config: Any) -> dict[str, Any]:
    """Each ModelConfig of a ModelServerConfig by name, once all have been found valid."""
    if config.WhichOneof("config") != "model_config_list":
        raise InputError("The config must hold a model_config_list.")
    models: dict[str, Any] = {}
    for model in config.model_config_list.config:
        name, platform = model.name, model.model_platform
        if not name:
            raise InputError("Every model needs a name.")
        if name in models:
            raise InputError(f"The model {name!r} is listed twice.")
        if platform != "tensorflow" and (platform or model.model_type != 1):
            raise InputError(f'{name!r} needs model_platform: "tensorflow", not {platform!r}.')
        if is_local(model.base_path) and not os.path.isabs(model.base_path):
            raise InputError(f"{name!r} needs an absolute base_path, not {model.base_path!r}.")
        if model.HasField("logging_config"):
            raise InputError(
                "Neither the embedded server nor the official TF Serving can log requests. "
                f"Drop the logging_config of {name!r}, and log requests in the client."
            )
        models[name] = model
    return models


def session_config(flags: Flags) -> Any:
    config = tf.compat.v1.ConfigProto()
    if flags.tensorflow_session_config_file:
        read_text_proto(flags.tensorflow_session_config_file, config)
    both = flags.tensorflow_session_parallelism
    intra, inter = flags.tensorflow_intra_op_parallelism, flags.tensorflow_inter_op_parallelism
    if both and (intra or inter):
        raise InputError(
            "Give --tensorflow_session_parallelism or the intra-op and inter-op flags, not both."
        )
    if max(both, intra, inter) > 4096:
        raise InputError("A parallelism of more than 4096 threads is out of range.")
    config.intra_op_parallelism_threads = both or intra or config.intra_op_parallelism_threads
    config.inter_op_parallelism_threads = both or inter or config.inter_op_parallelism_threads
    return config


def channel_arguments(flags: Flags) -> dict[str, int | str]:
    arguments: dict[str, int | str] = {}
    for argument in filter(None, flags.grpc_channel_arguments.split(",")):
        key, equals, value = argument.partition("=")
        if not equals:
            raise InputError(f"--grpc_channel_arguments takes KEY=VALUE, not {argument!r}.")
        arguments[key] = int(value) if value.removeprefix("-").isdecimal() else value
    return arguments


def server_credentials(path: str) -> Any:
    ssl = read_text_proto(path, _empty_ssl_config(), secret=True)
    if "PRIVATE KEY-----" not in ssl.server_key or "CERTIFICATE-----" not in ssl.server_cert:
        raise InputError(f"{path} needs server_key and server_cert, as PEM text, not as paths.")
    if ssl.client_verify and not ssl.custom_ca:
        raise InputError(f"{path} sets client_verify, so it needs custom_ca.")
    return grpc.ssl_server_credentials(
        [(ssl.server_key.encode(), ssl.server_cert.encode())],
        ssl.custom_ca.encode() or None,
        ssl.client_verify,
    )


def _empty_ssl_config() -> Any:
    """tensorflow-serving-api does not ship this message."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ssl_config.proto", syntax="proto3")
    message = file.message_type.add(name="SSLConfig")
    for number, name in enumerate(("server_key", "server_cert", "custom_ca", "client_verify"), 1):
        kind = kinds.TYPE_BOOL if name == "client_verify" else kinds.TYPE_STRING
        message.field.add(name=name, number=number, type=kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SSLConfig"))()
