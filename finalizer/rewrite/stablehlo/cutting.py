"""Writes a module for each group of weights-only ops, and the live one that reads their results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from jaxlib.mlir import ir

from finalizer.base.jax_versions import OLDER_STABLEHLO
from finalizer.rewrite.stablehlo import older_form, operations
from finalizer.rewrite.stablehlo.border import Border, Group
from finalizer.rewrite.stablehlo.effort import summarise
from finalizer.rewrite.stablehlo.flatten import flatten, remove_unused
from finalizer.rewrite.stablehlo.jobs import Call, Cut, ModuleError, Parts, Piece, Source, Summary
from finalizer.rewrite.stablehlo.program import (
    Op,
    Program,
    Value,
    attributes,
    blocks,
    functions_reached,
    is_token,
    is_used,
    last,
    new_context,
    reads,
    within,
)

_ALIAS = "tf.aliasing_output"  # It names a result by its position, and only a whole program obeys.


def answer_jobs(jobs: Iterator[Call | Cut]) -> Iterator[Summary | Parts | ModuleError]:
    """Runs in the child, which is killed after one reply: freeing the IR is slow, and may crash."""
    with new_context():
        for job in jobs:
            try:
                program = Program.read(job.call if isinstance(job, Cut) else job)
                flatten(program)
                yield _cut(program, job) if isinstance(job, Cut) else summarise(program)
            except ModuleError as error:
                yield error


def _cut(program: Program, job: Cut) -> Parts:
    _keep_outputs(program, job.used)
    border = Border(program, job)
    sources = {value: Source(None, index) for index, value in enumerate(program.inputs)}
    pieces, constants = [], []
    for group in border.groups:
        pieces.append(_piece(program, group, sources))
        constants.append(_constants(group.ops))
        sources |= {value: Source(group.name, index) for index, value in enumerate(group.results)}
    stored = [value for group in border.groups if group.is_border for value in group.results]
    inputs = _take_as_inputs(program, stored, sources, job.weights)

    counted = set(_constants(within(program.main)))
    for index, held in enumerate(constants):
        released = sum(size for value, size in held.items() if value not in counted)
        pieces[index] = dataclasses.replace(pieces[index], released_bytes=released)
        counted.update(held)
    summary, end = summarise(program), last(program.body)
    has_effects = any(map(is_token, end.operands))
    if len(program.body.operations) == 1 and not has_effects:
        outputs = [inputs[position] for position in summary.returned.values()]
        if all(each.piece or each.position in job.weights for each in outputs):
            return Parts(pieces, None, summary, outputs, border.kept, has_effects)
    live = program.write()
    older = older_form.in_older_form(live, program.version)
    version = OLDER_STABLEHLO if older else None
    return Parts(pieces, older or live, summary, inputs, border.kept, has_effects, version)


def _constants(ops: list[Op]) -> dict[ir.Attribute, int]:
    """The size of each large one, by its value, which outlives the op."""
    return {op.attributes["value"]: size for op in ops if (size := operations.weight_bytes(op))}


def _keep_outputs(program: Program, used: tuple[int, ...]) -> None:
    values = list(last(program.body).operands)
    tokens = sum(map(is_token, values))
    kept = [*range(tokens), *(tokens + index for index in used)]
    if (described := attributes(program.main).get("res_attrs")) is not None:
        program.main.attributes["res_attrs"] = ir.ArrayAttr.get([described[i] for i in kept])
    last(program.body).erase()
    program.return_values([values[index] for index in kept])
    remove_unused(program)


def _piece(program: Program, group: Group, sources: dict[Value, Source]) -> Piece:
    """It has no locations, so that the same work in two signatures gives the same bytes."""
    piece, nowhere = Program.empty(program.version), ir.Location.unknown()
    body, copies, inputs = piece.body, dict[Value, Value](), []
    for op in group.ops:
        for value in reads(op):
            if value not in copies:
                copies[value] = body.add_argument(value.type, nowhere)
                inputs.append(sources[value])
        copy = op.clone(ir.InsertionPoint(body))
        for inner in within(copy):
            for index, value in enumerate(list(inner.operands)):
                inner.operands[index] = copies.get(value, value)
        copies.update(zip(op.results, copy.results, strict=True))
    piece.return_values([copies[value] for value in group.results])
    functions = program.functions()
    for name in functions_reached(functions, group.ops):
        functions[name].clone(ir.InsertionPoint(piece.module.body))
    for op in within(piece.module.operation):
        op.location = nowhere
        for argument in (each for block in blocks(op) for each in block.arguments):
            argument.set_location(nowhere)
    outputs = [(operations.stored_dtype(v) or "", tuple(v.type.shape)) for v in group.results]
    summary = summarise(piece)
    return Piece(group.name, piece.write(), summary, inputs, outputs, 0)


def _take_as_inputs(
    program: Program, stored: list[Value], sources: dict[Value, Source], weights: frozenset[int]
) -> list[Source]:
    """Makes arguments of the stored values, and drops the weights that nothing reads then."""
    main, body = program.main, program.body
    first = len(body.arguments) - len(program.inputs)
    inputs = [sources[value] for value in [*program.inputs, *stored]]
    described = [
        {each[i].name: each[i].attr for i in range(len(each)) if each[i].name != _ALIAS}
        for each in attributes(main).get("arg_attrs", ())
    ]
    for value in stored:
        value.replace_all_uses_with(body.add_argument(value.type, value.location))
    described += [{}] * (len(body.arguments) - len(described))
    remove_unused(program)
    for index, source in reversed(list(enumerate(inputs))):
        is_weight = source.piece or source.position in weights
        if is_weight and not is_used(body.arguments[first + index]):
            body.erase_argument(first + index)
            del inputs[index], described[first + index]
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in described])
    values = list(last(body).operands)
    last(body).erase()
    program.return_values(values)
    return inputs
