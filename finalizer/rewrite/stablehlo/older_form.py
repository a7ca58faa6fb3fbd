"""Writes a module so that TF Serving 2.19 can run it, which it often cannot as JAX writes it."""

from __future__ import annotations

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from finalizer.base.jax_versions import OLDER_STABLEHLO
from finalizer.rewrite.stablehlo.flatten import inline, remove_unused
from finalizer.rewrite.stablehlo.operations import is_static
from finalizer.rewrite.stablehlo.program import Op, Program, name_of, within


def in_older_form(artifact: bytes, version: str) -> bytes | None:
    """None if it is that old already, or holds what the older version cannot say."""
    if stablehlo.get_smaller_version(version, OLDER_STABLEHLO) == version:
        return None
    program = Program(
        stablehlo.deserialize_portable_artifact(ir.Context.current, artifact), OLDER_STABLEHLO
    )
    # That server cannot carry a request's sizes into a composite, so its body takes its place.
    while composites := list(filter(_is_composite_of_free_size, within(program.main))):
        functions = program.functions()
        for op in composites:
            inline(op, functions, "decomposition")
    remove_unused(program)
    try:
        return program.write()
    except ValueError:
        return None


def _is_composite_of_free_size(op: Op) -> bool:
    return name_of(op) == "composite" and not all(map(is_static, [*op.operands, *op.results]))
