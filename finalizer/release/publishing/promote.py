"""`promote`: the canary becomes the stable version."""

from __future__ import annotations

from finalizer.base.errors import InputError
from finalizer.base.options import takes
from finalizer.release.options.labels import CANARY, STABLE, PromoteArguments
from finalizer.release.publishing.labels import Labels, stable_version
from finalizer.release.publishing.lineage import entries_of, entry_numbered
from finalizer.release.publishing.reports import PromoteReport
from finalizer.release.publishing.soundness import problem_of
from finalizer.storage.versioning.versions import existing_base


@takes(PromoteArguments)
def promote(given: PromoteArguments) -> PromoteReport:
    """Moves the label stable to the canary's version, in TF Serving's model config file.

    The version that was stable stays loaded, for a rollback.

    Returns:
        The stable version's folder and number, the one that it replaces, and all labels.

    Raises:
        InputError: There is no canary newer than the stable version, or it cannot load. Nothing
            was changed.
        CheckError: A server in `wait_for` did not follow.
    """
    base = existing_base(given.export_base)
    labels, label = Labels(base, given), given.label or CANARY
    now, stable = labels.now(), stable_version(base, labels)
    if given.version is None and label not in now.labels:
        raise InputError(
            f"{now.model!r} has no label {label!r} in {now.config}. Publish with --label {label}, "
            "or name a version with --version."
        )
    number = now.labels[label] if given.version is None else given.version
    target = entry_numbered(base, entries_of(base), number)
    if number == now.labels.get(STABLE):
        raise InputError(f"Version {number} is stable already. Publish a new {label} first.")
    if stable is not None and number < stable:
        raise InputError(
            f"Version {number} is older than the stable version {stable}. To go back, use "
            f"`finalizer rollback --to {number}`."
        )
    if problem := problem_of(target.path):
        raise InputError(f"No server could load version {number}. {problem}")
    labels.replicas.require_reachable()
    labels.adopt()
    return PromoteReport(target.path, number, stable, labels.give(STABLE, number))
