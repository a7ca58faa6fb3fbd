"""The requests that a measurement runs on: the user's, or those that the check would make.

Each function returns them by signature, for `names` or else for all that any request fits.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

from finalizer.base.errors import InputError
from finalizer.check.reference.probing import SignatureProbe
from finalizer.check.reference.recording import record
from finalizer.inputs.read import read_inputs
from finalizer.runtime.meta_graph import Signature, signatures_of
from finalizer.runtime.session import Arrays
from finalizer.storage.saved_model import SavedModel

Requests = dict[str, list[Arrays]]


def given_requests(
    signatures: Mapping[str, Signature], inputs: Any, names: Collection[str]
) -> Requests:
    _check_names(signatures, names)
    found = {name: each for name, each in read_inputs(inputs, signatures).items() if each}
    if missing := [name for name in names if name not in found]:
        raise InputError(
            f"No given request fits {missing[0]!r}: they are for {', '.join(found)}. "
            "Give other inputs, or choose another --signature."
        )
    return {name: found[name] for name in names or found}


def generated_requests(model: SavedModel, names: Collection[str]) -> Requests:
    _check_names(signatures_of(model.meta_graph), names)
    probes = _probes(model, names)
    found = _requests_of(probes)
    if not found or len(found) < len(set(names)):
        causes = [f"{name}: {probe.skipped}" for name, probe in probes.items() if name not in found]
        fix = "Give real requests with --inputs FILE (inputs=)."
        raise InputError("\n".join([f"No request could be made for {model.folder}.", *causes, fix]))
    return found


def requests_for_any(model: SavedModel, names: Collection[str]) -> Requests:
    """Generated ones, for those of `names` that accept any."""
    return _requests_of(_probes(model, names))


def _probes(model: SavedModel, names: Collection[str]) -> Mapping[str, SignatureProbe]:
    signatures = signatures_of(model.meta_graph)
    if unwanted := signatures.keys() - (names or signatures):
        model = SavedModel(model.folder, copy.deepcopy(model.meta_graph))
        for name in unwanted:
            del model.meta_graph.signature_def[name]
    return record(model, {}).probes


def _requests_of(probes: Mapping[str, SignatureProbe]) -> Requests:
    return {name: list(probe.requests) for name, probe in probes.items() if probe.requests}


def _check_names(signatures: Collection[str], names: Collection[str]) -> None:
    if unknown := [name for name in names if name not in signatures]:
        raise InputError(
            f"There is no signature {unknown[0]!r}. The signatures are: {', '.join(signatures)}."
        )
