"""Times each rule against its source, on the fuzzer's patterns, with each open size in turn.

`python -m benchmarks.rule_sizes` measures with the process's own oneDNN setting.
"""

import functools
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from fuzzing.canvas import USUAL_SIZES
from fuzzing.patterns import PATTERNS
from fuzzing.programs import Program, Step
from fuzzing.requests import values

from finalizer.base.timing import interleaved
from finalizer.storage.saved_model import open_saved_model

from . import presenting

_SIZES, _WIDTH, _SPELLINGS = (1, 32, 4096), 128, 3
_FIXED_SECONDS, _LIMIT = 20e-6, 1.1
_SECONDS = (0.05, 0.5, 2.0)  # Each further timing is only for what is still over the limit.


def _slowdown(source, result, request) -> float:
    models = {"source": source, "result": result}
    calls = {k: functools.partial(m.run, "serving_default", request) for k, m in models.items()}
    for call in calls.values():
        call()
    for seconds in _SECONDS:
        times = interleaved(calls, seconds).typical()
        if (ratio := (times["result"] - _FIXED_SECONDS) / times["source"]) <= _LIMIT:
            break
    return ratio


def _slowdowns(program: Program, folder: Path) -> Iterator[tuple[str, float, str]]:
    canvas = program.export(folder / "source")
    rules = {each.name for each in program.finalize(folder / "source", folder / "result")}
    names = {axis for each in canvas.inputs for axis in each.axes if isinstance(axis, str)}
    source, result = (open_saved_model(folder / each).load() for each in ("source", "result"))
    with source, result:
        for name, size in ((name, size) for name in sorted(names) if rules for size in _SIZES):
            request = {
                each.name: values(each, USUAL_SIZES | {name: size}, 0) for each in canvas.inputs
            }
            try:
                source.run("serving_default", request)
            except tf.errors.OpError:
                continue
            ratio, (step,) = _slowdown(source, result, request), program.steps
            yield from (
                (rule, ratio, f"{step.pattern} {step.seed}, {name} {size}") for rule in rules
            )


def report(patterns: list[str]) -> str:
    found: dict[str, list[tuple[float, str]]] = {}
    for pattern in patterns:
        print(f"Timing {pattern}", file=sys.stderr)
        for seed in range(_SPELLINGS):
            program = Program((Step(pattern, seed),), width=_WIDTH, eager=False)
            with tempfile.TemporaryDirectory() as scratch:
                for rule, *result in _slowdowns(program, Path(scratch)):
                    found.setdefault(rule, []).append(tuple(result))
    rows = [
        [
            rule,
            str(len(results)),
            f"{max(results)[0]:.2f}",
            "; ".join(f"{where} ({ratio:.2f})" for ratio, where in results if ratio > _LIMIT),
        ]
        for rule, results in sorted(found.items())
    ]
    return presenting.table(["Rule", "Requests", "Worst", f"Over {_LIMIT}"], rows)


if __name__ == "__main__":
    tf.get_logger().setLevel(logging.ERROR)
    print(report(sys.argv[1:] or sorted(PATTERNS)))
