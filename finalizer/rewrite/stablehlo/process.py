"""Runs a job in a process of its own, so that a crash in the bindings ends only that one."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import overload

from finalizer.base.child import Child, ChildEnded
from finalizer.rewrite.stablehlo.jobs import Call, Cut, ModuleError, Parts, Summary

_MAIN = "finalizer.rewrite.stablehlo.cutting:answer_jobs"
_MOST_SECONDS = 900
_LONGEST_CAUSE = 200


def require_jaxlib() -> None:
    if importlib.util.find_spec("jaxlib") is None:
        raise ModuleError(
            "reading a JAX module needs Python 3.11 or newer, and pip install 'tf-finalizer[jax]'"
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
        raise ModuleError(f"jaxlib did not finish reading it: {cause}") from error
    if isinstance(reply, ModuleError):
        raise reply
    return reply
