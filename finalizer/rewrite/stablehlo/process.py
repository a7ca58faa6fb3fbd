"""Runs a job in a process of its own, so that a crash in the bindings ends only that one."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import overload

from finalizer.base.child import Child, ChildEnded
from finalizer.rewrite.stablehlo.jobs import Call, Cut, ModuleError, Parts, Summary

_MAIN = f"{__name__}:answer"
_MOST_SECONDS = 900
_LONGEST_CAUSE = 200


def require_jaxlib() -> None:
    if importlib.util.find_spec("jaxlib") is None:
        raise ModuleError(
            "looking inside it needs jaxlib, on Python 3.11 or newer: "
            "pip install 'tf-finalizer[jax]'"
        )


@overload
def run(job: Call) -> Summary: ...
@overload
def run(job: Cut) -> Parts: ...
def run(job: Call | Cut) -> Summary | Parts:
    require_jaxlib()
    try:
        with contextlib.closing(Child(_MAIN)) as child:
            try:
                reply = child.ask(job, _MOST_SECONDS)
            except ChildEnded:
                lines = child.log().strip().splitlines()
                has_traceback = child.status == 1 and lines
                cause = lines[-1][:_LONGEST_CAUSE] if has_traceback else f"status {child.status}"
                raise ModuleError(f"jaxlib failed on it ({cause})") from None
    except OSError as error:
        cause = error.strerror or f"it took over {_MOST_SECONDS} s"
        raise ModuleError(f"the process that reads it did not finish: {cause}") from error
    if isinstance(reply, ModuleError):
        raise reply
    return reply


def answer(jobs: Iterator[Call | Cut]) -> Iterator[Summary | Parts | ModuleError]:
    """Runs in the child, which is killed after one reply: freeing the IR is slow, and may crash."""
    from finalizer.rewrite.stablehlo.cutting import cut
    from finalizer.rewrite.stablehlo.effort import summarise
    from finalizer.rewrite.stablehlo.flatten import flatten
    from finalizer.rewrite.stablehlo.program import Program, new_context

    with new_context():
        for job in jobs:
            try:
                program = Program.read(job.call if isinstance(job, Cut) else job)
                flatten(program)
                yield cut(program, job) if isinstance(job, Cut) else summarise(program)
            except ModuleError as error:
                yield error
