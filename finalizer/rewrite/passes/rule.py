"""The form of a rule: a pattern, conditions and a replacement.

    @rule(op("Neg", op("Neg", "x")))
    def _cancel(at: Attempt, found: Match) -> Replacement:
        require(at.graph.dtype(found["x"]).is_floating, "it is not a float")
        return Replacement(found["x"], "two negations cancel")

    PASS = Pass("double negation", Numerics.EXACT, _cancel, Stage.CANONICAL + 60)

The function only adds nodes. The driver tests what all rules share: that the matched ops may be
replaced, that the rewrite is not vetoed, and that its rounding reaches no step function. If any
condition fails, it reports the reason and removes the new nodes. Each decorator takes two flags: a
`silent` rule reports no reasons, and a safeguard is applied `always`, despite vetoes and rounding.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from finalizer.graph.ir import Node, Tensor
from finalizer.graph.patterns import Match, Op, Pattern, match
from finalizer.graph.shapes import Shapes
from finalizer.rewrite.analysis import sensitivity
from finalizer.rewrite.passes.base import Editor, Results
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

Found = TypeVar("Found")
Run = Callable[[Editor], None]


class Decline(Exception):
    """A condition failed. The message is the reason for the report, if there is one."""


def require(value: Found | None, reason: str = "") -> Found:
    """`value`, if it is true. With no reason it is part of the pattern, and fails silently."""
    if not value:
        raise Decline(reason)
    return value


def decline_if(*reasons: str | None) -> None:
    """For the `why_not...` functions: declines with the first reason that one of them gave."""
    if reason := next(filter(None, reasons), None):
        raise Decline(reason)


@dataclass(frozen=True)
class Replacement:
    """`results` take the place of the matched node, or of the tensors that they map from.

    `detail` is the line in the report, if any. `bypassed` are the nodes whose work the results
    repeat, where those may live on. With `if_faster`, the cost model must find it worth it, and
    save `least_share` of some request's time. With `readers`, only those nodes switch over, so the
    results may read the old tensors. `then` gets what the users read once it is in place.
    """

    results: Results
    detail: str | None = None
    bypassed: Collection[Node] = ()
    if_faster: bool = False
    least_share: float = 0
    readers: Collection[Node] | None = None
    then: Callable[[dict[Tensor, Tensor]], object] | None = None


class Attempt:
    """One rule at one node. `build` names new nodes after that node."""

    def __init__(self, editor: Editor, node: Node) -> None:
        self.editor, self.node, self.build = editor, node, editor.build(node)
        self.workspace, self.graph = editor.workspace, editor.graph
        self._conditions: list[tuple[Tensor, Callable[[Array], str | None]]] = []

    @property
    def shapes(self) -> Shapes:
        return self.workspace.shapes

    def match(self, pattern: Pattern, tensor: Tensor, reason: str = "") -> Match:
        """Requires a further pattern, at a tensor that the first one found."""
        return require(match(self.graph, pattern, tensor, self.workspace.is_fixed), reason)

    def require_private(self, found: Match) -> None:
        """No other op may read an intermediate result, which would then be computed twice."""
        if user := found.outside_user():
            raise Decline(f"one of its intermediate results is also used by {user.label}")

    def require_own_kernel(self, kernel: Tensor, may_share: Callable[[Node], object]) -> None:
        """For a rule that stores a kernel anew. `may_share` tells the users that will do so too."""
        for user in self.workspace.live_users(kernel):
            reason = f"{user.label} shares the kernel, which would be stored twice"
            require(may_share(user), reason)

    def require_of_weight(self, weight: Tensor, objection: Callable[[Array], str | None]) -> None:
        """A condition on a value. It is tested when the weights are computed."""
        self._conditions.append((weight, objection))

    def require_no_exact_cancellation(self, kernel: Tensor, outputs: Iterable[int]) -> None:
        """For a rule that regroups the sums of a kernel whose `outputs` axes are not summed."""
        test = functools.partial(sensitivity.why_cancels_exactly, output_axes=tuple(outputs))
        self.require_of_weight(kernel, test)

    def run(
        self, rewrite: Rewrite[Found], found: Found, *, silent: bool = False, always: bool = False
    ) -> bool:
        """Returns whether the graph changed."""
        editor, node, nodes = self.editor, self.node, self.graph.nodes
        count = len(nodes)
        try:
            new = rewrite(self, found)
            change = editor.change(node, new.results)
            if new.if_faster:
                is_preferred = editor.is_preferred(node, change.is_close_call())
                decline_if(change.why_kept())
                decline_if(None if is_preferred else change.why_not_worth_it(new.least_share))
            decline_if(None if always else editor.objection(node))
        except Decline as decline:
            if str(decline) and not silent:
                editor.decline(node, str(decline))
            editor.discard(set(itertools.islice(reversed(nodes), len(nodes) - count)))
            return False
        if new.readers is None:
            results = editor.commit(node, change, new.detail, new.bypassed)
        else:
            editor.redirect(new.readers, results := dict(change.results))
            editor.record(node, new.detail)
        for weight, objection in self._conditions:
            editor.require(node, weight, objection)
        if new.then:
            new.then(results)
        return True


Rewrite = Callable[[Attempt, Found], Replacement]


@dataclass(frozen=True)
class Rule:
    """Tried at each live node of these ops, in order. `a | b` tries `b` where `a` did nothing."""

    kinds: frozenset[str]
    try_at: Callable[[Editor, Node], bool]

    def __call__(self, editor: Editor) -> None:
        for node in editor.workspace.live_nodes(self.kinds):
            self.try_at(editor, node)

    def __or__(self, other: Rule) -> Rule:
        def try_at(editor: Editor, node: Node) -> bool:
            return any(node.op in e.kinds and e.try_at(editor, node) for e in (self, other))

        return Rule(self.kinds | other.kinds, try_at)


def rule(pattern: Op, **flags: bool) -> Callable[[Rewrite[Match]], Rule]:
    """The pattern is a tree of ops. Each must be replaceable, or depend on weights alone."""

    def recognise(workspace: Workspace, node: Node) -> Match | None:
        found = match(workspace.graph, pattern, node.tensor, workspace.is_fixed)
        live = (n for n in found.nodes if not workspace.is_fixed(n.tensor)) if found else ()
        return found if all(map(workspace.is_replaceable, live)) else None

    return form_rule(pattern.kinds, recognise, **flags)


def form_rule(
    kinds: Collection[str], recognise: Callable[[Workspace, Node], Found | None], **flags: bool
) -> Callable[[Rewrite[Found]], Rule]:
    """The pattern is a recogniser of these ops, such as `Matmul.match`."""

    def try_at(rewrite: Rewrite[Found], editor: Editor, node: Node) -> bool:
        found = recognise(editor.workspace, node)
        return Attempt(editor, node).run(rewrite, found, **flags) if found else False

    return lambda rewrite: Rule(frozenset(kinds), functools.partial(try_at, rewrite))


def region_rule(
    find: Callable[[Editor], Iterable[tuple[Node, Found]]], **flags: bool
) -> Callable[[Rewrite[Found]], Run]:
    """The pattern is a search of the graph. It gives each find with the node that names it."""

    def run(rewrite: Rewrite[Found], editor: Editor) -> None:
        for node, found in find(editor):
            Attempt(editor, node).run(rewrite, found, **flags)

    return lambda rewrite: functools.partial(run, rewrite)
