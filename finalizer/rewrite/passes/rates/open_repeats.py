"""Frees the reshape that ends a `tf.repeat` of the signature's size, so that the repeat can move.

    reshape(tile(user), [n, k])  =  reshape(tile(user), [-1, k])    and the request must make n rows

For a user of shape [1, k], TensorFlow writes the left form, which fits only that one row.
"""

from __future__ import annotations

from finalizer.graph.dimensions import product, quotient
from finalizer.graph.patterns import Match, op
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.forms.repeats import find_repeat
from finalizer.rewrite.passes.base import Editor, Pass, Stage
from finalizer.rewrite.passes.rates.draft import Draft
from finalizer.rewrite.passes.rule import (
    Attempt,
    Replacement,
    require,
    rule,
)


@rule(op("Reshape", "x", "shape"))
def _open(at: Attempt, found: Match) -> Replacement:
    x, shape = found["x"], found["shape"]
    before, after = require(at.shapes.dims(x)), require(at.shapes.dims(at.node.tensor))
    require(product(before) != product(after) and at.shapes.sizes_in(shape) == after)
    require(all(isinstance(size, int) and size for size in after[1:]))
    rows = require(quotient(product(before), product(after[1:])))
    require(find_repeat(at.workspace.declared_shapes, at.node.tensor))
    draft = Draft(at, [at.node, at.graph[x]])
    draft.known_sizes[after[0]] = draft.element(shape, 0)
    draft.require_equal(rows, after[0], x)
    return Replacement(draft.checked(draft.reshaped(x, [rows, *after[1:]], x)))


def _run(editor: Editor) -> None:
    _open(editor)
    if editor.changed:
        editor.workspace.forget_shapes()  # The rows are now known by what they are made of.


PASS = Pass("once per request", Numerics.ROUNDING, _run, Stage.ALGEBRA + 40)
