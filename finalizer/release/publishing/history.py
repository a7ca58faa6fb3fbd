"""`versions`: what a base holds."""

from __future__ import annotations

from finalizer.base.errors import InputError
from finalizer.base.progress import track
from finalizer.release.publishing.lineage import Entry, entries_of, rejected_in
from finalizer.release.publishing.reports import Version, VersionsReport
from finalizer.release.publishing.soundness import problem_of
from finalizer.storage import files, gfile
from finalizer.storage.files import PathLike
from finalizer.storage.versioning.deployments import Deployment, deployments_of
from finalizer.storage.versioning.versions import existing_base


def versions(export_base: PathLike, *, quick: bool = False) -> VersionsReport:
    """Lists everything in a base that a server would take for a version. Writes nothing.

    Args:
        export_base: The folder that holds the numbered versions.
        quick: Judge weights by their size alone, and do not read them against their checksums.

    Returns:
        Each version's time, size, source, step, check, gate and labels, as far as they are known.

    Raises:
        InputError: `export_base` is not a folder of versions.
    """
    base = existing_base(export_base)
    entries = entries_of(base)
    rejected, served = rejected_in(entries), deployments_of(base)
    entries_in_turn = track(entries, "Reading the versions")
    return VersionsReport(
        base, [_listed(each, rejected, served, quick) for each in entries_in_turn]
    )


def _listed(entry: Entry, rejected: set[int], served: list[Deployment], quick: bool) -> Version:
    """One damaged version must not hide the others."""
    record, size, loadable, problem = entry.record, None, None, None
    try:
        problem = problem_of(entry.path, read_weights=not quick)
        loadable = problem is None
        size = files.folder_bytes(entry.path) if files.has_graph(entry.path) else None
    except gfile.failures(InputError) as error:
        problem = problem or str(error)
    return Version(
        entry.number,
        entry.path,
        record.time,
        size,
        record.source,
        record.step,
        record.check,
        record.runtimes,
        record.restores,
        entry.original in rejected or any(entry.number in each.rejected for each in served),
        problem or entry.damage,
        record.reduced_precision,
        loadable,
        record.gate,
        sorted({name for each in served for name, n in each.labels.items() if n == entry.number}),
        any(entry.number in each.pinned for each in served),
    )
