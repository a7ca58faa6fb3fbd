"""Counts a module's work for the cost model. A loop's body counts once."""

from __future__ import annotations

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from finalizer.rewrite.stablehlo import operations
from finalizer.rewrite.stablehlo.jobs import Effort, Summary
from finalizer.rewrite.stablehlo.operations import elements, size_of
from finalizer.rewrite.stablehlo.program import Op, Program, Value, name_of, within

_FLOPS_PER_SORTED_ELEMENT = 100
_FREE = (operations.VIEWS - {"transpose"}) | operations.LITERALS | operations.CONTROL_FLOW


def summarise(program: Program) -> Summary:
    ops = within(program.main)
    working = [op for op in ops if len(op.results) and name_of(op) not in _FREE]
    none, one = (
        Effort(*map(sum, zip(*(_effort(op, rows) for op in working), strict=True)))
        for rows in (0, 1)
    )
    positions = {value: index for index, value in enumerate(program.inputs)}
    return Summary(
        once=none,
        per_row=Effort(*(max(0, more - less) for more, less in zip(one, none, strict=True))),
        constant_bytes=sum(map(operations.weight_bytes, ops)),
        returned={i: positions[v] for i, v in enumerate(program.outputs) if v in positions},
        has_loop=any(name_of(op) == "while" for op in ops),
    )


def _effort(op: Op, rows: int) -> Effort:
    name, result = name_of(op), op.results[0]
    if name in ("gather", "dynamic_gather", "dynamic_slice", "real_dynamic_slice"):
        return Effort(0, 0, size_of(result, rows))
    is_unfused = name in operations.UNFUSED or name == "custom_call"
    read = sum(size_of(each, rows) for each in op.operands if is_unfused or _is_in_memory(each))
    return Effort(int(is_unfused), _flops(op, rows), read)


def _is_in_memory(value: Value) -> bool:
    """XLA fuses a run of elementwise ops, which then reads only what comes from elsewhere."""
    if isinstance(value.owner, ir.Block):
        return True
    return name_of(value.owner) in operations.UNFUSED or bool(operations.weight_bytes(value.owner))


def _flops(op: Op, rows: int) -> int:
    name, produced = name_of(op), elements(op.results[0], rows)
    if name == "dot_general":
        axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        shape = op.operands[0].type.shape
        return 2 * produced * math.prod(max(1, shape[a]) for a in axes.lhs_contracting_dimensions)
    if name == "convolution":
        axis = stablehlo.ConvDimensionNumbers(
            op.attributes["dimension_numbers"]
        ).kernel_output_feature_dimension
        kernel = op.operands[1]
        return 2 * produced * elements(kernel) // max(1, kernel.type.shape[axis])
    if name == "sort" or (name == "composite" and "top_k" in op.attributes["name"].value):
        return _FLOPS_PER_SORTED_ELEMENT * elements(op.operands[0], rows)
    return max([produced, *(elements(each, rows) for each in op.operands)])
