"""Features with one value a row, and the matrix that holds them side by side."""

from __future__ import annotations

from collections.abc import Sequence

from finalizer.graph import ops
from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.graph.ops.known import integers_in
from finalizer.rewrite.passes.columns.shared_ids import JOINED
from finalizer.rewrite.workspace import Workspace

FEWEST_JOINED = 4  # Below this, the ops that join features cost what they save.
JOINS = frozenset({"ConcatV2", "Pack"})


def is_column(workspace: Workspace, tensor: Tensor) -> bool:
    dims = workspace.shapes.dims(tensor)
    return dims is not None and (len(dims) == 1 or dims[1:] == (1,))


def behind_views(workspace: Workspace, tensor: Tensor) -> list[Tensor]:
    """The tensor, and each one before it that has the same rows in another shape."""
    graph, shapes, chain = workspace.graph, workspace.shapes, [tensor]
    rows = (shapes.dims(tensor) or ())[:1]
    while (node := graph[chain[-1]]).op in ops.VIEWS - ops.COPIES - {"IdentityN"}:
        has_same_rows = rows and (shapes.dims(node.inputs[0]) or ())[:1] == rows
        if not has_same_rows or node.controls or not workspace.is_replaceable(node):
            break
        chain.append(node.inputs[0])
    return chain


def operands_and_axis(workspace: Workspace, node: Node) -> tuple[Sequence[Tensor], int]:
    """Of a ConcatV2 or a Pack. The axis is 0 where it is not known."""
    is_pack, rank = node.op == "Pack", workspace.shapes.rank(node.tensor)
    axes = [node.attr("axis")] if is_pack else integers_in(workspace.shapes, node.inputs[-1])
    return node.inputs[: node.attr("N")], axes[0] % rank if axes and rank else 0


def side_by_side(workspace: Workspace, build: Builder, columns: Sequence[Tensor]) -> Tensor:
    """Like the source's concatenation, it fails unless all have as many rows."""
    are_flat = [workspace.shapes.rank(each) == 1 for each in columns]
    if all(are_flat):
        joined = build.op("Pack", columns, "features", axis=1)
    else:
        matrices = [
            build.op("ExpandDims", [each, 1], "feature") if is_flat else each
            for each, is_flat in zip(columns, are_flat, strict=True)
        ]
        joined = build.concat(matrices, 1, "features")
    if len(columns) > 1:
        workspace.graph[joined].role = JOINED
    return joined
