"""What the rules for embedding look-ups share."""

from __future__ import annotations

from collections.abc import Callable

from finalizer.graph.ir import Tensor
from finalizer.rewrite.workspace import Workspace

_LARGEST_COPY_BYTES = 64 << 20


def why_not_copied(workspace: Workspace, table: Tensor) -> str | None:
    if not workspace.is_fixed(table):
        return "its table may change"
    for user in workspace.live_users(table):
        if not user.op.startswith(("Gather", "SparseSegment")):
            return f"{user.label} reads its table too, which would be stored twice"
    return workspace.why_kept_as_is(table)


def is_cheap_to_copy(workspace: Workspace, table: Tensor) -> bool:
    """For a copy that saves one op: it is made in memory, and saves no more if it is large."""
    is_small = workspace.shapes.bytes(table) <= _LARGEST_COPY_BYTES
    return is_small and not why_not_copied(workspace, table)


def reshapes_of(
    workspace: Workspace, tensor: Tensor, fit: Callable[[Tensor], bool]
) -> list[Tensor]:
    """The replaceable reshapes of a look-up's result whose sizes `fit`."""
    users = (user for user, _ in workspace.graph.uses(tensor) if user.op == "Reshape")
    return [user.tensor for user in users if workspace.is_replaceable(user) and fit(user.inputs[1])]
