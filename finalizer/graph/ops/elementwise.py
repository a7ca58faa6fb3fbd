"""Ops that compute each element on its own: arithmetic, comparisons, choices and text."""

from __future__ import annotations

import operator
from typing import Any

import tensorflow as tf

from finalizer.graph.dimensions import product_if_known
from finalizer.graph.ir import Node
from finalizer.graph.ops.axis_maps import Along, Axes, aligned, along, unchanged
from finalizer.graph.ops.known import Dims, Site, integers_in
from finalizer.graph.ops.records import PLAIN, Change, Kind, Rounding, always, define, inputs, never


def _broadcast(at: Site) -> Axes | None:
    if at.node.attr("incompatible_shape_error") is False:  # The result may be one boolean.
        return None
    return aligned([at.rank(each) for each in range(len(at.node.inputs))])


def _same_shape(at: Site) -> Axes:
    """The other inputs have the shape of the first, or are scalars."""
    shaped = (i for i, each in enumerate(at.node.inputs) if at.known.dims(each))
    return along(at.rank(), *shaped)


def _select(at: Site) -> Axes:
    """The condition is a scalar, or has a value for each row, or one for each element."""
    covered = len(at.known.dims(at.node.inputs[0]) or ())
    return [*along(at.rank(1), 1, 2, 0)[:covered], *along(at.rank(1), 1, 2)[covered:]]


def _bias_add(at: Site) -> Axes:
    channels = 1 if at.node.attr("data_format") == "NCHW" else at.rank() - 1
    return [Along(((0, i), (1, 0)) if i == channels else ((0, i),)) for i in range(at.rank())]


def _bitcast(at: Site) -> Axes | None:
    return unchanged(at) if at.node.attr("T").size == at.node.attr("type").size else None


def _on_integers(node: Node) -> bool:
    return node.attr("T").is_integer


def _is_square_or_cube(at: Site) -> bool:
    power = at.known.graph.constant_value(at.node.inputs[1])
    return power is not None and power.tolist() in (2, 3)


def _cast_sizes(at: Site) -> Dims:
    fits = all(not isinstance(size, int) or abs(size) < 2**31 for size in at.sizes())
    return at.sizes() if fits and at.node.attr("DstT") in (tf.int32, tf.int64) else None


def _multiplied_sizes(at: Site) -> Dims:
    pairs = zip(at.sizes(0), at.sizes(1), strict=True)
    return list(map(product_if_known, pairs)) if len(at.sizes(0)) == len(at.sizes(1)) else None


def _added_sizes(at: Site) -> Dims:
    """Transformers add the length of a cache that they do not have."""
    first, second = at.sizes(0), at.sizes(1)
    return first if second == (0,) else second if first == (0,) else None


def _pinned_size(at: Site) -> Dims:
    """How `bincount` spells a length that is both the least and the greatest."""
    known, inner = at.known, at.known.graph[at.node.inputs[1]]
    if inner.op != "Maximum" or inner.name in known.graph.fed or known.dims(at.node.tensor) != ():
        return None
    return at.integers(0) if at.integers(0) == integers_in(known, inner.inputs[0]) else None


PER_ELEMENT = PLAIN.but(Kind.IN_PLACE | Kind.BROADCASTING, axes=_broadcast, is_exact=True)
_EXACT = PER_ELEMENT.but(Kind.ELEMENTWISE)
_APPROXIMATE = _EXACT.but(is_exact=False)
_STEP = _EXACT.but(rounding=Rounding.STEP)
_CONVERTS: dict[str, Any] = {"hands_on": inputs(1), "change": Change.CONVERTED}

define("Neg Square LeakyRelu Relu6 LogicalNot", _EXACT)
define("Abs Relu", _EXACT, **_CONVERTS)
define("Cos Sin Elu Selu Erf Erfc Sigmoid Tanh Softplus Softsign", _APPROXIMATE)
define("Exp Expm1 Log Log1p Reciprocal Sqrt Rsqrt DivNoNan", _APPROXIMATE, keeps_finite=never)
define("Pow", _APPROXIMATE, can_fail=_on_integers, keeps_finite=_is_square_or_cube)
define("Ceil Floor Round", _STEP, **_CONVERTS)
define("Rint", PER_ELEMENT, rounding=Rounding.STEP, **_CONVERTS)
define("Sign", _STEP)
define("IsNan IsFinite", _EXACT, rounding=Rounding.IGNORED)
define("IsInf", PER_ELEMENT, rounding=Rounding.IGNORED)
define(
    "Cast",
    _EXACT.but(**_CONVERTS),
    keeps_finite=lambda at: at.node.attr("SrcT") != tf.float64,
    sizes=_cast_sizes,
)

