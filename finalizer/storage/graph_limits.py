"""The largest and the most deeply nested graph that is opened. All are far above real models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.units import size_text
from finalizer.runtime.meta_graph import called_functions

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
    bodies = {each.signature.name: each.node_def for each in graph_def.library.function}
    _check_count(folder, len(graph_def.node) + sum(map(len, bodies.values())), "")
    measured: dict[str, tuple[int, int]] = {}

    def measure(nodes: Any, callers: tuple[str, ...]) -> tuple[int, int]:
        """The nodes with every call inlined, and the depth of the calls below."""
        count, depth = len(nodes), 0
        for name, times in _calls(nodes, bodies).items():
            if name in callers:
                raise GraphLimitError(
                    f"The function {name!r} in {folder} is recursive, and recursion is not "
                    "supported. Write it as a tf.while_loop, and export the model again."
                )
            if name not in measured and len(callers) < MAX_DEPTH:
                measured[name] = measure(bodies[name], (*callers, name))
            inner_count, inner_depth = measured.get(name, (0, 0))
            count, depth = count + times * inner_count, max(depth, inner_depth + 1)
            if len(callers) + depth > MAX_DEPTH:
                raise GraphLimitError(
                    f"{folder} nests functions, loops and branches more than {MAX_DEPTH} deep, "
                    f"which is the limit, at {name!r}. Export it with fewer nested tf.functions."
                )
        return count, depth

    _check_count(folder, measure(graph_def.node, ())[0], " once its function calls are inlined")


def _calls(nodes: Iterable[Any], functions: Any) -> Counter[str]:
    names = (name for node in nodes for name in (node.op, *called_functions(node)))
    return Counter(name for name in names if name in functions)


def _check_count(folder: str, count: int, when: str) -> None:
    if count > MAX_NODES:
        raise GraphLimitError(
            f"{folder} has {count:,} nodes{when}, and the limit is {MAX_NODES:,}. Export fewer "
            "signatures, or use tf.while_loop in place of an unrolled Python loop."
        )
