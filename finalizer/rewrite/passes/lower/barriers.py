"""Keeps the runtime's own rewrites from doing harm, where ours have made them possible.

oneDNN fuses a sum with the op before it into a kernel that checks no shapes: it reads past a
smaller operand, and ignores a larger one's rows. Grappler skips a reshape that another follows,
though in an empty tensor the second's -1 takes its size from the first. It also drops a reshape
whose sizes may be those of its input, though that refuses a request in which they are not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.graph.patterns import Match, either, match, op
from finalizer.graph.shapes import Shapes
from finalizer.rewrite import guards
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.layers import FUSED_LAYER
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, require, rule
from finalizer.rewrite.tags import HAD_A_GRADIENT
from finalizer.rewrite.workspace import Workspace

_SCALES = frozenset({"Mul", "RealDiv"})
_SCORES = either(
    op(_SCALES, op("BatchMatMulV2", ..., sole_use=True), "scale", sole_use=True),
    op("BatchMatMulV2", op(_SCALES, ...), ..., sole_use=True),
)
_IMAGE_RANK = 4
_DROPPED_IN_THE_SOURCE = "dropped in the source"


def _may_fuse(workspace: Workspace, term: Tensor) -> bool:
    if match(workspace.graph, _SCORES, term):
        return workspace.shapes.rank(term) in (4, None)
    return bool(match(workspace.graph, FUSED_LAYER, term))


@rule(op(ops.ADDS | {"AddN"}, ...), always=True)
def _before_a_sum(at: Attempt, _: Match) -> Replacement:
    require(at.workspace.relied_on)  # Else, no rule has changed what a request runs.
    terms = require([each for each in at.node.inputs if _may_fuse(at.workspace, each)])
    first, *others = map(at.shapes.dims, at.node.inputs)
    require(first is None or any(dims != first for dims in others))
    return _behind_barriers(at, terms)


@rule(op(ops.ADDS | {"AddN"}, "first", "second"), always=True)
def _own_the_addend(at: Attempt, found: Match) -> Replacement:
    """oneDNN's convolution adds in place. If the addend has another reader, it first copies it
    through fields of the kernel, on which concurrent requests race and corrupt memory.
    """
    require(at.workspace.relied_on)
    terms = [found["first"], found["second"]]
    layers = (match(at.graph, FUSED_LAYER, each) for each in terms)
    is_convolution = [bool(each and each.node("linear").op in ops.CONVOLUTIONS) for each in layers]
    require(any(is_convolution))
    addend = int(is_convolution[0])
    terms[addend] = at.build.op("Snapshot", [terms[addend]], "addend")  # Copies only if shared.
    # Grappler would merge two equal copies into one with two readers.
    at.graph[terms[addend]].proto.attr["_addend_of"].s = at.node.name.encode()
    return Replacement(at.build.copy(at.node, terms))


def _mark(editor: Editor) -> None:
    """A server drops some reshapes of the source too, and its clients may count on that."""
    workspace = editor.workspace
    if nodes := [n for n in workspace.live_nodes({"Reshape"}) if _seems_idle(workspace.shapes, n)]:
        model = workspace.model
        on_a_server = Shapes(editor.graph, model.versions, inputs=dict.fromkeys(model.inputs))
        for node in nodes:
            if _seems_idle(on_a_server, node):
                node.role = _DROPPED_IN_THE_SOURCE


@rule(op("Reshape", "x", "sizes"), always=True)
def _before_a_reshape(at: Attempt, found: Match) -> Replacement:
    require(at.workspace.relied_on and at.node.role != _DROPPED_IN_THE_SOURCE)
    require(not at.workspace.is_fixed(found["x"]))
    sizes = at.shapes.sizes_in(found["sizes"]) or (None, None)
    open_sizes = [size for size in sizes if not isinstance(size, int) or size <= 0]
    is_ambiguous = len(open_sizes) > 1 and (-1 in sizes or None in sizes)
    follows_another = any(_before_earlier_reshapes(at.graph, found["x"]))
    require((is_ambiguous and follows_another) or _seems_idle(at.shapes, at.node))
    return _behind_barriers(at, [found["x"]])


def _before_earlier_reshapes(graph: Graph, x: Tensor) -> Iterator[Tensor]:
    """The input of each reshape that leads to `x` through nothing but unary ops."""
    node = graph[x]
    while node.op == "Reshape" or (node.op in ops.ELEMENTWISE and len(node.inputs) == 1):
        yield from node.inputs[:1] * (node.op == "Reshape")
        node = graph[node.inputs[0]]


def _seems_idle(shapes: Shapes, node: Node) -> bool:
    """Whether Grappler may drop the reshape, though it is not proved to change nothing."""
    x, sizes = node.inputs[0], integers_in(shapes, node.inputs[1]) or []
    for tensor in (x, *_before_earlier_reshapes(shapes.graph, x)) if sizes else ():
        given = shapes.dims(tensor) or ()
        if len(given) == len(sizes) and given != shapes.dims(node.tensor):
            pairs = zip(sizes, given, strict=True)
            if all(size in (-1, dim) or not isinstance(dim, int) for size, dim in pairs):
                return True
    return False


@rule(op("Mul", "x", op("Sigmoid", "x", name="gate", sole_use=True)), always=True)
def _inside_a_swish(at: Attempt, found: Match) -> Replacement:
    """oneDNN's swish op takes 0.1 ms to start, which only an image repays."""
    require(at.workspace.relied_on)
    shape = at.workspace.declared_shapes.partial(at.node.tensor) or ()
    require(shape[1:-1] == (1, 1) or (len(shape) < _IMAGE_RANK and HAD_A_GRADIENT in at.node.tags))
    return _behind_barriers(at, [found["gate"]])


def _behind_barriers(at: Attempt, tensors: Collection[Tensor]) -> Replacement:
    inputs = [guards.opaque(at.graph, t) if t in tensors else t for t in at.node.inputs]
    return Replacement(at.build.copy(at.node, inputs))


MARK = Pass("barrier", Numerics.EXACT, _mark, Stage.CANONICAL + 10)
SUMS = Pass("barrier", Numerics.EXACT, _before_a_sum, Stage.PROTECT + 10)
RESHAPES = Pass("barrier", Numerics.EXACT, _before_a_reshape, Stage.PROTECT + 20)
SWISH = Pass("barrier", Numerics.EXACT, _inside_a_swish, Stage.PROTECT + 30)
ADDENDS = Pass("barrier", Numerics.EXACT, _own_the_addend, Stage.PROTECT + 60)
