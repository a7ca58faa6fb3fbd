"""Which requests the index answers. All others get the source's own search, errors included."""

from __future__ import annotations

import functools

import tensorflow as tf

from finalizer.graph.ir import Tensor
from finalizer.rewrite.passes.index.searches import SCALES, SCATTER, Link, Search
from finalizer.rewrite.passes.rule import Attempt


class Admission:
    """`test` holds for 1 to `most_rows` finite queries, with at most `most_excluded` items each.

    `excluded` has each mask as booleans by item, with the number of its batch axes.
    """

    def __init__(
        self, at: Attempt, search: Search, most_rows: Tensor, most_excluded: Tensor
    ) -> None:
        self._at, self._search, build = at, search, at.build
        self._tests: list[Tensor] = []
        shape = build.op("Shape", [search.queries], "shape")
        self.leading = build.index(shape, [slice(None, -1)], "leading")
        self.rows = build.op("Prod", [self.leading, 0], "rows")
        is_few = build.both(build.less(0, self.rows), build.at_least(most_rows, self.rows))
        # The tests run for every request, so they read no row of one that is too large.
        self._tested_rows = build.where(is_few, self.rows, 0, "tested_rows")
        width = build.gather(shape, (at.shapes.rank(search.queries) or 0) - 1)
        self._tests += [is_few, build.equal(width, search.width)]
        self._require_finite(search.queries)
        for step in search.steps:
            for operand in (each for each in step.operands if not at.workspace.is_fixed(each)):
                self._require_shape(operand)
                self._require_finite(operand)
                if step.op in SCALES:
                    self._require_all(build.less(0, operand))
        self._most_excluded = build.floor_div(most_excluded, max(1, len(search.exclusions)))
        self.excluded = [self._excluded_by(each) for each in search.exclusions]
        self.test = functools.reduce(build.both, self._tests)

    def _excluded_by(self, link: Link) -> tuple[Tensor, int]:
        """A mask may lower a few scores. One that raises any, or lowers many, needs them all."""
        build, node = self._at.build, link.node
        operands = [each for at, each in enumerate(node.inputs) if at != link.position]
        if node.op == SCATTER:
            return self._scattered(*operands), 1
        for each in operands:
            self._require_shape(each)
        mask, *fill = (self._tested(each) for each in operands)
        if node.op == "SelectV2":
            self._require_all(build.at_least(0, fill[0]))
            is_excluded = mask if link.position == 2 else build.op("LogicalNot", [mask])
        else:
            neutral = int(node.op == "Mul")
            lower, upper = (neutral, mask) if node.op == "Sub" else (mask, neutral)
            self._require_all(build.at_least(upper, lower))
            is_excluded = build.less(lower, upper, "excluded")
        batch_dims = int(self._has_rows(operands[0]))
        # A mask of another shape fails its own test, and must not fail this one with an error.
        counts = build.op("Sum", [build.cast(self._as_matrix(is_excluded), tf.int32), 1], "counts")
        self._require_all(build.at_least(self._most_excluded, counts))
        if self._declared(operands[0])[-1:] in ((), (1,)):  # It masks whole rows.
            self._require_all(build.equal(counts, 0))
            shape = build.op("Pack", [self.rows if batch_dims else 1, self._search.count])
            is_excluded = build.op("BroadcastTo", [is_excluded, shape])
        return is_excluded if batch_dims else build.reshape(is_excluded, [-1]), batch_dims

    def _scattered(self, positions: Tensor, values: Tensor) -> Tensor:
        """The same op on booleans, so that it refuses the same positions."""
        build = self._at.build
        width = build.index(build.op("Shape", [positions]), [slice(-1, None)])
        self._require_all(build.equal(width, 2))  # Otherwise it replaces whole rows.
        self._require_all(build.at_least(0, values))
        self._tests.append(build.at_least(self._most_excluded, build.op("Size", [values])))
        no, yes = (build.constant(each, tf.bool) for each in (False, True))
        blank = build.op("Fill", [build.op("Pack", [self.rows, self._search.count]), no])
        marks = build.op("Fill", [build.op("Shape", [values]), yes])
        return build.op(SCATTER, [blank, positions, marks], "excluded")

    def _declared(self, operand: Tensor) -> tuple[int | None, ...]:
        """The shape that it usually has. `_require_shape` makes sure of it."""
        known = self._at.workspace.declared_shapes.partial(operand)
        return (None,) * (self._at.shapes.rank(operand) or 0) if known is None else known

    def _has_rows(self, operand: Tensor) -> bool:
        return len(sizes := self._declared(operand)) == 2 and sizes[0] != 1

    def _tested(self, operand: Tensor) -> Tensor:
        build = self._at.build
        if not self._has_rows(operand):
            return operand
        end = build.reshape(self._tested_rows, [1])
        return build.op("StridedSlice", [operand, [0], end, [1]], "tested")

    def _as_matrix(self, mask: Tensor) -> Tensor:
        for _ in range(2 - (self._at.shapes.rank(mask) or 0)):
            mask = self._at.build.op("ExpandDims", [mask, 0])
        return mask

    def _require_shape(self, operand: Tensor) -> None:
        """Any other shape would broadcast the scores, or fail to."""
        build, declared = self._at.build, self._declared(operand)
        full = [self.rows, build.integers(self._search.count)][2 - len(declared) :]
        one = build.integers(1)
        if sizes := [one if size == 1 else each for size, each in zip(declared, full, strict=True)]:
            self._require_all(build.equal(build.op("Shape", [operand]), build.op("Pack", sizes)))

    def _require_finite(self, values: Tensor) -> None:
        squares = self._at.build.op("L2Loss", [values], "squares")
        self._tests.append(self._at.build.op("IsFinite", [squares], "is_finite"))

    def _require_all(self, holds: Tensor) -> None:
        self._tests.append(self._at.build.op("All", [self._at.build.reshape(holds, [-1]), 0]))
