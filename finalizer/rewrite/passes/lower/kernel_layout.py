"""Stores a kernel the way round that the CPU's matmul reads fastest.

    matmul(x, K, transpose_b=True)  =  matmul(x, K')     with K' = transpose(K) stored

TensorFlow repacks a transposed kernel on every request, which can take longer than the matmul.
A kernel that must stay transposed goes to the batched op, which oneDNN runs faster that way round.
"""

from __future__ import annotations

from finalizer.graph.ir import Node
from finalizer.rewrite.analysis.weights_only import SMALL_BYTES
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.matmuls import MATMUL_SPELLINGS, Matmul, why_not_regrouped
from finalizer.rewrite.passes.base import Pass, Stage
from finalizer.rewrite.passes.rule import Attempt, Replacement, decline_if, form_rule, require

_WORTH_BATCHING_BYTES = 1 << 20


@form_rule(MATMUL_SPELLINGS, Matmul.match)
def _store_untransposed(at: Attempt, matmul: Matmul) -> Replacement:
    workspace, kernel = at.workspace, matmul.kernel
    require(matmul.is_transposed and at.shapes.bytes(kernel) > SMALL_BYTES)

    def is_alike(user: Node) -> bool:
        other = Matmul.match(workspace, user)
        return other is not None and other.is_transposed and other.kernel == kernel

    at.require_own_kernel(kernel, is_alike)
    decline_if(workspace.why_kept_as_is(kernel), why_not_regrouped(at.graph.dtype(kernel)))
    result = matmul.with_operands(at.build, matmul.x, at.build.transpose(kernel))
    detail = f"the kernel is stored as {matmul.rows}x{matmul.columns}, not transposed"
    return Replacement(result, detail)


@form_rule({"MatMul"}, Matmul.match)
def _as_batched(at: Attempt, matmul: Matmul) -> Replacement:
    require(matmul.is_transposed and at.shapes.bytes(matmul.kernel) >= _WORTH_BATCHING_BYTES)
    decline_if(why_not_regrouped(at.graph.dtype(matmul.kernel)))
    rows = at.build.op("ExpandDims", [matmul.x, 0], "rows")
    batched = at.build.op("BatchMatMulV2", [rows, matmul.kernel], "batched", adj_y=True)
    return Replacement(at.build.squeeze(batched, [0], "rows"))


PASS = Pass("layout", Numerics.ROUNDING, _store_untransposed, Stage.LOWER + 30)
BATCHED = Pass("layout", Numerics.ROUNDING, _as_batched, Stage.FUSE + 70)