_SCALES = _EXACT.but(hands_on=inputs(2), change=Change.SCALED)
_CLIPS = _EXACT.but(Kind.COMMUTATIVE, hands_on=inputs(2), change=Change.CONVERTED)
define("Add AddV2", _SCALES, Kind.COMMUTATIVE, at_extremes=operator.add, sizes=_added_sizes)
define("Sub", _SCALES, at_extremes=operator.sub)
define("Mul", _SCALES, Kind.COMMUTATIVE, at_extremes=operator.mul, sizes=_multiplied_sizes)
define("Maximum", _CLIPS, at_extremes=max)
define("Minimum", _CLIPS, at_extremes=min, sizes=_pinned_size)
define("SquaredDifference", _EXACT, Kind.COMMUTATIVE)
define("BitwiseAnd", PER_ELEMENT)
define("AddN", PLAIN, Kind.IN_PLACE, axes=_same_shape)
define("ClipByValue", PLAIN, Kind.IN_PLACE, axes=_same_shape, **_CONVERTS)
define("BiasAdd", PLAIN, axes=_bias_add)

_DIVIDES = PER_ELEMENT.but(can_fail=_on_integers, keeps_finite=never, is_exact=False)
_SCALES_DOWN = _DIVIDES.but(hands_on=inputs(1), change=Change.SCALED)
define("RealDiv", _SCALES_DOWN, Kind.ELEMENTWISE)
define("FloorDiv FloorMod", _SCALES_DOWN, Kind.ELEMENTWISE, rounding=Rounding.STEP)
define("Mod", _SCALES_DOWN, is_movable=never, rounding=Rounding.STEP)
define("TruncateDiv TruncateMod", _DIVIDES, is_movable=never, rounding=Rounding.STEP)
define("Div", _DIVIDES, is_movable=never)

define("Less", _STEP, Kind.COMPARISON, at_extremes=operator.lt)
define("LessEqual", _STEP, Kind.COMPARISON, at_extremes=operator.le)
define("Greater", _STEP, Kind.COMPARISON, at_extremes=operator.gt)
define("GreaterEqual", _STEP, Kind.COMPARISON, at_extremes=operator.ge)
define("Equal NotEqual", PER_ELEMENT, Kind.COMMUTATIVE | Kind.COMPARISON, rounding=Rounding.STEP)
define("LogicalAnd", _EXACT, at_extremes=min)
define("LogicalOr", _EXACT, at_extremes=max)
define("SelectV2", _EXACT, Kind.SELECT, hands_on=inputs(1, 3))
define("Select", PLAIN, Kind.IN_PLACE | Kind.SELECT, axes=_select, hands_on=inputs(1, 3))
define("Bucketize", PER_ELEMENT, rounding=Rounding.STEP)

_CHECKS = PER_ELEMENT.but(is_movable=never, can_fail=always, keeps_finite=never)
define("StringToHashBucket StringToHashBucketFast StringToHashBucketStrong", PER_ELEMENT, Kind.HASH)
define("AsString", PER_ELEMENT, rounding=Rounding.STEP, **_CONVERTS)
define("StringToNumber", _CHECKS, **_CONVERTS)
define("CheckNumerics", _CHECKS, Kind.KEEPS_CHANNELS, hands_on=inputs(1))
define("StringLower StringUpper StringStrip DecodeBase64", axes=unchanged, **_CONVERTS)
define("StaticRegexReplace RegexReplace", axes=_same_shape, **_CONVERTS)
define("StringSplit StringSplitV2", hands_on=inputs(1, to=1), change=Change.CONVERTED)

define("Bitcast", axes=_bitcast, rounding=Rounding.STEP)
define("ApproximateEqual Where HistogramFixedWidth", rounding=Rounding.STEP)
define("BoostedTreesBucketize", rounding=Rounding.STEP)
define("LowerBound UpperBound", also=Kind.COMPARISON, rounding=Rounding.STEP)
