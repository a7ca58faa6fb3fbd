"""How much seeded damage the check catches, with generated requests and default tolerances."""

import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import finalizer
from finalizer.check.options import CheckOptions
from finalizer.check.report import VerifyReport
from finalizer.check.run import Checker
from tests.small_models import MODELS

from .damage import Damage, Subject
from .harmless import is_harmless
from .presenting import table
from .workloads.public_models import public_model

_EACH_SMALL_MODEL = 22
_PUBLIC_MODELS = {"text-estimator": 40, "efficientnet-b0": 12, "minilm": 8, "distilgpt2": 6}
_COLUMNS = ("damaged", "caught", "named", "missed", "harmless", "false alarms")


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    uncaught: list[str] = field(default_factory=list)


def measure(reference: Path, count: int, server: str = "embedded", seed: int = 0) -> Result:
    """Checks `count` damaged copies of a model, then a plain copy and a finalized one."""
    checker, subject = Checker(reference, CheckOptions(server=server)), Subject(reference)
    result = Result()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        for damage in subject.damages(seed):
            subject.write(damage, model)
            if not (report := _passing_report(checker, model)):
                result.counts.update(["damaged", "caught"])
            elif is_harmless(damage, reference, model):
                result.counts["harmless"] += 1
            else:
                outcome = "named" if _is_named(damage, report) else "missed"
                error = max(o.passing_tolerance for s in report.signatures for o in s.outputs)
                result.counts.update(["damaged", outcome])
                result.uncaught.append(
                    f"{outcome}: {damage.kind}, {damage.place}; error {error:.0e}"
                )
            shutil.rmtree(model)
            if result.counts["damaged"] == count:
                break
        plain, finalized = model.with_name("plain"), model.with_name("finalized")
        shutil.copytree(reference, plain)
        finalizer.finalize(reference, finalized, verify=False)
        alarms = [not _passing_report(checker, each) for each in (plain, finalized)]
        result.counts["false alarms"] = sum(alarms)
    return result


def _passing_report(checker: Checker, model: Path) -> VerifyReport | None:
    try:
        return checker.check(model).report
    except finalizer.MismatchError:
        return None


def _is_named(damage: Damage, report: VerifyReport) -> bool:
    """Whether the report lists the damaged weight, and every damaged row if it lists rows."""
    return any(
        not gap.rows or all(any(a <= row <= b for a, b in gap.rows) for row in damage.rows)
        for gap in report.not_exercised
        if gap.name in damage.names
    )


def report(server: str, seed: int) -> str:
    """A table of the counts, and a line for each damage that passed."""
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in [*MODELS, *_PUBLIC_MODELS]:
            print(f"Damaging {name}", file=sys.stderr)
            folder = Path(scratch) / name if name in MODELS else public_model(name)
            if name in MODELS:
                MODELS[name].export(str(folder))
            count = _PUBLIC_MODELS.get(name, _EACH_SMALL_MODEL)
            results[name] = measure(folder, count, server, seed)
    counts = {f"{len(MODELS)} small models": sum((results[n].counts for n in MODELS), Counter())}
    counts |= {name: results[name].counts for name in _PUBLIC_MODELS}
    counts["All"] = sum(counts.values(), Counter())
    rows = [[name, *(str(each[column]) for column in _COLUMNS)] for name, each in counts.items()]
    lines = [f"- {name}, {line}\n" for name, each in results.items() for line in each.uncaught]
    return "".join([table(["Model", *map(str.capitalize, _COLUMNS)], rows), "\n", *lines])
