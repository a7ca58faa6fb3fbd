"""Ops that combine or compare the positions along an axis."""

from __future__ import annotations

from finalizer.graph.dimensions import product, product_if_known, quotient
from finalizer.graph.ops.axis_maps import Axes, along, unchanged
from finalizer.graph.ops.known import Dims, Site, needed
from finalizer.graph.ops.records import PLAIN, Kind, Rounding, define, inputs, never

_FLOPS_PER_TOP_K_ELEMENT = 100  # Selection branches, and uses no vector instructions.


def _reduce(at: Site) -> Axes:
    gone = {axis % needed(at.rank() or None) for axis in at.integers(1)}
    axes = enumerate(unchanged(at))
    if at.node.attr("keep_dims"):
        return [1 if axis in gone else each for axis, each in axes]
    return [each for axis, each in axes if axis not in gone]


def _is_over_some_values(at: Site) -> bool:
    before, after = map(at.known.dims, (at.node.inputs[0], at.node.tensor))
    count = before and after is not None and quotient(product(before), product(after))
    return isinstance(count, int) and count > 0


def _product_of_sizes(at: Site) -> Dims:
    return [product_if_known(at.sizes())] if at.integers(1) in ([0], [-1]) else None


def _softmax(at: Site) -> Axes:
    return [*unchanged(at)[:-1], *along(at.rank(), mixes=True)[-1:]]


_REDUCES = PLAIN.but(axes=_reduce)
define("Sum EuclideanNorm All Any", _REDUCES, Kind.REDUCTION)
define("Mean Max Min", _REDUCES, Kind.REDUCTION, keeps_finite=_is_over_some_values)
define("Prod", _REDUCES, Kind.REDUCTION, keeps_finite=never, sizes=_product_of_sizes)
define("Softmax", PLAIN, axes=_softmax)
define("LogSoftmax", PLAIN, axes=_softmax, keeps_finite=never)
define("Cumsum", axes=lambda at: along(at.rank(), mixes=True))

define("ArgMax ArgMin", _REDUCES, ranking=0)
define(
    "TopKV2",
    PLAIN.but(hands_on=inputs(1, to=0), ranking=1),
    axes=lambda at: [*unchanged(at)[:-1], *at.sizes_or_unknown(1, 1)],
    flops=lambda request, node: _FLOPS_PER_TOP_K_ELEMENT * request.elements(node.inputs[0]),
)
define("ApproxTopK", ranking=1)
define("Multinomial", ranking=0)
define("Unique UniqueV2 UniqueWithCounts", hands_on=inputs(1, to=0), rounding=Rounding.STEP)
