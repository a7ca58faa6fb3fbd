"""Transposed convolutions, and the ops with which TensorFlow spells a dilation."""

from __future__ import annotations

import math

from finalizer.graph.ir import Node
from finalizer.graph.ops.axis_maps import Axes
from finalizer.graph.ops.known import Site
from finalizer.graph.ops.records import Sized, always, define

TRANSPOSED_CONVOLUTIONS = frozenset({"Conv2DBackpropInput", "Conv3DBackpropInputV2"})


def _given_sizes(at: Site) -> Axes | None:
    return [*at.sizes()] if len(at.sizes()) == len(at.node.attr("strides")) else None


def _transposed_flops(request: Sized, node: Node) -> int:
    return 2 * request.elements(node.inputs[2]) * math.prod(request.shape(node.inputs[1])[:-1])


for _name in sorted(TRANSPOSED_CONVOLUTIONS):
    define(_name, axes=_given_sizes, keeps_finite=always, flops=_transposed_flops)
define("SpaceToBatchND BatchToSpaceND", keeps_finite=always)
