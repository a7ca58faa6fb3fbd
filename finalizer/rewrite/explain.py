"""Puts a plan into words and numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator

import tensorflow as tf

from finalizer.graph import ops, placement
from finalizer.graph.ir import Node
from finalizer.rewrite import guards
from finalizer.rewrite.analysis import cost
from finalizer.rewrite.analysis.modules import AROUND_A_MODULE, modules_run_by
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES, constant_bytes
from finalizer.rewrite.cache.plan import CachePlan, still_needed, work_saved
from finalizer.rewrite.decisions import CACHE
from finalizer.rewrite.passes.hoist.functions import RULE as HOIST
from finalizer.rewrite.report import Applied, CachedTensor, Changes, Declined
from finalizer.rewrite.workspace import Workspace
from finalizer.runtime import effects
from finalizer.storage.checkpoints import CheckpointReader

_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def explain(workspace: Workspace, plan: CachePlan, checkpoint: CheckpointReader | None) -> Changes:
    model, graph = workspace.model, workspace.graph
    cached, remaining = _cached_tensors(workspace, plan), still_needed(workspace, plan)
    stored = model.variables | model.restored
    kept = {stored[name].key for name in remaining & stored.keys()} | {_OBJECT_GRAPH_KEY}
    kept.update(workspace.options.declared)
    names = {each.key: model.variable_name(name) for name, each in model.variables.items()}
    dropped, bytes_dropped = [], 0
    for key in sorted(checkpoint.shapes.keys() - kept) if checkpoint else []:
        assert checkpoint is not None
        dropped.append(names.get(key, key))
        if checkpoint.dtypes[key] not in (tf.string, tf.variant):
            bytes_dropped += math.prod(checkpoint.shapes[key]) * checkpoint.dtypes[key].size
    constants = [constant_bytes(graph[name]) for name in graph.nodes.keys() - remaining]
    outputs = (name for names in model.outputs.values() for name in names)
    run = [node for node in guards.usually_run(graph, outputs) if node.name in remaining]
    request = workspace.requests[0]
    after = request.work(request.in_costliest_sides(run)).seconds
    unpriced = {node.label for node in run if not cost.is_priced(graph, node)}
    unpriced |= {loop.entry.label for loop, trips in request.trips.items() if trips is None}
    before = 0 if unpriced else workspace.source_work.seconds
    return Changes(
        exact=workspace.options.exact,
        cached=cached,
        declared=list(workspace.options.declared),
        rewrites=list(dict.fromkeys([*_hoisted(workspace, plan), *workspace.applied])),
        declined=list(dict.fromkeys([*_left_live(workspace, plan), *workspace.declined])),
        dropped=dropped,
        bytes_added=sum(tensor.bytes for tensor in cached),
        bytes_dropped=bytes_dropped + sum(size for size in constants if size > SMALL_BYTES),
        budget_bytes=workspace.budget,
        unpinned=model.unpinned,
        work_saved=round(max(0.0, 1 - after / before), 4) if before else 0.0,
        unpriced=sorted(unpriced),
        reduced_precision=list(workspace.reduced_precision),
    )


def _cached_tensors(workspace: Workspace, plan: CachePlan) -> list[CachedTensor]:
    model, graph = workspace.model, workspace.graph
    sources: dict[str, frozenset[str]] = {}
    for node in graph.order():
        if node.name in model.variables:
            sources[node.name] = frozenset({model.variable_name(node.name)})
        elif node.name in workspace.fixed:
            parts = [sources[tensor.node] for tensor in node.inputs if sources[tensor.node]]
            sources[node.name] = parts[0] if len(parts) == 1 else frozenset().union(*parts)
    return [
        CachedTensor(
            name=graph[tensor].label + (f":{tensor.output}" if tensor.output else ""),
            dtype=graph.dtype(tensor).name,
            shape=plan.shapes.full(tensor) or (),
            bytes=plan.shapes.bytes(tensor),
            variables=sorted(sources[tensor.node]),
            ops_saved=work.ops,
            flops_saved=work.flops,
            bytes_read_saved=work.bytes_read,
        )
        for tensor, work in work_saved(workspace, plan).items()
    ]


def _hoisted(workspace: Workspace, plan: CachePlan) -> Iterator[Applied]:
    """The cached tensors that the source computed inside a loop or a branch."""
    graph, kinds = workspace.graph, workspace.regions.kind_by_origin
    for node in map(graph.__getitem__, plan.cached):
        if node.name in workspace.source_nodes and node.origin in kinds:
            yield Applied(HOIST, node.label, f"moved out of a {kinds[node.origin]}")


def _left_live(workspace: Workspace, plan: CachePlan) -> Iterator[Declined]:
    """Where caching stops though no input is involved. What follows from there is not listed."""
    model, served = workspace.model, workspace.model.served()
    for node in workspace.graph.order():
        if node.name not in served:
            continue
        reason = plan.left_live.get(node.name)
        if node.name not in workspace.fixed:
            reason = _why_not_fixed(workspace, node)
        if reason:
            name = model.variable_name(node.name) if node.name in model.variables else node.label
            yield Declined(CACHE, name, reason)
    for tensor, name in model.inputs.items():
        is_column = (workspace.declared_shapes.partial(tensor) or ())[1:] == (1,)
        is_ids = not workspace.graph.dtype(tensor).is_floating
        if is_column and is_ids and workspace.assumed[tensor].shape is None:
            reason = "its result for shape [n] may differ from that for [n, 1]; flatten it first"
            yield Declined("rules that need a rank", name, reason)
    for (rule, origin), reason in workspace.decisions.vetoes.items():
        yield Declined(rule, origin[1], reason)


def _why_not_fixed(workspace: Workspace, node: Node) -> str | None:
    graph = workspace.graph
    if node.role == guards.OPAQUE:
        return None
    if node.name in workspace.resources.reasons:
        return workspace.resources.reasons[node.name]
    inside = {each.op for each in graph.nodes_inside(node)}
    is_compiled = ops.is_compiled(node.proto, graph.functions)
    if modules_run_by(graph, node):  # The pass that splits JAX modules gives the reasons for those.
        has_other_ops = is_compiled and inside - AROUND_A_MODULE
        return "XLA compiles it, so its TensorFlow ops are not rewritten" if has_other_ops else None
    if is_compiled:
        return "XLA compiles it, so it is not rewritten"
    if reads_weights := any(tensor.node in workspace.resources.fixed for tensor in node.inputs):
        for function in graph.functions_used([node]):
            if lacking := placement.ops_without_cpu_kernel(function, graph.functions):
                return f"its function is not rewritten: {lacking[0]} has no CPU kernel"
    if reads_weights and "Dataset" in node.op:
        return "a tf.data function reads the weights, and is not rewritten"
    if not all(map(workspace.is_fixed, node.inputs)):
        return None
    if node.origin in workspace.selection.forbidden:
        return "it is forbidden"
    if node.op in ops.PLACEHOLDERS or node.name in graph.fed:
        is_plain_input = node.op in ops.PLACEHOLDERS and node.name in graph.fed
        return "a caller may feed it" if node.inputs and not is_plain_input else None
    kinds = {node.op} | inside
    if any(map(effects.is_random, kinds)):
        return "it is random"
    if kinds & effects.FILE_READS:
        return "it reads a file"
    if kinds & effects.PYTHON_OPS:
        return "it runs Python code"
    if effects.needs_xla(node.proto):
        return "only XLA runs it, so it is not rewritten"
    if not ops.is_stock(node.op) and node.op not in graph.functions:
        return f"{node.op} is a custom op, which may have effects of its own"
    if node.inputs and graph.dtypes(node) and not ops.only_computes(graph, node):
        is_plumbing = node.op in ops.TF1_CONTROL_FLOW or node.op in ops.BRANCHES
        return None if is_plumbing else f"{node.op} may have state or side effects"
    return None
