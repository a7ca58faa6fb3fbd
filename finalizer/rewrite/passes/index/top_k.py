"""Searches an index in place of all items, for the requests where that is faster.

    top_k(queries @ items)  ~  top_k(queries @ items[shortlist(queries)])

The items stay as they are, for the exact search and for exact scores. The index adds a copy of
them in int8, centroids and links: about two fifths of their size.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from finalizer.graph.ir import Node, Tensor
from finalizer.rewrite import guards
from finalizer.rewrite.analysis.cost import SIZED_BY_VALUE
from finalizer.rewrite.decisions import Indexing, Numerics
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.index import audit
from finalizer.rewrite.passes.index.admission import Admission
from finalizer.rewrite.passes.index.budgets import LARGEST_K, USUAL_K, Budget, budget
from finalizer.rewrite.passes.index.partitions import link_count
from finalizer.rewrite.passes.index.probing import Probe, packed, picked, top, unpacked
from finalizer.rewrite.passes.index.searches import Link, Search, path_to, recognised
from finalizer.rewrite.passes.index.stored import Index, index_for
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, form_rule, require
from finalizer.rewrite.passes.side_requests import at_least, exactly
from finalizer.rewrite.workspace import Workspace

REDUCED = "approximate top-k"
NOT_FASTER = "an index that meets the thresholds would be no faster than the exact search"


def _brute_force(workspace: Workspace, node: Node) -> tuple[Node, list[Link]] | None:
    return path_to(workspace, node.inputs[0]) if workspace.decisions.indexing else None


@form_rule({"TopKV2"}, _brute_force)
def _search_an_index(at: Attempt, found: tuple[Node, list[Link]]) -> Replacement:
    workspace, node, build = at.workspace, at.node, at.build
    indexing, search = require(workspace.decisions.indexing), recognised(at, *found)
    decline_if(at.editor.objection(node), _why_unmeasured(at, indexing))
    require(search.width, NOT_FASTER)
    budgets = [budget(search.count, search.width, k, indexing.effort) for k in range(LARGEST_K + 2)]
    k = USUAL_K if (given := _constant_k(at)) is None else given
    require((usual := budgets[k]).queries, NOT_FASTER)

    index = index_for(at, search, indexing)
    test, results = _probed(at, search, index, budgets)
    general, quick = _exact(at), packed(build, *results)
    if indexing.is_audit:
        quick = audit.audited(at, search.count, quick, _exact(at))
    leading = (at.shapes.dims(search.queries) or ())[:-1]
    predicate = guards.Predicate(
        test,
        true_on=sum((exactly(workspace, each, 1) for each in leading), ()),
        false_on=sum((at_least(workspace, each, usual.queries + 1) for each in leading[-1:]), ()),
    )
    both = at.editor.guard(node, guards.Guard(predicate, quick, general))
    (old_values, old_ids), (values, ids) = at.graph.outputs(node), unpacked(build, both)
    replaced = {
        old_values: values,
        old_ids: build.cast(ids, at.graph.dtype(old_ids), "ids"),
        **{each.tensor: _without_scores(at, search, each) for each in search.shape_readers},
    }
    return Replacement(
        {old: new for old, new in replaced.items() if at.graph.uses(old)},
        _detail(search, usual, k),
        then=lambda _: indexing.is_audit or workspace.reduced_precision.setdefault(REDUCED),
    )


def _why_unmeasured(at: Attempt, indexing: Indexing) -> str | None:
    """Only a threshold on what the search picks says whether it picks well."""
    reached = at.graph.descendants([at.node.name])
    for signature, outputs in at.workspace.model.outputs.items():
        measured = indexing.measured.get(signature, frozenset())
        if not reached.isdisjoint(outputs) and reached.isdisjoint(measured):
            return (
                f"the signature {signature} reads it, and has too few requests, or no such output "
                "under --min-overlap or --min-agreement"
            )
    return None


def _probed(
    at: Attempt, search: Search, index: Index, budgets: list[Budget]
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Whether the index answers the request, and the scores and ids that it finds."""
    build = at.build
    k, scanned, seeds, shortlist, most_rows, partitions = _sizes(at, index, budgets)
    admission = Admission(at, search, most_rows, build.floor_div(scanned, 2))
    queries = build.reshape(search.queries, [-1, search.width], "queries")
    probe = Probe(at, search, index, queries, admission.rows, admission.excluded)
    ids = probe.shortlist(scanned, seeds, shortlist, partitions)
    values, best = top(build, probe.exact_scores(ids), k)
    shape = build.concat([admission.leading, build.reshape(k, [1])], 0)
    values, ids = (
        _viewed(at, search, build.op("Reshape", [each, shape]), k)
        for each in (values, picked(build, ids, best))
    )
    return admission.test, (values, ids)


def _sizes(at: Attempt, index: Index, budgets: list[Budget]) -> list[Tensor]:
    """k, its budget, and a number of partitions such that any so many hold the items to scan."""
    build, smallest_first = at.build, np.cumsum(np.sort(index.partitions.sizes))
    table = [
        (k, *each, int(np.searchsorted(smallest_first, each.scanned)) + 1)
        for k, each in enumerate(budgets)
    ]
    if (k := _constant_k(at)) is not None:
        return list(map(build.integers, table[k]))
    given = build.maximum(build.cast(at.node.inputs[1], tf.int64), 0)
    row = build.gather(build.constant(table, tf.int32), build.minimum(given, len(table) - 1))
    sizes = at.graph[build.op("Unpack", [row], "budget", num=len(table[0]))]
    sizes.tags |= {SIZED_BY_VALUE}
    return at.graph.outputs(sizes)


def _constant_k(at: Attempt) -> int | None:
    """All that are too large for an index count as one."""
    given = at.graph.constant_value(at.node.inputs[1])
    return None if given is None or given.ndim else int(np.clip(given, 0, LARGEST_K + 1))


def _viewed(at: Attempt, search: Search, result: Tensor, k: Tensor) -> Tensor:
    """Reshaped as the scores were on their way to the top-k."""
    build = at.build
    for view in search.views:
        operands = list(view.inputs[1:])
        if view.op == "Reshape":
            last = build.cast(build.reshape(k, [1]), at.graph.dtype(operands[0]))
            operands = [build.concat([build.index(operands[0], [slice(None, -1)]), last], 0)]
        result = build.copy(view, [result, *operands], T=at.graph.dtype(result))
    return result


def _exact(at: Attempt) -> Tensor:
    values = at.build.copy(at.node, at.node.inputs)
    return packed(at.build, values, at.build.cast(Tensor(values.node, 1), tf.int32))


def _without_scores(at: Attempt, search: Search, reader: Node) -> Tensor:
    """What read only the shape of the scores must not have them computed."""
    build = at.build
    leading = build.index(build.op("Shape", [search.queries]), [slice(None, -1)])
    shape = build.concat([leading, build.integers([search.count])], 0, "shape")
    if reader.op == "Shape":
        return build.cast(shape, at.graph.dtype(reader.tensor))
    return build.op("Fill", [shape, build.number(reader.op == "OnesLike")])


def _detail(search: Search, usual: Budget, k: int) -> str:
    scored = usual.scanned + usual.seeds * link_count(search.count, search.width)
    return (
        f"scores {scored:,} of {search.count:,} items for the top {k}, in requests of up to "
        f"{usual.queries:,} queries"
    )


PASS = Pass("top-k index", Numerics.LOSSY, _search_an_index, Stage.QUANTISE + 30)
