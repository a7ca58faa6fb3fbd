"""Runs a 1x1 convolution of a single pixel, as in squeeze-and-excitation, as a matmul.

    conv(x, K)  =  x @ K[0, 0]

oneDNN takes several times as long to start a convolution, and at this size starting is all it does.
"""

from __future__ import annotations

from finalizer.graph.patterns import Match, fixed, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.lower.flat_matmuls import flattened
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, require, rule

_LARGEST_KERNEL_BYTES = 512 << 10  # Beyond it, a convolution gains more by packing it only once.


@rule(op("Conv2D", "x", fixed("kernel")))
def _as_matmul(at: Attempt, found: Match) -> Replacement:
    node, x, kernel = at.node, found["x"], found["kernel"]
    require(node.attr("data_format") == "NHWC" and node.attr("padding") != "EXPLICIT")
    given, shape = require(at.shapes.dims(x)), require(at.shapes.full(kernel))
    require(given[1:] == shape[:3] == (1, 1, shape[2]) and max(node.attr("strides")) == 1)
    require(at.shapes.bytes(kernel) <= _LARGEST_KERNEL_BYTES)
    decline_if(at.workspace.why_kept_as_is(kernel), why_not_regrouped(at.graph.dtype(x)))
    matrix = at.build.reshape(kernel, shape[2:], "kernel")
    matmul = Matmul(node, x, matrix, False, shape[2], shape[3])
    return Replacement(flattened(at, matmul), "it runs as a matmul")


PASS = Pass("single pixel", Numerics.ROUNDING, _as_matmul, Stage.LOWER + 40)
