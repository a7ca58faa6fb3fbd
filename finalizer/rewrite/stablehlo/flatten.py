"""Brings `main` into a form in which each value's sources are plain to see. Changes no value.

Once calls are inlined, the free sizes and the platform index that each function takes as leading
arguments reach only the ops that really use them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jaxlib.mlir import ir

from finalizer.rewrite.stablehlo.operations import CONTROL_FLOW, is_removable
from finalizer.rewrite.stablehlo.program import (
    Block,
    Op,
    Program,
    Value,
    attributes,
    blocks,
    functions_reached,
    is_token,
    is_used,
    last,
    name_of,
)


def flatten(program: Program) -> None:
    _flatten(program.body, program.functions())
    remove_unused(program)


def _flatten(block: Block, functions: dict[str, Op]) -> None:
    for op in list(block.operations):
        name = name_of(op)
        # Any other attribute says how the call is to be compiled, so that one stays a call.
        if name == "func.call" and attributes(op).keys() == {"callee"}:
            inline(op, functions, "callee")
        elif name in CONTROL_FLOW:
            for inner in blocks(op):
                _flatten(inner, functions)
            if name == "while":
                _stop_carrying_invariants(op)
            elif len({_structure(inner, {}) for inner in blocks(op)}) == 1:
                # JAX lowers an op once for each platform, and often to the same thing.
                _replace_by_body(op, blocks(op)[0])


def inline(call: Op, functions: dict[str, Op], attribute: str) -> None:
    """Puts the body of the function that the attribute names in the place of the op."""
    copy = functions[call.attributes[attribute].value].clone(ir.InsertionPoint(call))
    (body,) = blocks(copy)
    _flatten(body, functions)
    _replace(body.arguments, call.operands)
    _replace_by_body(call, body)
    copy.erase()


def _replace_by_body(op: Op, body: Block) -> None:
    *inner, end = body.operations
    for each in inner:
        each.move_before(op)
    _replace(op.results, end.operands)
    op.erase()


def _replace(olds: Sequence[Value], news: Sequence[Value]) -> None:
    for old, new in zip(list(olds), list(news), strict=True):
        old.replace_all_uses_with(new)


def _structure(block: Block, numbers: dict[Value, int]) -> Hashable:
    """Equal for blocks that do the same to the same values from outside."""
    parts: list[Hashable] = []
    for value in block.arguments:
        numbers[value] = len(numbers)
    for op in block.operations:
        operands = tuple((numbers.get(each), each in numbers or each) for each in op.operands)
        inner = tuple(_structure(each, numbers) for each in blocks(op))
        kinds = tuple(each.type for each in op.results)
        parts.append((name_of(op), tuple(attributes(op).items()), operands, inner, kinds))
        for value in op.results:
            numbers[value] = len(numbers)
    return tuple(parts)


def _stop_carrying_invariants(loop: Op) -> None:
    """JAX passes loop-invariant weights as state. A region can read them from outside instead."""
    test, body = blocks(loop)
    end, given = last(body), list(loop.operands)
    kept = []
    for index, value in enumerate(given):
        places = (test.arguments[index], body.arguments[index], loop.results[index])
        is_invariant = end.operands[index] == body.arguments[index] and not is_token(value)
        if not is_invariant or any(place.type != value.type for place in places):
            kept.append(index)
    if not kept or len(kept) == len(given):
        return
    returned = [end.operands[index] for index in kept]
    ir.Operation.create("stablehlo.return", operands=returned, ip=ir.InsertionPoint(end))
    end.erase()
    new = ir.Operation.create(
        "stablehlo.while",
        results=[loop.results[index].type for index in kept],
        operands=[given[index] for index in kept],
        attributes=attributes(loop),
        regions=2,
        loc=loop.location,
        ip=ir.InsertionPoint(loop),
    )
    for block, region in zip((test, body), new.regions, strict=True):
        for index in reversed(range(len(given))):
            if index not in kept:
                block.arguments[index].replace_all_uses_with(given[index])
                block.erase_argument(index)
        block.append_to(region)
    results = dict(zip(kept, new.results, strict=True))
    _replace(loop.results, [results.get(index, value) for index, value in enumerate(given)])
    loop.erase()


def remove_unused(program: Program) -> None:
    """Removes dead code: unused ops without side effects, and functions that nothing calls."""
    functions = program.functions()
    _remove_unused_ops(program.body, functions)
    needed = {"main", *functions_reached(functions, [program.main])}
    for name in functions.keys() - needed:
        functions[name].erase()


def _remove_unused_ops(block: Block, functions: dict[str, Op]) -> None:
    for op in reversed(list(block.operations)):
        if not any(map(is_used, op.results)) and is_removable(op, functions):
            op.erase()
        elif name_of(op) in CONTROL_FLOW:
            for inner in blocks(op):
                _remove_unused_ops(inner, functions)
