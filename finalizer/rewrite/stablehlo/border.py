"""Finds the weights-only ops of a flat `main`, and groups them by the result that they lead to.

Each group becomes a module of its own, so that the plan can take or leave each result. Work that
several results share is a group too, and is then done once.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from finalizer.rewrite.stablehlo import operations
from finalizer.rewrite.stablehlo.jobs import Cut
from finalizer.rewrite.stablehlo.operations import size_of
from finalizer.rewrite.stablehlo.program import (
    Block,
    Op,
    Program,
    Value,
    blocks,
    is_used,
    name_of,
    reads,
    within,
)

_COSTLY = operations.TRANSCENDENTAL | operations.UNFUSED | {"while"}


@dataclass
class Group:
    """`ops` end with the one whose `results` are read elsewhere: by requests, if `is_border`."""

    name: str
    is_border: bool
    results: list[Value]
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class _Fixed:
    """A weights-only op. It `is_computed` if there is more behind it than views of stored values.

    XLA folds or fuses cheap arithmetic on literals, so that is not `is_worthwhile`.
    """

    op: Op
    name: str
    reads: list[Value]
    is_computed: bool
    is_worthwhile: bool
    size: int


class Border:
    """`groups` come after those that they read. `kept` says why an op on weights stays live."""

    def __init__(self, program: Program, job: Cut) -> None:
        self._job, self._functions = job, program.functions()
        inputs = program.inputs
        self._weights = {inputs[i] for i in job.weights if operations.is_static(inputs[i])}
        self._literals: set[Value] = set()
        self._costly: set[Value] = set()
        self._computed: set[Value] = set()
        self._by_platform = set(list(program.body.arguments)[: program.has_platform_index])
        self._fixed: list[_Fixed] = []
        self._wanted: set[Value] = set()
        self._count = 0
        self.kept: dict[str, str] = {}
        self._scan(program.body, is_guarded=False)
        self.groups = self._grouped(self._walk_back())

    def _is_fixed(self, value: Value) -> bool:
        return value in self._weights or value in self._literals

    def _scan(self, block: Block, is_guarded: bool) -> None:
        for op in block.operations:
            self._count += 1
            name, read = f"{name_of(op)}_{self._count}", reads(op)
            if len(op.results) and all(self._is_fixed(v) or v in self._by_platform for v in read):
                if not (reason := self._why_live(op, read, is_guarded)):
                    self._note_fixed(op, name, read)
                    continue
                if not self._weights.isdisjoint(read):
                    self.kept[name] = reason
                elif not self._by_platform.isdisjoint(read):
                    self._by_platform.update(op.results)
            self._wanted.update(op.operands)
            for inner in blocks(op) if name_of(op) in operations.CONTROL_FLOW else ():
                self._scan(inner, is_guarded=True)

    def _why_live(self, op: Op, read: list[Value], is_guarded: bool) -> str | None:
        if reason := operations.why_not_movable(op, self._functions):
            return reason
        if not self._by_platform.isdisjoint(read):
            return "it depends on the platform (CPU, GPU or TPU) that runs the module"
        if is_guarded and any(name_of(each) == "while" for each in within(op)):
            return "it is a loop inside a branch or loop, and might never end if run outside it"
        if not all(map(operations.is_static, op.results)):
            return "its size is not known until it is computed"
        return None

    def _note_fixed(self, op: Op, name: str, read: list[Value]) -> None:
        kind, size = name_of(op), sum(map(size_of, op.results))
        on_weights = not self._weights.isdisjoint(read) or bool(operations.weight_bytes(op))
        is_costly = kind in _COSTLY or not self._costly.isdisjoint(read)
        is_view = kind in operations.VIEWS and self._computed.isdisjoint(read)
        is_computed = kind not in operations.LITERALS and not is_view
        (self._weights if on_weights else self._literals).update(op.results)
        self._costly.update(op.results if is_costly else ())
        self._computed.update(op.results if is_computed else ())
        is_worthwhile = on_weights or (is_costly and size > operations.SMALL_BYTES)
        self._fixed.append(_Fixed(op, name, read, is_computed, is_worthwhile, size))

    def _walk_back(self) -> set[_Fixed]:
        """The ops to store. In place of one that is not stored, requests read its operands."""
        border, wanted, only = set(), self._wanted, self._job.only
        too_large: dict[Value, int] = {}
        for each in reversed(self._fixed):
            results = list(each.op.results)
            if wanted.isdisjoint(results):
                continue
            # What leads to a refused result, and is as large, is no better to store.
            limits = [too_large[value] for value in results if value in too_large]
            limits += [each.size] if each.name in self._job.refused else []
            is_allowed = all(each.size < n for n in limits) and (only is None or each.name in only)
            if is_allowed and self._can_end_a_group(each):
                border.add(each)
            else:
                wanted.update(each.reads)
                too_large |= dict.fromkeys(each.reads, min(limits)) if limits else {}
        return border

    def _can_end_a_group(self, each: _Fixed) -> bool:
        used = list(filter(is_used, each.op.results))
        if not each.is_worthwhile or not all(map(operations.stored_dtype, used)):
            return False
        kind = name_of(each.op)
        readers = {name_of(use.owner) for value in used for use in value.uses}
        if kind == "transpose":  # A matmul reads its operand either way round.
            return readers != {"dot_general"}
        if kind == "reshape":
            return each.is_computed and readers == {"func.return"}
        return each.is_computed and not kind.startswith("broadcast")

    def _grouped(self, border: set[_Fixed]) -> list[Group]:
        groups: dict[str, Group] = {}
        needed_by: dict[Value, set[str]] = {}
        for each in reversed(self._fixed):
            results = list(each.op.results)
            owners = set[str]().union(*(needed_by.get(value, ()) for value in results))
            is_shared = len(owners) > 1 and each.name not in self._job.refused
            if each in border or (is_shared and self._can_end_a_group(each)):
                read = [value for value in results if value in needed_by or value in self._wanted]
                groups[each.name] = Group(each.name, each in border, read)
                owners = {each.name}
            for name in owners:
                groups[name].ops.append(each.op)
            for value in each.reads if owners else ():
                needed_by.setdefault(value, set()).update(owners)
        for group in groups.values():
            group.ops.reverse()
        return list(reversed(groups.values()))
