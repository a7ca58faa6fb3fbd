"""Requests from files and from Python values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from finalizer.inputs.fitting import fit_requests
from finalizer.inputs.formats.detect import read_file
from finalizer.inputs.python_values import python_requests
from finalizer.inputs.raw import Slot, Target
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Arrays


def read_inputs(inputs: Any, signatures: Mapping[str, Signature]) -> dict[str, list[Arrays]]:
    """The requests in a file or in Python values, by signature name, cast to that signature.

    Requests that name no signature go to every signature that they fit.
    """
    if inputs is None:
        return {}
    targets = {name: _target(signature) for name, signature in signatures.items()}
    if isinstance(inputs, str | os.PathLike):
        return fit_requests(read_file(os.fsdecode(inputs), targets), targets)
    return fit_requests(python_requests(inputs), targets)


def _target(signature: Signature) -> Target:
    return {
        key: Slot(
            np.dtype(port.dtype.as_numpy_dtype), port.shape, key in signature.definition.defaults
        )
        for key, port in signature.inputs.items()
    }
