"""Runs programs against their finalized forms, and shrinks those that differ."""

import contextlib
import functools
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.base import Pass
from finalizer.rewrite.passes.fold import matrix_chains
from finalizer.rewrite.passes.hoist import modules
from finalizer.rewrite.passes.images import channels_last
from finalizer.rewrite.passes.lower import barriers, keep_nan
from finalizer.rewrite.passes.order import PASSES

from .judging import difference, is_garbage
from .programs import Program
from .requests import nudged, requests_for
from .runner import GRAPPLER, Runner

# The first two change nothing. The last needs JAX, and has random programs of its own.
_NOT_FUZZED = (keep_nan.MARK, barriers.MARK, modules.PASS)


@dataclass(frozen=True)
class Finding:
    program: Program
    kind: str
    text: str
    rules: list[str]

    def __str__(self) -> str:
        return f"{self.kind}: {self.text[:400]}\n  after {self.rules}\n  in {self.program}"


class Fuzzer(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.fired: set[Pass] = set()
        self.programs = self.requests = 0
        self._runners = [self.enter_context(contextlib.closing(Runner(on))) for on in (True, False)]

    def silent_rules(self) -> list[str]:
        fuzzed = (p for p in PASSES if p.numerics is not Numerics.LOSSY and p not in _NOT_FUZZED)
        return sorted({each.name for each in fuzzed if each not in self.fired})

    def findings(self, program: Program) -> list[Finding]:
        """The first of each kind of request."""
        with tempfile.TemporaryDirectory() as scratch:
            source, result = Path(scratch, "source"), Path(scratch, "result")
            try:
                canvas = program.export(source)
            except ValueError:  # Its patterns do not fit its declared sizes.
                return []
            try:
                fired = program.finalize(source, result)
            except Exception:
                return [Finding(program, "finalizing", traceback.format_exc()[-400:], [])]
            self.fired |= fired
            found = self._differences(program, canvas, source, result, fired)
        rules = sorted({each.name for each in fired})
        return [Finding(program, kind, text, rules) for kind, text in found.items()]

    def shrunk(self, finding: Finding) -> Finding:
        for program in finding.program.simpler():
            for smaller in self.findings(program):
                if smaller.kind == finding.kind:
                    return self.shrunk(smaller)
        return finding

    def _differences(self, program, canvas, source, result, fired) -> dict[str, str]:
        requests, found = list(requests_for(canvas, program.request_seed)), {}
        arrays = [each.arrays for each in requests]
        self.programs += 1
        self.requests += len(requests)

        portable = source.with_name("portable") if canvas.needs_onednn else source
        if canvas.needs_onednn:  # Without oneDNN, its channels-last twin answers for it.
            program.export(portable, avoids_onednn=True)
        is_turned = channels_last.PASS in fired

        @functools.cache
        def of_source(runner: Runner, grappler: str, as_it_is: bool = False):
            folder = source if runner.onednn or as_it_is or not is_turned else portable
            return runner.answers(folder, arrays, grappler)

        @functools.cache
        def moved():
            return self._runners[1].answers(portable, list(map(nudged, requests)))

        for runner in self._runners:
            others = [(each, grappler) for grappler in GRAPPLER for each in self._runners]
            others.append((runner, GRAPPLER[0], True))
            for index, actual in enumerate(runner.answers(result, arrays)):
                request, own = requests[index], of_source(runner, GRAPPLER[0])
                may_be_nan = request.kind == "non-finite" and matrix_chains.PASS in fired
                is_delicate = canvas.has_steps or request.kind == "constant"
                if not (text := difference(request, own[index], actual)):
                    continue
                off = of_source(self._runners[1], GRAPPLER[0])
                if any(
                    is_garbage(
                        request, of_source(runner, grappler)[index], off[index], actual, off[0]
                    )
                    for grappler in GRAPPLER
                ):
                    continue
                if all(
                    difference(
                        request,
                        of_source(*other)[index],
                        actual,
                        clean=of_source(*other)[0] if may_be_nan else None,
                        moved=None if is_delicate else moved()[index],
                    )
                    for other in others
                ):
                    shapes = [list(each.shape) for each in request.arrays.values()]
                    setting = "on" if runner.onednn else "off"
                    found.setdefault(request.kind, f"{shapes}, oneDNN {setting}: {text}")
        on_a_gpu = self._runners[0].cpu_ops_on_a_gpu
        if (ops := on_a_gpu(result)) and (ops := ops - on_a_gpu(source)):
            found["GPU"] = f"{sorted(ops)} are placed on it, and have no kernel there"
        return found
