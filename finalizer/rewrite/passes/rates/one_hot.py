"""Reads rows of a kernel, where the source multiplies it by one-hot vectors.

    one_hot(ids) @ W               =  gather(W, ids)
    sum(one_hot(ids), -2) @ W      =  sum(gather(W, ids), -2)

It also does so for the parts of a concatenation, which then share one look-up. An id that is out
of range reads a row of zeros. A request with many ids for each row keeps the matmul.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from finalizer.graph.dimensions import product
from finalizer.graph.ir import Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.indicators import Indicator, find_indicator
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS
from finalizer.rewrite.guards import Predicate
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rates import sizes
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.rates.split import Part, Split, Terms
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    form_rule,
    require,
)

# With fewer classes for each id, multiplying is as fast as fetching a row and adding it.
_FEWEST_CLASSES = 16


@form_rule(MATMUL_SPELLINGS, Split.match)
def _as_lookups(at: Attempt, split: Split) -> Replacement:
    indicators: dict[Part, Indicator] = {}
    for part in split.parts:  # One part may be declined, and the others rewritten.
        found = find_indicator(at.workspace, part.tensor)
        if isinstance(found, str):
            at.editor.decline(at.node, found)
        elif found and found.depth < _FEWEST_CLASSES:
            at.editor.decline(at.node, f"with {found.depth} classes, a look-up is no faster")
        elif found:
            indicators[part] = found
    require(indicators)
    terms = Terms(at, split, (each for found in indicators.values() for each in found.nodes))
    looked_up, joined = list[Tensor](), dict[Part, Indicator]()
    for part, found in indicators.items():
        if test := _has_few_ids(terms.draft, part, found):
            looked_up.append(terms.guarded(test, _bag(terms, part, found), [part]))
        else:
            joined[part] = found
    looked_up += [_look_up(terms, joined, split.matmul.columns)] if joined else []
    width = sum(part.width for part in indicators)
    detail = f"{width} of the {split.matmul.rows} rows of the kernel are looked up by id"
    return terms.replacement(terms.with_the_rest(looked_up, list(indicators)), detail)


def _has_few_ids(draft: Draft, part: Part, found: Indicator) -> Predicate | None:
    if found.count == 1 or part.width != found.depth:
        return None
    test = sizes.lookups_pay(draft, product(part.leading), found.count, found.depth, part.tensor)
    if not test or not found.needs_an_id:
        return test
    has_ids = draft.build.op("Greater", [draft.size(found.count, part.tensor), 0])
    return replace(test, tensor=draft.build.both(test.tensor, has_ids))


def _ids(draft: Draft, part: Part, found: Indicator, dtype: tf.DType) -> Tensor:
    ids = draft.build.cast(found.ids, dtype)
    ids = draft.reshaped(ids, [*part.leading, found.count], part.tensor)
    return _without_repeats(draft, ids, found.depth) if found.is_set else ids


def _bag(terms: Terms, part: Part, found: Indicator) -> Tensor:
    """On the very rows that the matmul reads where the ids are many, so with no row of zeros."""
    draft, build = terms.draft, terms.build
    dtype = tf.int32 if draft.graph.dtype(found.ids) == tf.int32 else tf.int64
    ids, table = _ids(draft, part, found, dtype), terms.rows(part.start, part.width)
    rows = build.minimum(ids, found.depth - 1, "ids")
    if not found.refuses_negatives:
        rows = build.maximum(rows, 0, "ids")
    counts = build.cast(build.equal(rows, ids, "in_range"), draft.graph.dtype(table))
    rows, counts = build.gather(table, rows, "rows"), build.op("ExpandDims", [counts, -1], "counts")
    # Not a batched matmul, which oneDNN is slow to start.
    return build.op("Sum", [build.mul(rows, counts, "counted"), -2], "sum")


def _look_up(terms: Terms, group: Mapping[Part, Indicator], columns: int) -> Tensor:
    """One table holds each part's rows and then a row of zeros. Each id column has its bounds."""
    draft, build = terms.draft, terms.build
    dtypes = {draft.graph.dtype(found.ids) for found in group.values()}
    dtype = tf.int32 if dtypes == {tf.int32} else tf.int64
    zeros = build.broadcast(build.number(0), [1, columns], "kernel")
    blocks, ids, bounds, start = list[Tensor](), list[Tensor](), list[tuple[int, int, int]](), 0
    for part, found in group.items():
        ids.append(_ids(draft, part, found, dtype))
        block_count = part.width // found.depth
        for first in range(part.start, part.start + part.width, found.depth):
            blocks += [terms.rows(first, found.depth), zeros]
            negative = -1 if found.refuses_negatives else start + found.depth
            width = found.count // block_count if isinstance(found.count, int) else 0
            bounds += [(found.depth, start, negative)] * width
            start += found.depth + 1
    depths, starts, negatives = (build.constant(each, dtype) for each in zip(*bounds, strict=True))
    joined = build.concat(ids, -1, "ids")
    rows = build.minimum(joined, depths, "ids")
    rows = build.add(rows, starts, "ids") if len(blocks) > 2 else rows
    rows = build.where(build.less(joined, 0, "ids"), negatives, rows, "ids")
    found_rows = build.gather(build.concat(blocks, 0, "table"), rows, "rows")
    if draft.dims(rows)[-1] == 1:
        return build.squeeze(found_rows, [-2], "rows")
    return build.op("Sum", [found_rows, -2], "sum")


def _without_repeats(draft: Draft, ids: Tensor, depth: int) -> Tensor:
    """Sorted, and with an id that is out of range in the place of each one that comes again."""
    build, dims = draft.build, draft.dims(ids)
    if dims[-1] == 1:
        return ids
    unused = build.constant(depth, draft.graph.dtype(ids))
    ordered = build.op("TopKV2", [ids, draft.size(dims[-1], ids)], "sorted")
    padding = build.constant([[0, 0]] * (len(dims) - 1) + [[1, 0]], tf.int32)
    padded = build.op("PadV2", [ordered, padding, unused], "previous")
    previous = build.index(padded, [*[slice(None)] * (len(dims) - 1), slice(-1)], "previous")
    result = build.where(build.equal(ordered, previous), unused, ordered, "ids")
    draft.shapes.adopt(ids, result)
    return result


PASS = Pass("one-hot look-up", Numerics.ROUNDING, _as_lookups, Stage.MERGE + 40, needs_finite=True)
