"""Load, run the passes, plan, compute and write. A rewrite is undone by starting again."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass

import tensorflow as tf

from finalizer.base.errors import FinalizerError
from finalizer.base.progress import log
from finalizer.graph.ir import Node, Tensor
from finalizer.inputs.guard_requests import LoweredGuard
from finalizer.rewrite import guards
from finalizer.rewrite.cache.evaluate import ComputeError, evaluate_lazily
from finalizer.rewrite.cache.plan import CachePlan, make_plan
from finalizer.rewrite.cleanup import gather_through_handles
from finalizer.rewrite.control_flow.closing import close_regions
from finalizer.rewrite.decisions import CACHE, Decisions, Site, Vetoes
from finalizer.rewrite.explain import explain
from finalizer.rewrite.load import load_model
from finalizer.rewrite.module_plumbing import drop_gradient_hooks, drop_write_backs
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.output.id_checks import add_id_checks, gathers_to_check
from finalizer.rewrite.output.input_checks import add_input_checks
from finalizer.rewrite.output.saved_model import declared_in, write_saved_model
from finalizer.rewrite.output.variables import Weights
from finalizer.rewrite.passes.order import PassError, run_passes
from finalizer.rewrite.report import Changes
from finalizer.rewrite.tags import Condition, RequiredBy
from finalizer.rewrite.workspace import Vetoed, Workspace
from finalizer.runtime.session import Array, variables_prefix
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.saved_model import SavedModel


@dataclass(frozen=True)
class Rewritten:
    """`sites` are the rewrites made, in order. `decisions` include those taken on the way.

    `guards` are those of the written model, for the check to run both sides of each.
    """

    changes: Changes
    sites: list[Site]
    decisions: Decisions
    close_calls: list[Site]
    guards: list[LoweredGuard]


def rewrite(source: SavedModel, options: RewriteOptions, folder: str | None = None) -> Changes:
    return Rewriter(source, options).run(Decisions(), folder).changes


class Rewriter:
    """Flattens the source once, for any number of attempts."""

    def __init__(self, source: SavedModel, options: RewriteOptions) -> None:
        declared = dict.fromkeys([*options.declared, *declared_in(source.meta_graph)])
        self.options = dataclasses.replace(options, declared=tuple(declared))
        prefix = variables_prefix(source.folder)
        has_variables = tf.io.gfile.exists(f"{prefix}.index")
        self._checkpoint = CheckpointReader(prefix) if has_variables else None
        self._model = load_model(source, self._checkpoint)
        drop_gradient_hooks(self._model.graph)
        drop_write_backs(self._model)
        self._unknown_names = {*(options.force or ()), *(options.forbid or ())}

    def run(self, decisions: Decisions, folder: str | None = None) -> Rewritten:
        """Writes the finalized model into the new local `folder`. Without one, only plans it."""
        while True:
            workspace = Workspace(self._model.clone(), self.options, decisions)
            try:
                run_passes(workspace)
            except PassError as error:  # One rule must not cost a training its export.
                reason = f"it failed with {error.__cause__!r}, which is a bug in finalizer"
                log.warning("The rule '%s' is left out: %s.", error, reason)
                broken = {**decisions.broken, str(error): reason}
                decisions = dataclasses.replace(decisions, broken=broken)
                continue
            except Vetoed as error:
                decisions = decisions.with_vetoes(error.vetoes)
                continue
            values: dict[Tensor, Array] = {}
            vetoes = self._forbidden_results(workspace)
            try:
                plan = make_plan(workspace)
                vetoes |= _rewrites_left_unpaid(workspace, plan)
                if folder is not None and not vetoes:
                    _compute(workspace, plan, values, vetoes)
            except ComputeError as error:
                for node, cause in error.causes.items():
                    vetoes |= dict.fromkeys(_sites_of(node), f"computing it fails: {cause}")
            if not vetoes:
                break
            if vetoes.keys() <= decisions.vetoes.keys():
                raise FinalizerError(
                    f"Cannot rewrite {self._model.source.folder}: {next(iter(vetoes.values()))}. "
                    "Try exact=True (--exact), or forbid that tensor."
                )
            decisions = decisions.with_vetoes(vetoes)
        if self._unknown_names:
            raise workspace.selection.refusal(min(self._unknown_names))
        changes = explain(workspace, plan, self._checkpoint)
        lowered = [] if folder is None else self._write(workspace, values, folder)
        sites, close_calls = list(workspace.sites), list(workspace.close_calls)
        return Rewritten(changes, sites, decisions, close_calls, lowered)

    def _forbidden_results(self, workspace: Workspace) -> Vetoes:
        """A name from a report may be that of a tensor which only a pass makes."""
        forbidden = workspace.selection.select_new_nodes(workspace.graph)
        self._unknown_names &= workspace.selection.unknown
        sites = (tag.site for node in forbidden for tag in node.tagged(RequiredBy))
        return dict.fromkeys(sorted(sites), "its result is forbidden")

    def _write(
        self, workspace: Workspace, values: dict[Tensor, Array], folder: str
    ) -> list[LoweredGuard]:
        os.makedirs(folder)
        weights, gathers = Weights(workspace, self._checkpoint), gathers_to_check(workspace)
        weights.write(variables_prefix(folder), values)
        lowered = guards.lower(workspace.graph)
        add_id_checks(workspace.graph, gathers)
        gather_through_handles(workspace.graph, changing=workspace.resources.reasons)
        add_input_checks(workspace)
        workspace.graph.anchors |= weights.stored.keys()
        close_regions(workspace.regions)
        write_saved_model(workspace, weights.stored, folder)
        return lowered


def _sites_of(node: Node) -> list[Site]:
    return sorted(tag.site for tag in node.tagged(RequiredBy)) or [Site(CACHE, node.origin)]


def _rewrites_left_unpaid(workspace: Workspace, plan: CachePlan) -> Vetoes:
    """With its new weights computed per request, a rewrite would make the model slower."""
    graph = workspace.graph
    reasons: dict[str, str] = {}
    for name in reversed(plan.left_live):  # Inputs first, so that a reason reaches what follows.
        inherited = (reasons.get(tensor.node) for tensor in graph[name].inputs)
        reasons[name] = plan.left_live[name] or next(filter(None, inherited), "")
    return {
        site: reason
        for name, reason in reasons.items()
        if reason and graph[name].tagged(RequiredBy)
        for site in _sites_of(graph[name])
    }


def _compute(
    workspace: Workspace, plan: CachePlan, values: dict[Tensor, Array], vetoes: Vetoes
) -> None:
    """Fills in the cached values, and a veto for each rewrite whose condition does not hold."""
    conditions: dict[Tensor, list[Condition]] = {}
    for node in workspace.graph.order():
        for condition in sorted(node.tagged(Condition), key=lambda each: each.site):
            if condition.site in workspace.sites:
                conditions.setdefault(Tensor(node.name, condition.output), []).append(condition)
    cached = set(plan.cached)
    positions = {node.name: index for index, node in enumerate(workspace.graph.order())}
    wanted = sorted({*cached, *conditions}, key=lambda each: (positions[each.node], each.output))
    for tensor, value in evaluate_lazily(workspace.model, wanted, plan.shapes):
        if tensor in cached:
            values[tensor] = value
        for condition in conditions.get(tensor, ()):
            if reason := condition.objection(value):
                vetoes[condition.site] = reason
