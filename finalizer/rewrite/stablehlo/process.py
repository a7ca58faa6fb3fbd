"""Runs a job in a process of its own, so that a crash in the bindings ends only that one."""

from __future__ import annotations

import importlib.util
import os
import pickle
import subprocess
import sys
from typing import overload

from finalizer.rewrite.stablehlo.jobs import Call, Cut, ModuleError, Parts, Summary

_START = (
    "import os, sys; sys.path[:] = sys.argv[1:]; reply = os.dup(1); os.dup2(2, 1); "
    f"from {__name__} import answer; answer(reply)"
)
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
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    try:
        child = subprocess.run(
            command, input=pickle.dumps(job), capture_output=True, timeout=_MOST_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", None) or f"it took over {_MOST_SECONDS} s"
        raise ModuleError(f"the process that reads it did not finish: {cause}") from error
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        has_crashed = child.returncode < 0 or not lines
        cause = f"status {child.returncode}" if has_crashed else lines[-1][:_LONGEST_CAUSE]
        raise ModuleError(f"jaxlib failed on it ({cause})")
    reply = pickle.loads(child.stdout)
    if isinstance(reply, ModuleError):
        raise reply
    return reply


def answer(reply_descriptor: int) -> None:
    """The child's whole life."""
    from finalizer.rewrite.stablehlo.cutting import cut
    from finalizer.rewrite.stablehlo.effort import summarise
    from finalizer.rewrite.stablehlo.flatten import flatten
    from finalizer.rewrite.stablehlo.program import Program, new_context

    job = pickle.load(sys.stdin.buffer)
    reply: Summary | Parts | ModuleError
    with new_context():
        try:
            program = Program.read(job.call if isinstance(job, Cut) else job)
            flatten(program)
            reply = cut(program, job) if isinstance(job, Cut) else summarise(program)
        except ModuleError as error:
            reply = error
        with open(reply_descriptor, "wb") as file:
            pickle.dump(reply, file)
        os._exit(0)  # Freeing the IR would take time, and is one more chance to crash.
