"""Keeps the runtime's own rewrites from changing an answer, where ours have made them possible.

oneDNN fuses a sum with the op before it into a kernel that checks no shapes: it reads past a
smaller operand, and ignores a larger one's rows. Grappler skips a reshape that another follows,
though in an empty tensor the second's -1 takes its size from the first. It also drops a reshape
whose sizes may be those of its input, though that refuses a request in which they are not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from finalizer.graph import ops
from finalizer.graph.dimensions import Dim
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.patterns import either, match, op
from finalizer.rewrite import choices
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Editor, Pass, at_each
from finalizer.rewrite.workspace import Workspace

_SCALES = frozenset({"Mul", "RealDiv"})
_LINEAR = op({"MatMul", *ops.CONVOLUTIONS}, ..., sole_use=True)
_LAYER = op(ops.ADDS | {"BiasAdd"}, _LINEAR, "bias", sole_use=True)
_SCORES = either(
    op(_SCALES, op("BatchMatMulV2", ..., sole_use=True), "scale", sole_use=True),
    op("BatchMatMulV2", op(_SCALES, ...), ..., sole_use=True),
)


def _may_fuse(workspace: Workspace, term: Tensor) -> bool:
    if match(workspace.graph, _SCORES, term):
        return workspace.shapes.rank(term) in (4, None)
    return bool(match(workspace.graph, _LAYER, term))


def _before_a_sum(editor: Editor, node: Node) -> None:
    workspace = editor.workspace
    if workspace.relied_on and (terms := [t for t in node.inputs if _may_fuse(workspace, t)]):
        first, *others = map(workspace.shapes.dims, node.inputs)
        if first is None or any(dims != first for dims in others):
            _put_behind_barriers(editor, node, terms)


def _before_a_reshape(editor: Editor, node: Node) -> None:
    workspace, (x, shape) = editor.workspace, node.inputs
    if not workspace.relied_on or workspace.is_fixed(x):
        return
    sizes = workspace.shapes.sizes_in(shape) or (None, None)
    open_sizes = [size for size in sizes if not isinstance(size, int) or size <= 0]
    is_ambiguous = len(open_sizes) > 1 and (-1 in sizes or None in sizes)
    earlier = list(_before_earlier_reshapes(editor.graph, x))
    if (is_ambiguous and earlier) or any(
        _may_seem_idle(workspace, node, each, sizes) for each in (x, *earlier)
    ):
        _put_behind_barriers(editor, node, [x])


def _before_earlier_reshapes(graph: Graph, x: Tensor) -> Iterator[Tensor]:
    """The input of each reshape that leads to `x` through nothing but unary ops."""
    node = graph[x]
    while node.op == "Reshape" or (node.op in ops.ELEMENTWISE and len(node.inputs) == 1):
        yield from node.inputs[:1] * (node.op == "Reshape")
        node = graph[node.inputs[0]]


def _may_seem_idle(
    workspace: Workspace, node: Node, x: Tensor, sizes: Sequence[Dim | None]
) -> bool:
    given = workspace.shapes.dims(x) or ()
    if len(given) != len(sizes) or given == workspace.shapes.dims(node.tensor):
        return False
    return all(
        isinstance(size, int) and (size in (-1, dim) or not isinstance(dim, int))
        for size, dim in zip(sizes, given, strict=True)
    )


def _put_behind_barriers(editor: Editor, node: Node, tensors: Collection[Tensor]) -> None:
    inputs = [choices.opaque(editor.graph, t) if t in tensors else t for t in node.inputs]
    editor.replace(node, editor.build(node).copy(node, inputs), None)


SUMS = Pass("barrier", Numerics.EXACT, at_each(ops.ADDS | {"AddN"}, _before_a_sum))
RESHAPES = Pass("barrier", Numerics.EXACT, at_each({"Reshape"}, _before_a_reshape))
