"""Random publishes, gates, rollbacks, retention, kills and broken uploads on one base.

The test keeps its own account of each version's model, and reads that from the answers.
FINALIZER_RANDOM_OPERATIONS=50 runs more seeds.
"""

import contextlib
import os
import random
import shutil
import types

import numpy as np
import pytest

import finalizer
from finalizer.release.publishing import publish as publishing
from finalizer.release.publishing.gate import Gate
from finalizer.storage.versioning.version_record import RECORD_FILE
from tests.release.publishing.broken_uploads import BREAKS
from tests.release.publishing.test_gate import numbers, scaled
from tests.small_models import FACTORS, ROWS
from tests.training.low_rank import answer

SCALES = (1, 1.02, 2, 2.04, -1, 0)
STEPS, MAX_DRIFT = 40, 0.1


def is_near(new, old):
    return abs(new - old) <= MAX_DRIFT * abs(old)


def scale_of(version):
    ratios = answer(version, ROWS["x"]) / (ROWS["x"] @ FACTORS["a"])
    return min(SCALES, key=lambda scale: np.abs(ratios - scale).max())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("scaled")
    return {scale: scaled(root / f"times {scale}", scale) for scale in SCALES}


class Operator:
    def __init__(self, base, models, seed):
        self.base, self.models, self.random = base, models, random.Random(seed)
        self.scales, self.broken, self.seen = {}, set(), set()
        self.before, self.gated = None, False

    def in_service(self):
        return max(set(numbers(self.base)) - self.broken, default=None)

    def take_stock(self, before):
        """Judges the version that has appeared, if any, on top of the version `before`."""
        for number in set(numbers(self.base)) - self.seen:
            assert number > max(self.seen, default=0), "A number was used again."
            self.seen.add(number)
            self.scales[number] = scale_of(self.base / str(number))
            if self.gated and before is not None:
                assert is_near(self.scales[number], self.scales[before]), "A gate was bypassed."

    def publish(self, scale, **options):
        """Returns the versions that must remain."""
        keep = self.random.choice([None, None, 1, 2, 3])
        whole = set(numbers(self.base)) - self.broken
        finalizer.publish(self.models[scale], self.base, keep=keep, **options or {"verify": False})
        spared = sorted(whole, reverse=True)[: keep and keep - 1]
        return set(spared)

    def gate(self):
        self.gated = True
        scale = self.random.choice([self.scales[self.before], self.random.choice(SCALES)])
        with contextlib.suppress(finalizer.MismatchError):
            self.publish(scale, inputs=ROWS, max_drift=MAX_DRIFT)

    def plain(self):
        assert self.publish(self.random.choice(SCALES)) <= set(numbers(self.base)), (
            "Retention deleted too much."
        )

    def rollback(self):
        to = self.random.choice([None, self.random.choice(numbers(self.base))])
        try:
            report = finalizer.rollback(self.base, to)
        except finalizer.InputError:
            assert to is None or to in self.broken or to == max(numbers(self.base))
        else:
            assert scale_of(report.version) == self.scales[report.restored]

    def overtaken_gate(self):
        """Something else happens between the comparison and the landing."""
        apply = Gate.apply

        def overtaken(gate):
            apply(gate)
            patch.undo()
            self.run(self.random.choice([self.plain, self.rollback, self.break_upload]))
            self.before, self.gated = self.in_service(), True

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Gate, "apply", overtaken)
            self.gate()

    def kill(self):
        """The base goes back to what it was at a random write, as if nothing had run after it."""
        frozen, countdown = self.base.with_name("frozen"), [self.random.randrange(1, 16)]

        def freezing(function):
            def call(*arguments, **options):
                countdown[0] -= 1
                if countdown[0] == 0:
                    shutil.copytree(self.base, frozen)
                return function(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "fsync", "setxattr", "unlink", "chmod"):
                patch.setattr(os, name, freezing(getattr(os, name)))
            self.random.choice([self.plain, self.gate, self.rollback])()
        if frozen.exists():
            shutil.rmtree(self.base)
            frozen.rename(self.base)

    def break_upload(self):
        number = max(self.seen) + self.random.choice([1, 3])
        upload = shutil.copytree(
            self.random.choice([*self.models.values()]), self.base / str(number)
        )
        self.random.choice([*BREAKS.values()])(upload)
        self.seen.add(number)
        self.broken.add(number)

    def empty_a_record(self):
        (self.base / str(self.in_service()) / RECORD_FILE).write_text("")

    def run(self, operation):
        self.before, self.gated = self.in_service(), False
        operation()
        self.take_stock(self.before)
        assert self.in_service() is not None, "No loadable version is left."
        listed = {each.number: each.loadable for each in finalizer.versions(self.base).versions}
        assert listed == {number: number not in self.broken for number in numbers(self.base)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("FINALIZER_RANDOM_OPERATIONS", 3))))
def test_random_operations(models, tmp_path, monkeypatch, seed):
    # A server for each publish would take minutes, and its check is not what is tested here.
    unchecked = types.SimpleNamespace(check=lambda *_: None)
    monkeypatch.setattr(publishing, "Checker", lambda *_: unchecked)
    it = Operator(tmp_path / "base", models, seed)
    it.run(it.plain)
    operations = [it.plain, it.gate, it.overtaken_gate, it.overtaken_gate, it.rollback]
    operations += [it.kill, it.kill, it.break_upload, it.empty_a_record]
    for operation in it.random.choices(operations, k=STEPS):
        it.run(operation)
    it.run(it.plain)
    assert not list(it.base.glob(".finalizer-*"))
