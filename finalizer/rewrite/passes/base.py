"""What a pass is, and the editor through which it changes the graph. See also `rule`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

from finalizer.graph.builder import Builder
from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import sensitivity
from finalizer.rewrite.decisions import Numerics, Site, rounding_reaches
from finalizer.rewrite.passes.change import Change
from finalizer.rewrite.report import Applied, Declined
from finalizer.rewrite.tags import Condition, RequiredBy, Saves
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime.session import Array

Results = Tensor | Mapping[Tensor, Tensor]
Result = TypeVar("Result")
_MOST_ROUNDS = 64


class Stage(enum.IntEnum):
    """Passes run in the order of their places. A place is a stage, plus a number below 100."""

    HOIST = 100  # Loop-invariant code motion.
    CANONICAL = 200  # One spelling for each computation, so that later patterns match.
    COLUMNS = 300  # Feature columns lose their sparse ops.
    ALGEBRA = 400  # Work moves to where it runs less often.
    MERGE = 500  # Matmuls and look-ups are joined or split.
    LOWER = 600  # The forms that the runtime's kernels run fastest.
    FUSE = 700  # The spellings that the runtime fuses.
    PROTECT = 800  # Keeps the runtime's own rewrites from changing an answer.
    QUANTISE = 900


@dataclass(frozen=True)
class Pass:
    """`name` is the rule in the report. It runs at its `place`, or at each of several.

    With `repeats`, it runs until it changes nothing. `needs_finite` undoes a rewrite whose new
    weights hold an infinity or a NaN.
    """

    name: str
    numerics: Numerics
    run: Callable[[Editor], None]
    place: int | tuple[int, ...] = ()
    repeats: bool = False
    needs_finite: bool = False

    def apply(self, workspace: Workspace) -> bool:
        """Returns whether the graph changed."""
        workspace.is_rounding = self.numerics is not Numerics.EXACT
        for done in range(_MOST_ROUNDS if self.repeats else 1):
            editor = Editor(workspace, self)
            self.run(editor)
            if not editor.changed:
                editor.discard(workspace.graph.nodes.keys() - editor.existing)
                return done > 0
            workspace.tidy()
        return True


class Editor:
    """One run of one pass. `existing` names the nodes that were there as it began."""

    def __init__(self, workspace: Workspace, rule: Pass) -> None:
        self.workspace, self.graph, self._rule = workspace, workspace.graph, rule
        self.changed = False
        self.existing = frozenset(self.graph.nodes)
        self._analyses: dict[object, object] = {}

    def build(self, like: Node) -> Builder:
        return Builder(self.graph, like)

    def once(self, analysis: Callable[[Workspace], Result]) -> Result:
        """`analysis(workspace)`, computed once for this run of the pass."""
        if analysis not in self._analyses:
            self._analyses[analysis] = analysis(self.workspace)
        return cast(Result, self._analyses[analysis])

    def site(self, node: Node) -> Site:
        return Site(self._rule.name, node.origin)

    def objection(self, node: Node) -> str | None:
        """What stops any rule at `node`: a veto, or a step function that its rounding reaches."""
        reason = self.workspace.decisions.objection(self.site(node))
        if reason or self._rule.numerics is Numerics.EXACT:
            return reason
        step = self.workspace.steps.get(node.name)
        return step and rounding_reaches(step)

    def accepts(self, node: Node) -> bool:
        """Whether the rule may go ahead at `node`. If not, the reason goes into the report."""
        if reason := self.objection(node):
            self.decline(node, reason)
        return not reason

    def decline(self, node: Node, reason: str) -> None:
        self.workspace.declined.append(Declined(self._rule.name, node.label, reason))

    def redirect(self, readers: Iterable[Node], results: Mapping[Tensor, Tensor]) -> None:
        """Only `readers` switch over to the results."""
        for reader in readers:
            self.graph.connect(reader, [results.get(each, each) for each in reader.inputs])

    def guard(self, node: Node, guard: guards.Guard) -> Tensor:
        """A result for a rule: the cheaper subgraph where a test holds, or else the original."""
        return guards.add(self.graph, self.build(node), self.site(node), guard)

    def is_preferred(self, node: Node, is_close_call: bool) -> bool:
        """Whether tuning overrules the cost model here. It tries the close calls both ways."""
        if is_close_call:
            self.workspace.close_calls[self.site(node)] = None
        return self.site(node) in self.workspace.decisions.preferred

    def record(self, node: Node, detail: str | None) -> None:
        """Notes a rewrite. A pass that edits the graph by itself calls this after `accepts`."""
        self.changed = True
        self.workspace.sites[self.site(node)] = None
        if detail:
            self.workspace.applied.append(Applied(self._rule.name, node.label, detail))

    def require(self, node: Node, weight: Tensor, objection: Callable[[Array], str | None]) -> None:
        """Undoes the rewrite at `node` if `objection` gives a reason for the weight's value."""
        self.graph[weight].tags |= {Condition(self.site(node), weight.output, objection)}

    def discard(self, names: set[str]) -> None:
        self.graph.remove(map(self.graph.__getitem__, names))
        self.workspace.fixed -= names

    def change(self, node: Node, results: Results) -> Change:
        mapping = {node.tensor: results} if isinstance(results, Tensor) else results
        return Change(self.workspace, mapping, self.existing)

    def commit(
        self, node: Node, change: Change, detail: str | None, bypassed: Collection[Node]
    ) -> dict[Tensor, Tensor]:
        graph, steps = self.graph, self.workspace.steps
        self.record(node, detail)
        for weight in change.weights:
            graph[weight].tags |= {RequiredBy(self.site(node))}
            if self._rule.needs_finite:
                self.require(node, weight, sensitivity.why_not_finite)
        if change.weights:
            largest = max(change.weights, key=self.workspace.shapes.bytes)
            graph[largest].tags |= {Saves(change.saved[0])}
        results = change.apply(bypassed)
        for old, new in results.items():
            if old.node in steps:
                sensitivity.extend_backwards(graph, steps, [new.node], steps[old.node])
        return results
