"""Every use of a private TensorFlow module, so that an upgrade breaks one place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.example import example_pb2, feature_pb2
from tensorflow.core.framework import (
    function_pb2,
    tensor_pb2,
    tensor_shape_pb2,
    types_pb2,
    variable_pb2,
)
from tensorflow.core.protobuf import (
    error_codes_pb2,
    meta_graph_pb2,
    saved_model_pb2,
    saver_pb2,
    trackable_object_graph_pb2,
)
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import op_def_registry
from tensorflow.python.training import checkpoint_state_pb2

__all__ = [
    "checkpoint_state_pb2",
    "error_codes_pb2",
    "example_pb2",
    "feature_pb2",
    "function_pb2",
    "meta_graph_pb2",
    "op_definition",
    "run_unchecked",
    "saved_model_pb2",
    "saver_pb2",
    "tensor_pb2",
    "tensor_shape_pb2",
    "trackable_object_graph_pb2",
    "types_pb2",
    "variable_pb2",
]


def op_definition(op_type: str) -> Any:
    """The OpDef of a registered op, or None."""
    return op_def_registry.get(op_type)


def run_unchecked(
    session: tf.compat.v1.Session,
    feeds: Mapping[tf.Tensor, Any],
    fetches: Sequence[tf.Tensor],
    options: tf.compat.v1.RunOptions | None = None,
    metadata: tf.compat.v1.RunMetadata | None = None,
) -> list[Any]:
    """Runs a session as a C++ server does: `Session.run` would cast feeds and check shapes."""
    options_buffer = options and pywrap_tf_session.TF_NewBufferFromString(
        options.SerializeToString()
    )
    metadata_buffer = None if metadata is None else pywrap_tf_session.TF_NewBuffer()
    try:
        session._extend_graph()
        values = session._call_tf_sessionrun(
            options_buffer,
            {tensor._as_tf_output(): value for tensor, value in feeds.items()},
            [tensor._as_tf_output() for tensor in fetches],
            [],
            metadata_buffer,
        )
        if metadata is not None:
            metadata.ParseFromString(pywrap_tf_session.TF_GetBuffer(metadata_buffer))
        return values
    finally:
        for buffer in (options_buffer, metadata_buffer):
            if buffer is not None:
                pywrap_tf_session.TF_DeleteBuffer(buffer)
