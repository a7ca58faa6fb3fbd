"""A Predict request as a curl command for a POSIX shell."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping

from tensorflow_serving.apis import model_pb2

from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array
from finalizer.serving.protocol.messages import with_defaults
from finalizer.serving.rest.routes import base_url, model_path
from finalizer.serving.rest.tensors import in_few_digits, predict_body

_LONGEST_ARGUMENT = 2000  # The kernel limits an argument's length, but not the standard input's.


def predict_url(address: str, model_name: str) -> str:
    return f"{base_url(address)}{model_path(model_pb2.ModelSpec(name=model_name))}:predict"


def curl_command(url: str, signature: Signature, inputs: Mapping[str, Array]) -> str:
    arrays = {key: in_few_digits(each) for key, each in with_defaults(signature, inputs).items()}
    body, command = json.dumps(predict_body(signature, arrays)), f"curl -sS {shlex.quote(url)} -d"
    if len(body) > _LONGEST_ARGUMENT:
        return f"{command} @- <<'JSON'\n{body}\nJSON"
    return f"{command} {shlex.quote(body)}"
