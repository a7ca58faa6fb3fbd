"""The variables of a checkpoint or a graph, under the names that people know them by."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.runtime.protos import trackable_object_graph_pb2
from finalizer.runtime.session import variables_prefix
from finalizer.storage.checkpoint_state import CACHED_KEYS, latest_checkpoint, resolve_checkpoint
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.files import PathLike, as_path
from finalizer.storage.saved_model import is_saved_model
from finalizer.storage.versioning.versions import list_models

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_AVERAGE = "/ExponentialMovingAverage"
_COUNTERS = ("global_step", "save_counter")
# A name-based checkpoint does not say which tensors are slots. Optimizers name them like this.
_OPTIMIZER_SEGMENT = re.compile(
    r"(Adam|AdamW|AdamWeightDecay|LazyAdam|Adamax|AdaMax|Nadam|Adagrad|AdagradDA|ProximalAdagrad"
    r"|Adadelta|Adafactor|Ftrl|Momentum|RMSProp|RMSprop|SGD|LAMB|Lion|adam_m|adam_v"
    r"|beta[12]_power|\.OPTIMIZER_SLOT)(Optimizer)?(_\d+)?"
)


@dataclass(frozen=True)
class Entry:
    """One whole variable.

    `key` identifies it. In an object-based checkpoint, `name` is the variable's own name, which
    may not be unique, and `path` is its chain of attributes. Elsewhere all three are equal.
    """

    key: str
    name: str
    path: str
    shape: tuple[int, ...]
    dtype: tf.DType
    is_optimizer_state: bool
    is_counter: bool

    def is_called(self, name: str) -> bool:
        return name in (self.name, self.path, self.key)


def names_optimizer_state(name: str) -> bool:
    return any(_OPTIMIZER_SEGMENT.fullmatch(segment) for segment in name.split("/"))


def closest_names(name: str, known: Iterable[str]) -> str:
    """A sentence that lists the variables and scopes most like `name`."""
    candidates: set[str] = set()
    for each in known:
        segments = each.split("/")
        candidates.update("/".join(segments[: end + 1]) for end in range(len(segments)))
    closest = difflib.get_close_matches(name, sorted(candidates), n=3, cutoff=0)
    return f"Closest names: {', '.join(closest)}." if closest else "It has no variables."


@dataclass
class ScopeView:
    """What lies in a scope under one way of naming, by the rest of the name."""

    members: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    left_out: list[Entry] = field(default_factory=list)


def scope_views(entries: Sequence[Entry], scope: str, include_optimizer: bool) -> list[ScopeView]:
    """The variables that lie in a scope, by their names, attribute paths or checkpoint keys."""
    with_optimizer = include_optimizer or names_optimizer_state(scope)
    views: list[ScopeView] = []
    for naming in ("name", "path", "key"):
        view = ScopeView()
        for entry in entries:
            rest = _below(getattr(entry, naming), scope)
            if rest is None or (naming == "key" and rest):
                continue
            if rest and (entry.is_counter or (entry.is_optimizer_state and not with_optimizer)):
                view.left_out.append(entry)
            else:
                view.members[rest].append(entry)
        if view.members and all(view.members != other.members for other in views):
            views.append(view)
    return views


def _below(name: str, scope: str) -> str | None:
    """The rest of `name`, if `scope` is a run of whole segments at its start."""
    if name == scope:
        return ""
    if not scope:
        return name
    return name[len(scope) + 1 :] if name.startswith(f"{scope}/") else None


def why_no_match(owner: str, entries: Sequence[Entry], scope: str) -> str:
    names = [name for entry in entries for name in (entry.name, entry.path)]
    if any(_below(name, scope) is not None for name in names):
        return (
            f"{owner} has only optimizer state or a step counter in {scope!r}. Name a variable in "
            "full, or pass include_optimizer=True (--include-optimizer)."
        )
    weights = [entry for entry in entries if not entry.is_optimizer_state]
    names = [name for entry in weights for name in (entry.name, entry.path)]
    return f"{owner} has no variable or scope {scope!r}. {closest_names(scope, names)}"


def averaged_variables(entries: Sequence[Entry]) -> dict[str, str]:
    """For the key of each moving average, the key of the variable that it follows."""
    by_name = {entry.name: entry for entry in entries}
    found = {}
    for entry in entries:
        if not entry.name.endswith(_AVERAGE):
            continue
        # The scope that was open when the average was made comes before the variable's name.
        segments = entry.name.removesuffix(_AVERAGE).split("/")
        for start in range(len(segments)):
            variable = by_name.get("/".join(segments[start:]))
            if variable and (variable.shape, variable.dtype) == (entry.shape, entry.dtype):
                found[entry.key] = variable.key
                break
    return found


def open_source(path: PathLike) -> CheckpointReader:
    """Opens a prefix, a model folder's latest checkpoint, or the weights of a SavedModel."""
    given = as_path(path)
    if tf.io.gfile.isdir(given) and latest_checkpoint(given) is None:
        if is_saved_model(given):
            return CheckpointReader(variables_prefix(given))
        if models := list_models(given):
            raise InputError(
                f"{given} is a folder of versions. Pass one of them; the newest is {models[-1][1]}"
            )
    return CheckpointReader(resolve_checkpoint(given))


def entries_of(reader: CheckpointReader) -> list[Entry]:
    """The variables of a checkpoint, without its bookkeeping and its iterators' state."""
    names, of_optimizers = _read_object_graph(reader)
    entries = []
    for key, dtype in sorted(reader.dtypes.items()):
        if key in (_OBJECT_GRAPH, CACHED_KEYS) or dtype == tf.variant:
            continue
        path = key.removesuffix(_VALUE_SUFFIX)
        name = names.get(key) or path
        entries.append(
            Entry(
                key,
                name,
                path,
                reader.shapes[key],
                dtype,
                is_optimizer_state=key in of_optimizers or names_optimizer_state(f"{name}/{path}"),
                is_counter=any(each.rpartition("/")[2] in _COUNTERS for each in (name, path)),
            )
        )
    return entries


def _read_object_graph(reader: CheckpointReader) -> tuple[dict[str, str], set[str]]:
    """Each key's variable name, and the keys that belong to an optimizer."""
    if _OBJECT_GRAPH not in reader.dtypes:
        return {}, set()
    graph = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
        reader.read(_OBJECT_GRAPH).item()
    )
    names = {
        attribute.checkpoint_key: attribute.full_name
        for node in graph.nodes
        for attribute in node.attributes
    }
    of_optimizers = set()
    for node in graph.nodes:
        children = {child.local_name: graph.nodes[child.node_id] for child in node.children}
        if not node.slot_variables and "_iterations" not in children:
            continue
        # A Keras optimizer also tracks the weights that it trains, which are not its state.
        trained = _keys_at(children.get("_trainable_variables"), graph)
        for child in [node, *children.values()]:
            of_optimizers |= _keys_at(child, graph) - trained
    return names, of_optimizers


def _keys_at(node: Any, graph: Any) -> set[str]:
    """The keys of a node's children."""
    children = [] if node is None else [graph.nodes[child.node_id] for child in node.children]
    return {attribute.checkpoint_key for child in children for attribute in child.attributes}
