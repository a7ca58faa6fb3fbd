"""Moves labels in the order that TF Serving accepts: pin, load, label, unpin.

A server checks a file's labels before it loads anything, and refuses the whole file if one names a
version that is not loaded (`ServerCore::UpdateModelVersionLabelMap`). So a version that is pinned
and labelled in one step would never load.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from finalizer.base.errors import CheckError
from finalizer.base.progress import log
from finalizer.release.options.labels import CANARY, STABLE, ModelConfigOptions
from finalizer.release.publishing.config_entry import ConfigEntry
from finalizer.release.publishing.replicas import Replicas
from finalizer.release.publishing.soundness import known_problem
from finalizer.storage.versioning.deployments import Deployment, deployments_of
from finalizer.storage.versioning.versions import list_models


class Labels:
    """Those of one base in one model config file."""

    def __init__(self, base: str, options: ModelConfigOptions, *, may_add: bool = False) -> None:
        assert options.model_config is not None
        self.entry = ConfigEntry(base, options.model_config, options.model_name, may_add=may_add)
        self.replicas = Replicas(self.entry.name, options)

    def now(self) -> Deployment:
        return self.entry.read()[1]

    def remember(self) -> None:
        """From now on, retention spares what the file needs."""
        with self.entry.editing():
            pass

    def adopt(self) -> None:
        """Pins what is served, and calls its newest stable. Else a new version would replace it."""
        model, before = self.entry.read()
        if before.pinned and STABLE in before.labels:
            return
        wanted = (
            number
            for number, path in reversed(list_models(self.entry.base))
            if (not before.pinned or number in before.pinned) and not known_problem(path)
        )
        if not (served := set(islice(wanted, None if before.pinned else model.latest))):
            return
        new = {} if STABLE in before.labels else {STABLE: max(served)}
        if self.entry.is_new_model:  # No server has loaded it yet.
            self.move(new)
            return
        with self.entry.editing() as now:
            now.pinned |= served.union(now.labels.values())
            now.held |= served - before.pinned if model.latest else set()
            now.labels = new | now.labels
        log.info(
            "%s pins %s, and stable is %d.", now.config, sorted(now.pinned), now.labels[STABLE]
        )
        if not before.pinned:
            self.replicas.wait_for_poll(new)

    def give(self, label: str, number: int) -> dict[str, int]:
        """A first version is stable too. A canary never stays behind the stable version."""
        labels = self.now().labels
        moves = {label: number} if STABLE in labels else {STABLE: number, label: number}
        if STABLE in moves and labels.get(CANARY, number) < number:
            moves[CANARY] = number
        return self.move(moves, expected=labels)

    def move(
        self,
        moves: Mapping[str, int],
        *,
        expected: Mapping[str, int] | None = None,
        rejected: Iterable[int] = (),
    ) -> dict[str, int]:
        """Moves labels to one version, if they are still as `expected`. Returns all labels."""
        (number,) = set(moves.values())
        with self._loaded(number), self.entry.editing() as now:
            has_changed = expected is not None and now.labels != expected
            if has_changed or number not in now.pinned:
                raise CheckError(
                    f"Another job changed {now.model!r} in {now.config} meanwhile, so no label "
                    "moved. See `finalizer versions`, and try again if that is still needed."
                )
            now.held |= {now.labels[label] for label in moves if label in now.labels}
            now.stables |= {each[STABLE] for each in (now.labels, moves) if STABLE in each}
            now.rejected = now.rejected.union(rejected) - {number}
            now.labels |= moves
        try:
            if not self.entry.is_new_file:
                self.replicas.wait_for_labels(moves)
        finally:
            self._unpin(now.held)
        return now.labels

    @contextlib.contextmanager
    def _loaded(self, number: int) -> Iterator[None]:
        """A version that gets no label is unpinned again: requests without one go to the newest."""
        with self.entry.editing() as now:
            if number not in dict(list_models(self.entry.base)):
                raise CheckError(f"Version {number} was deleted meanwhile, so no label moved.")
            new = {number} - now.pinned
            now.pinned, now.held = now.pinned | new, now.held | new
        try:
            if new and not self.entry.is_new_file:
                self.replicas.wait_for_version(number)
            yield
        except BaseException:
            self._unpin(new)
            raise

    def _unpin(self, numbers: set[int]) -> None:
        """The version that a rollback would restore stays loaded, so that it is instant."""
        with self.entry.editing() as now:
            earlier = (n for n in now.stables - now.rejected if n < now.labels.get(STABLE, 0))
            unused = numbers - {*now.labels.values(), max(earlier, default=None)}
            now.pinned -= unused
            now.held = (now.held & now.pinned) - set(now.labels.values())


def stable_version(base: str, labels: Labels | None) -> int | None:
    """By the given config file, or else the last one used. None if it follows the newest."""
    for each in [labels.now()] if labels else deployments_of(base)[-1:]:
        return each.labels.get(STABLE, max(each.pinned, default=None))
    return None
