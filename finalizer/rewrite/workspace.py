"""One attempt at a rewrite: the graph, what is known about it, and what was decided."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from finalizer.base.errors import FinalizerError
from finalizer.base.walk import post_order
from finalizer.graph import ops
from finalizer.graph.ir import Graph, Node, Tensor
from finalizer.graph.shapes import Shapes
from finalizer.rewrite import cleanup, guards
from finalizer.rewrite.analysis import cost, modules, sensitivity
from finalizer.rewrite.analysis.input_shapes import Assumed, assumed_shapes
from finalizer.rewrite.analysis.resources import classify_resources
from finalizer.rewrite.analysis.selection import Selection
from finalizer.rewrite.analysis.weights_only import (
    SMALL_BYTES,
    computes_on,
    constant_bytes,
    find_fixed,
    is_stored,
)
from finalizer.rewrite.control_flow.regions import Regions
from finalizer.rewrite.control_flow.runs import RequestWithRegions, with_regions
from finalizer.rewrite.decisions import CACHE, Decisions, Site, Vetoes, rounding_reaches
from finalizer.rewrite.load import Model
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.report import Applied, Declined
from finalizer.runtime.meta_graph import reduced_precision_of


class Vetoed(FinalizerError):
    """The attempt cannot go on. The next one leaves these rewrites out."""

    def __init__(self, vetoes: Vetoes) -> None:
        super().__init__(next(iter(vetoes.values())))
        self.vetoes = vetoes


class Workspace:
    """A node is fixed if its value depends on weights alone, and live if requests must run it.

    `sites` are the rewrites made so far, in order. `close_calls` are those, made or not, that the
    cost model could have decided either way. `reduced_precision` is what lossy passes gave up.
    `relied_on` are the input nodes whose assumed shapes some rewrite may need.
    """

    def __init__(self, model: Model, options: RewriteOptions, decisions: Decisions) -> None:
        self.model, self.graph, self.options = model, model.graph, options
        self.decisions = decisions
        self.regions = Regions(self.graph)
        self.applied: list[Applied] = []
        self.declined: list[Declined] = []
        self.sites: dict[Site, None] = {}
        self.close_calls: dict[Site, None] = {}
        self.relied_on: set[str] = set()
        self.is_rounding = False  # Whether the pass that runs may change a value.
        self.reduced_precision = dict.fromkeys(reduced_precision_of(model.source.meta_graph))
        self.selection = Selection.resolve(model, options)
        self.resources = classify_resources(model)
        self.weight_bytes = self.bytes_of_weights(served := model.served())
        self.weight_bytes += modules.constant_bytes_in(self.graph, served)
        self.budget = options.budget(self.weight_bytes)
        self.selection.check_forced(model, self._find_fixed(), self.resources.reasons)
        self.take_as_source()

    def take_as_source(self) -> None:
        """Notes the graph before any rewrite, and again once it has the nodes of bodies."""
        self.decisions = self.decisions.with_vetoes(dict(_changed_in_place(self.graph)))
        self._forget("assumed", "shapes", "declared_shapes", "requests")
        self.tidy()
        served, request = self.model.served(), self.requests[0]
        self.source_nodes = frozenset(self.graph.nodes)
        self.source_work = request.work(
            request.in_costliest_sides([*map(self.graph.__getitem__, served)])
        )

    def _find_fixed(self) -> set[str]:
        graph, init_op = self.graph, self.model.init_op
        served, loading = self.model.served(), graph.ancestors([init_op] if init_op else [])

        def allowed(node: Node) -> bool:
            # While the model loads, a table may not be filled yet.
            reads_early = node.name in loading and node.op.startswith("LookupTable")
            return node.name in served and not reads_early and self.may_cache(node)

        seeds = {name for name in self.resources.fixed & served if self.may_cache(graph[name])}
        self.fixed, self._classified = find_fixed(graph, seeds, allowed), set(graph.nodes)
        return self.fixed

    def may_cache(self, node: Node) -> bool:
        forbidden = node.origin in self.selection.forbidden
        return not forbidden and not self.decisions.objection(Site(CACHE, node.origin))

    def tidy(self) -> None:
        """Brings the graph back to its simplest form."""
        graph = self.graph
        graph.prune()
        cleanup.drop_copies_and_idle_edges(graph, self._find_fixed())
        if cleanup.read_gathered_variables(graph, self.resources.fixed):
            self._find_fixed()
        mergeable = (self.fixed & graph.nodes.keys()) - self.resources.fixed
        for kept, gone in cleanup.merge_repeats(graph, mergeable):
            if gone.origin in self.selection.forced:
                self.selection.forced.add(kept.origin)
        self.fixed &= graph.nodes.keys()
        self.regions.placed |= dict.fromkeys(self.fixed)
        self._forget("steps", "request_work", "kept_exact")

    def forget_shapes(self) -> None:
        """For a pass that gives an existing tensor's name to another value."""
        self._forget("shapes", "declared_shapes", "requests")

    def rely_on_inputs_of(self, nodes: Iterable[Node]) -> None:
        if inputs := {tensor.node for tensor in self.assumed} - self.relied_on:
            names = (node.name for node in nodes)
            self.relied_on |= inputs & self.graph.ancestors(names, self.fixed)

    def _forget(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    @cached_property
    def declared_shapes(self) -> Shapes:
        """With the signature's sizes, which a request need not have. For prices, never proofs."""
        return Shapes(self.graph, self.model.versions)

    @cached_property
    def assumed(self) -> dict[Tensor, Assumed]:
        model, declared = self.model, self.declared_shapes
        return assumed_shapes(declared, model.versions, model.inputs, self.is_fixed, self.regions)

    @cached_property
    def shapes(self) -> Shapes:
        """Those that hold in every request that the finalized model accepts."""
        inputs = {tensor: each.shape for tensor, each in self.assumed.items()}
        return self.regions.proved_shapes(self.declared_shapes, self.model.versions, inputs)

    @cached_property
    def steps(self) -> dict[str, str]:
        reached, carried = sensitivity.steps_reached(self.graph), list(self.regions.carried())
        while found := {
            following.node: reached[variable.name]
            for variable, following in carried
            if following and variable.name in reached and following.node not in reached
        }:
            for name, step in found.items():  # The next trip takes it to the same step.
                sensitivity.extend_backwards(self.graph, reached, [name], step)
        return reached

    @cached_property
    def kept_exact(self) -> set[str]:
        """The nodes that an unchecked signature runs."""
        outputs = self.model.outputs
        return self.graph.ancestors(n for each in self.decisions.unchecked for n in outputs[each])

    @cached_property
    def requests(self) -> list[RequestWithRegions]:
        """The requests that rewrites are priced for, the smallest first."""
        plain = cost.requests_to_price(self.declared_shapes, self.options.request_shapes)
        return [with_regions(request, self.regions) for request in plain]

    @cached_property
    def request_work(self) -> list[cost.Work]:
        """The live work of each of `requests` as the pass began, in the costliest signature."""
        signatures = [
            guards.usually_run(self.graph, outputs, self.fixed)
            for outputs in self.model.outputs.values()
        ]
        return [
            max(
                (request.work(request.in_costliest_sides(nodes)) for nodes in signatures),
                key=lambda work: work.seconds,
                default=cost.Work(),
            )
            for request in self.requests
        ]

    def live_nodes(
        self, kinds: Collection[str] | None = None, *, enclosed: bool = False
    ) -> Iterator[Node]:
        """The nodes of these ops that a pass may replace, in order, less those removed meanwhile.

        Inside a TF1 loop or conditional a new node would need gates, so those come only if asked.
        """
        graph = self.graph
        nodes = [node for node in graph.order() if kinds is None or node.op in kinds]
        if not nodes:
            return
        served = self.model.served() - (set() if enclosed else ops.enclosed_nodes(graph))
        for node in nodes:
            if node.name in served and node.name in graph.nodes and self.is_replaceable(node):
                yield node

    def always_run_with(self, node: Node) -> set[str]:
        """The nodes that every request runs which needs this one."""
        graph, side = self.graph, self.regions.side_of(node)
        ends = graph.descendants([node.name]) & graph.anchors - graph.fed
        needed = [
            graph.ancestors([n], graph.fed) for n in ends if self.regions.side_of(graph[n]) is side
        ]
        return set.intersection(*needed or [set()]) - self.regions.may_be_skipped(node)

    def is_replaceable(self, node: Node) -> bool:
        return not (
            self.is_fixed(node.tensor)
            or node.name in self.graph.anchors
            or node.role == guards.ROLE
            or (self.is_rounding and node.name in self.kept_exact)
            or node.origin in self.selection.forbidden
            or ops.is_compiled(node.proto, self.graph.functions)
        )

    def is_fixed(self, tensor: Tensor) -> bool:
        """This also knows the nodes that a pass has just added."""
        if tensor.node not in self._classified:
            graph = self.graph
            for name in post_order(
                [tensor.node], lambda n: (t.node for t in graph[n].inputs), self._classified
            ):
                self._classified.add(name)
                if computes_on(graph, graph[name], self.fixed):
                    self.fixed.add(name)
        return tensor.node in self.fixed

    def live_users(self, tensor: Tensor) -> list[Node]:
        return [user for user in self.graph.users(tensor) if not self.is_fixed(user.tensor)]

    def why_kept_as_is(self, tensor: Tensor) -> str | None:
        """The reason, if the user wants requests to read this very tensor."""
        node = self.graph[tensor]
        if node.origin in self.selection.forced and not is_stored(node):
            return f"{node.label} is forced"
        if node.op == "ReadVariableOp":
            node = self.graph[node.inputs[0]]
        stored = self.model.variables.get(node.name)
        is_declared = stored is not None and stored.key in self.options.declared
        return f"{stored.key} is declared" if stored and is_declared else None

    def why_not_lossy(self, nodes: Collection[Node]) -> str | None:
        """The reason, if a loss of precision here would go unmeasured or move a whole step."""
        names = [node.name for node in nodes]
        reached = self.graph.descendants(names)
        for signature, outputs in self.model.outputs.items():
            if signature not in self.decisions.judged and not reached.isdisjoint(outputs):
                return f"the signature {signature} reads it, and has no request or no threshold"
        steps = (self.steps[name] for name in names if name in self.steps)
        return next(map(rounding_reaches, steps), None)

    def bytes_of_weights(self, names: set[str]) -> int:
        variables = self.model.variables
        sizes = [constant_bytes(self.graph[name]) for name in names]
        return sum(size for size in sizes if size > SMALL_BYTES) + sum(
            variables[name].bytes for name in names if name in variables
        )


def _changed_in_place(graph: Graph) -> Iterator[tuple[Site, str]]:
    """InplaceAdd and its like write into their input's memory, which must then be a fresh one."""
    for node in graph.nodes.values():
        if node.op.startswith("Inplace"):
            node = graph[node.inputs[0]]
            while node.op in ops.VIEWS or node.op == "ReadVariableOp":
                node = graph[node.inputs[0]]
            yield Site(CACHE, node.origin), "an op changes it in place"
