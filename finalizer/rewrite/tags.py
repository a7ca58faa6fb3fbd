"""What passes note on a node, for later passes, the plan and the evaluation to act on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from finalizer.rewrite.analysis.cost import Work
from finalizer.rewrite.decisions import Site
from finalizer.runtime.session import Array

HOISTED = "hoisted"  # The role of a source node that was moved out of a loop or a branch.
FUSED_GELU = "fused GELU"  # The role of the last node of one.
HAD_A_GRADIENT = "had a gradient"  # The tag of a node whose IdentityN kept it from fusing.
AWAITED = "awaited"  # The tag of a node that a control edge kept from fusing in the source.
MAKES_NAN = "makes NaN"  # The role of a node that gives NaN for an infinity.
STAYS_FINITE = "stays finite"  # The role of a node that does so, though its op need not.
MOVED_GATHER = "moved gather"  # The tag of a gather that has changed places with other work.
BFLOAT16_MATMUL = "bfloat16 matmul"  # The role of a matmul that runs in bfloat16 on request.


@dataclass(frozen=True)
class RequiredBy:
    """The rewrite at `site` pays only if this node is cached, and is undone if it is not."""

    site: Site


@dataclass(frozen=True)
class Saves:
    """The work per request that the rewrite which made this node has removed."""

    work: Work


@dataclass(frozen=True)
class Condition:
    """The rewrite at `site` is undone if `objection` gives a reason for this output's value.

    This is how a rewrite depends on a weight's value, though no pass reads one.
    """

    site: Site
    output: int
    objection: Callable[[Array], str | None]
