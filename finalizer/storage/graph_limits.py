"""The largest and the most deeply nested graph that is opened. All are far above real models."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.units import size_text
from finalizer.base.walk import post_order
from finalizer.runtime.meta_graph import callees, nodes_of

MAX_BINARY_BYTES = 2**31 - 1  # That of a protocol buffer.
MAX_TEXT_BYTES = 256 << 20
MAX_NODES = 2_000_000
MAX_DEPTH = 100


class GraphLimitError(InputError):
    """The limit is ours: a server may well load the model."""


def check_file_size(path: str) -> None:
    is_text = path.endswith(".pbtxt")
    limit, size = MAX_TEXT_BYTES if is_text else MAX_BINARY_BYTES, tf.io.gfile.stat(path).length
    if size > limit:
        fix = "as a binary saved_model.pb" if is_text else "with its large constants as variables"
        raise GraphLimitError(
            f"{path} has {size_text(size)}, and the limit is {size_text(limit)}. "
            f"Export the model {fix}."
        )


def check_graph(folder: str, graph_def: Any) -> None:
    """Refuses recursion, deep nesting and too many nodes, in time linear in the file's size."""
    bodies = {each.signature.name: nodes_of(each) for each in graph_def.library.function}
    bodies[None] = graph_def.node
    _check_count(folder, sum(map(len, bodies.values())), "")

    @functools.cache
    def calls(name: str | None) -> Counter[str]:
        return Counter(callees(bodies[name], bodies))

    inlined: dict[str | None, int] = {}
    depths: dict[str | None, int] = {}
    for name in post_order([None], calls):
        if cycle := calls(name).keys() - depths.keys():  # Only in a cycle does a caller come first.
            raise GraphLimitError(
                f"The function {min(cycle)!r} in {folder} is recursive, and recursion is not "
                "supported. Write it as a tf.while_loop, and export the model again."
            )
        depths[name] = max((depths[each] + 1 for each in calls(name)), default=0)
        inlined[name] = len(bodies[name]) + sum(n * inlined[f] for f, n in calls(name).items())
        if depths[name] > MAX_DEPTH:
            raise GraphLimitError(
                f"{folder} nests functions, loops and branches more than {MAX_DEPTH} deep, "
                f"which is the limit, at {max(calls(name), key=depths.__getitem__)!r}. "
                "Export it with fewer nested tf.functions."
            )
    _check_count(folder, inlined[None], " once its function calls are inlined")


def _check_count(folder: str, count: int, when: str) -> None:
    if count > MAX_NODES:
        raise GraphLimitError(
            f"{folder} has {count:,} nodes{when}, and the limit is {MAX_NODES:,}. Export fewer "
            "signatures, or use tf.while_loop in place of an unrolled Python loop."
        )
