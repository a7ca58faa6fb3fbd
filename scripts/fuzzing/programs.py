"""A random program: a few patterns in a row, exported as a SavedModel and finalized."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import tensorflow as tf

from finalizer.base.errors import FinalizerError
from finalizer.rewrite.options import RewriteOptions
from finalizer.rewrite.passes.base import Editor, Pass
from finalizer.rewrite.passes.lower import flat_matmuls, head_transposes, kernel_layout
from finalizer.rewrite.passes.skip import padding, repeated_rows
from finalizer.rewrite.pipeline import rewrite
from finalizer.runtime.session import plain_config
from finalizer.storage.saved_model import open_saved_model

from .canvas import USUAL_SIZES, Canvas
from .patterns import PATTERNS, masked

v1 = tf.compat.v1


@dataclass(frozen=True)
class Step:
    """`seed` picks the spelling, or a near miss. `place` is a key of `_PLACES`."""

    pattern: str
    seed: int
    place: str = "graph"


@dataclass(frozen=True)
class Program:
    """With `eager`, rules fire though the tensors are too small to be worth it.

    The rules that skip padding and repeats would then wrap nearly every program in guards, and so
    hide the runtime's fusions. They are off, except for their own patterns or with `skips`.
    """

    steps: tuple[Step, ...]
    declared: tuple[tuple[str, int], ...] = ()
    width: int = 16
    eager: bool = True
    exact: bool = False
    tf1_control_flow: bool = False
    request_seed: int = 0
    skips: bool = False

    @classmethod
    def drawn(cls, seed: int) -> "Program":
        """Consecutive seeds begin with each pattern in turn."""
        draw, names = random.Random(seed), sorted(PATTERNS)
        chosen = [names[seed % len(names)], *draw.choices(names, k=draw.choice([0, 0, 1, 1, 2]))]
        places = draw.choices(list(_PLACES), [20, 2, 2, 1, 1, 1, 1], k=len(chosen))
        fixed_share = draw.choice([0, 0.5, 1])
        return cls(
            tuple(Step(n, draw.getrandbits(24), p) for n, p in zip(chosen, places, strict=True)),
            tuple(
                (name, 1 if name == "batch" and draw.random() < 0.5 else size)
                for name, size in USUAL_SIZES.items()
                if draw.random() < fixed_share
            ),
            width=draw.choice([8, 16, 32]),
            eager=draw.random() < 0.8,
            exact=draw.random() < 0.05,
            tf1_control_flow=draw.random() < 0.3,
            request_seed=seed,
            skips=draw.random() < 0.3,
        )

    def simpler(self) -> Iterator["Program"]:
        for index, step in enumerate(self.steps):
            before, after = self.steps[:index], self.steps[index + 1 :]
            if before or after:
                yield replace(self, steps=before + after)
            if step.place != "graph":
                yield replace(self, steps=(*before, replace(step, place="graph"), *after))
        if self.declared:
            yield replace(self, declared=())

    def export(self, folder: Path, avoids_onednn: bool = False) -> Canvas:
        canvas = Canvas(dict(self.declared), self.width)
        canvas.avoids_onednn = avoids_onednn
        with tf.Graph().as_default(), _control_flow(self.tf1_control_flow):
            for step in self.steps:
                canvas.results.append(_PLACES[step.place](canvas, step))
            unread = (each for i, each in enumerate(canvas.results) if i not in canvas.read)
            signature = v1.saved_model.predict_signature_def(
                {each.name: tensor for each, tensor in canvas.inputs.items()},
                {f"output{index}": tf.identity(each) for index, each in enumerate(unread)},
            )
            with v1.Session(config=plain_config()) as session:
                session.run(v1.global_variables_initializer())
                builder = v1.saved_model.Builder(str(folder))
                builder.add_meta_graph_and_variables(
                    session, ["serve"], {"serving_default": signature}
                )
                builder.save()
        return canvas

    def finalize(self, source: Path, folder: Path) -> set[Pass]:
        """With no check, which would hide a fault. Returns the passes that changed the graph."""
        fired, apply = set(), Pass.apply
        skips = self.skips or any(hasattr(masked, step.pattern) for step in self.steps)
        off = (padding.PASS, repeated_rows.PASS) if self.eager and not skips else ()

        def noting(each, workspace):
            if workspace.decisions.broken:  # Any other error would count as one more broken rule.
                raise FinalizerError(str(workspace.decisions.broken))
            if changed := each not in off and apply(each, workspace):
                fired.add(each)
            return changed

        with contextlib.ExitStack() as stack:
            for patch in [(Pass, "apply", noting), *(_EAGER if self.eager else ())]:
                stack.enter_context(mock.patch.object(*patch))
            rewrite(open_saved_model(source), RewriteOptions(exact=self.exact), str(folder))
        return fired


_EAGER = [
    (Editor, "is_preferred", lambda *_, **__: True),
    (flat_matmuls, "_WORTH_RESHAPING_BYTES", 0),
    (head_transposes, "_SHORTEST_ROW", 0),
    (kernel_layout, "_WORTH_BATCHING_BYTES", 0),
    (kernel_layout, "SMALL_BYTES", 0),
    (padding, "_LEAST_SECONDS", 0),
    (repeated_rows, "_LEAST_SECONDS", 0),
]


@contextlib.contextmanager
def _control_flow(is_tf1: bool) -> Iterator[None]:
    if is_tf1:
        v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def _in_graph(canvas: Canvas, step: Step) -> tf.Tensor:
    canvas.random = random.Random(step.seed)
    return PATTERNS[step.pattern](canvas)


def _in_call(canvas: Canvas, step: Step) -> tf.Tensor:
    return v1.wrap_function(lambda: _in_graph(canvas, step), [])()


def _in_branch(canvas: Canvas, step: Step) -> tf.Tensor:
    flag = canvas.input(dtype="bool")
    return tf.cond(flag, lambda: _in_graph(canvas, step), lambda: -_in_graph(canvas, step))


def _in_loop(canvas: Canvas, step: Step) -> tf.Tensor:
    shapes = []

    def body(index, _):
        shapes.append((result := _in_graph(canvas, step)).shape)
        return index + 1, result

    invariants = [tf.TensorShape([]), tf.TensorShape(None)]
    result = tf.while_loop(lambda index, _: index < 2, body, [0, 0.0], invariants)[1]
    result.set_shape(shapes[-1])
    return result


def _in_case(canvas: Canvas, step: Step) -> tf.Tensor:
    """Its other sides answer any request."""
    index, shapes = canvas.input(dtype="int32", count=3), []

    def side():
        shapes.append((result := _in_graph(canvas, step)).shape)
        return result

    def other():
        return tf.ones([size or 1 for size in shapes[0]])

    result = tf.switch_case(index // 2, [side, other, other])
    result.set_shape([None] * (shapes[0].rank - 1) + [shapes[0][-1]])
    return result


def _carried(canvas: Canvas, step: Step) -> tf.Tensor:
    """The pattern takes the loop's variable, for a number of trips that the request gives."""
    canvas.random = random.Random(step.seed)
    start, trips = canvas.rows(), canvas.input(dtype="int32", count=4)

    def body(index, state):
        position = len(canvas.results)
        canvas.results.append(state)
        result = _in_graph(canvas, step)
        del canvas.results[position:]
        canvas.read.discard(position)
        fits = result.shape[1:] == state.shape[1:]
        return index + 1, tf.tanh(result if fits else state + tf.reduce_mean(result))

    invariants = [tf.TensorShape([]), tf.TensorShape([None, start.shape[-1]])]
    return tf.while_loop(lambda index, _: index < trips, body, [0, start], invariants)[1]


def _nested(canvas: Canvas, step: Step) -> tf.Tensor:
    inner = random.Random(step.seed).choice([_in_loop, _in_branch, _carried])
    flag = canvas.input(dtype="bool")
    return tf.cond(flag, lambda: inner(canvas, step), lambda: -inner(canvas, step))


_PLACES = {"graph": _in_graph, "call": _in_call, "branch": _in_branch, "loop": _in_loop}
_PLACES |= {"case": _in_case, "carried": _carried, "nested": _nested}
