"""Multiplies all the rows of a batch of sequences by a kernel at once.

    x @ W  =  reshape(reshape(x, [-1, k]) @ W, shape(x)[:-1] + [n])

A batched matmul packs the kernel again for each sequence, and is not fused with its bias.
"""

from __future__ import annotations

from finalizer.graph.ir import Tensor
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.canonical import tensordot
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, form_rule, require

_WORTH_RESHAPING_BYTES = 64 << 10


@form_rule({"Einsum"}, Matmul.match, always=True)
def _as_in_the_source(at: Attempt, matmul: Matmul) -> Replacement:
    require(at.node.role == tensordot.ROLE)
    return Replacement(flattened(at, matmul))


@form_rule(MATMUL_SPELLINGS, Matmul.match)
def _flatten(at: Attempt, matmul: Matmul) -> Replacement:
    require(any(size != 1 for size in (at.shapes.dims(matmul.x) or ())[:-2]))
    require(at.shapes.bytes(matmul.kernel) >= _WORTH_RESHAPING_BYTES)
    decline_if(why_not_regrouped(at.graph.dtype(matmul.kernel)))
    return Replacement(flattened(at, matmul), "all sequences share one matmul")


def flattened(at: Attempt, matmul: Matmul) -> Tensor:
    build, x = at.build, matmul.x
    is_matrix = at.shapes.rank(x) == 2
    rows = x if is_matrix else build.reshape(x, [-1, matmul.rows], "rows")
    flat = build.matmul(rows, matmul.kernel, "flat", transpose_b=matmul.is_transposed)
    if is_matrix:
        return flat
    # Sizes taken from x, so that an x of the wrong width fails and is not cut up anew.
    leading = build.op("StridedSlice", [build.op("Shape", [x], "shape"), [0], [-1], [1]], "shape")
    sizes = build.concat([leading, build.integers([matmul.columns])], 0, "shape")
    return build.op("Reshape", [flat, sizes], "sequences")


PASS = Pass("flat product", Numerics.ROUNDING, _as_in_the_source | _flatten, Stage.LOWER + 20)
