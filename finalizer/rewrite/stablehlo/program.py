"""A module in memory: reading it, finding its parts, and writing it no newer than it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from finalizer.base.jax_versions import stablehlo_version
from finalizer.base.walk import walk
from finalizer.rewrite.stablehlo.jobs import Call, ModuleError

# The bindings' classes.
Op: TypeAlias = Any
Value: TypeAlias = Any
Block: TypeAlias = Any

_SHARDING_RULE = "sdy.sharding_rule"  # How a custom call would be sharded, if it were.


@contextlib.contextmanager
def new_context() -> Iterator[None]:
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        for dialect in (stablehlo, chlo, sdy):
            dialect.register_dialect(context)
        yield


@dataclass
class Program:
    """`main` takes a platform index if there are several platforms, then tokens, then inputs."""

    module: Any
    version: str
    has_platform_index: bool = False

    @classmethod
    def read(cls, call: Call) -> Program:
        if not (version := stablehlo_version(call.module)):
            raise ModuleError("it is not in StableHLO's portable form: export it with a newer JAX")
        newest = stablehlo.get_current_version()
        if stablehlo.get_smaller_version(version, newest) != version:
            raise ModuleError(
                f"it is StableHLO {version}, and this jaxlib reads up to {newest}: upgrade jaxlib"
            )
        module = stablehlo.deserialize_portable_artifact(ir.Context.current, call.module)
        attrs = attributes(module.operation)
        counts = (attrs.get(f"mhlo.num_{kind}") for kind in ("partitions", "replicas"))
        if any(count is not None and count.value > 1 for count in counts):
            raise ModuleError("it is sharded over several devices")
        # Only StableHLO itself can be written in an older version.
        for op in within(module.operation):
            if name_of(op).startswith("sdy."):
                raise ModuleError("it has sharding annotations")
            if _SHARDING_RULE in op.attributes:
                del op.attributes[_SHARDING_RULE]
        program = cls(module, version, call.platforms > 1)
        if (len(program.inputs), len(program.outputs)) != (call.inputs, call.outputs):
            raise ModuleError("finalizer does not know its calling convention")
        return program

    @classmethod
    def empty(cls, version: str) -> Program:
        program = cls(ir.Module.create(), version)
        attrs = {
            "sym_name": ir.StringAttr.get("main"),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
        }
        end = ir.InsertionPoint(program.module.body)
        main = ir.Operation.create("func.func", attributes=attrs, regions=1, ip=end)
        ir.Block.create_at_start(main.regions[0])
        return program

    def write(self) -> bytes:
        """This converts the module in place, so nothing may look at it afterwards."""
        self.module.operation.verify()
        return stablehlo.serialize_portable_artifact(self.module, self.version)

    def functions(self) -> dict[str, Op]:
        return {op.attributes["sym_name"].value: op for op in self.module.body.operations}

    @property
    def main(self) -> Op:
        return ir.SymbolTable(self.module.operation)["main"]

    @property
    def body(self) -> Block:
        return blocks(self.main)[0]

    @property
    def inputs(self) -> list[Value]:
        """The arguments that stand for the TensorFlow op's inputs."""
        return _without_tokens(list(self.body.arguments)[self.has_platform_index :])

    @property
    def outputs(self) -> list[Value]:
        return _without_tokens(last(self.body).operands)

    def return_values(self, values: Sequence[Value]) -> None:
        """Ends `main`, and gives it the type that its arguments and these results make."""
        ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(self.body))
        sides = ([each.type for each in side] for side in (self.body.arguments, values))
        self.main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))


def name_of(op: Op) -> str:
    """Such as `add` or `func.call`."""
    return op.operation.name.removeprefix("stablehlo.")


def attributes(op: Op) -> dict[str, Any]:
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {each.name: each.attr for each in named}


def blocks(op: Op) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def last(block: Block) -> Op:
    return block.operations[len(block.operations) - 1]


def within(op: Op) -> list[Op]:
    """The op, and those in its regions at any depth."""
    return list(walk([op], lambda each: [o for block in blocks(each) for o in block.operations]))


def reads(op: Op) -> list[Value]:
    """Its operands, and the values from outside that its regions use."""
    inner = within(op)
    own = {value for each in inner for value in each.results}
    own.update(value for each in inner for block in blocks(each) for value in block.arguments)
    return list(dict.fromkeys(v for each in inner for v in each.operands if v not in own))


def functions_named(ops: Iterable[Op]) -> list[str]:
    """The functions that the attributes of these ops refer to."""
    values = walk((value for op in ops for value in attributes(op).values()), _items)
    return [value.value for value in values if isinstance(value, ir.FlatSymbolRefAttr)]


def _items(attribute: Any) -> list[Any]:
    if isinstance(attribute, ir.DictAttr):
        return [attribute[index].attr for index in range(len(attribute))]
    return list(attribute) if isinstance(attribute, ir.ArrayAttr) else []


def functions_reached(functions: dict[str, Op], ops: Iterable[Op]) -> list[str]:
    called = functions_named(each for op in ops for each in within(op))
    return list(walk(called, lambda name: functions_named(within(functions[name]))))


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def is_token(value: Value) -> bool:
    return value.type == stablehlo.TokenType.get()


def _without_tokens(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if not is_token(value)]
