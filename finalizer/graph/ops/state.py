"""Ops that read variables, lookup tables and lists, and TF1 control flow."""

from __future__ import annotations

from finalizer.graph.ops.axis_maps import Axes, along, unchanged
from finalizer.graph.ops.known import Site
from finalizer.graph.ops.records import Change, Kind, Op, define, inputs


def _find(at: Site) -> Axes | None:
    """The default has the shape of a value, so a table of vectors adds an axis."""
    return along(at.rank(1), 1) if at.dims(2) == () else None


_RELAY = Op(Kind.RELAY, hands_on=inputs(1))
define("ReadVariableOp Switch RefSwitch Enter RefEnter Exit NextIteration", _RELAY)
define("Merge", _RELAY, hands_on=inputs(None, to=0))
define("PlaceholderWithDefault", _RELAY, axes=unchanged)  # Unless it is fed.
define("Snapshot", _RELAY, axes=unchanged)

define("LookupTableFind LookupTableFindV2", also=Kind.IN_PLACE | Kind.TABLE_LOOKUP, axes=_find)
define("LookupTableSizeV2", reads_values=False)

define("TensorListFromTensor TensorListGetItem", hands_on=inputs(1), change=Change.CONVERTED)
define("TensorArrayScatterV3 TensorArrayReadV3", hands_on=inputs(2, 3), change=Change.CONVERTED)
