"""Checks a model, adds warmup requests, and makes it the next version."""

from __future__ import annotations

import os

from finalizer.base.errors import InputError
from finalizer.base.options import takes
from finalizer.base.progress import log
from finalizer.check.run import Checker
from finalizer.release.options.commands import PublishArguments
from finalizer.release.publishing.labels import Labels
from finalizer.release.publishing.landing import Landing
from finalizer.release.publishing.reports import PublishReport
from finalizer.release.stored_report import clean_copied_report
from finalizer.runtime.meta_graph import reduced_precision_of
from finalizer.storage.checkpoint_state import canonical_path
from finalizer.storage.files import as_path, copy_folder, list_files, staging_folder
from finalizer.storage.model_files import own_files
from finalizer.storage.saved_model import open_saved_model
from finalizer.storage.versioning.version_record import VersionRecord, step_of
from finalizer.storage.versioning.versions import check_export_base, contains

_LISTED_FILES = 5


@takes(PublishArguments)
def publish(given: PublishArguments) -> str:
    """Checks a copy of a model, adds warmup requests, and makes it the next version.

    The thresholds are a gate against the version in service, as in `compare`. With `label`,
    the version is pinned in `model_config`, and gets the label once servers have loaded it.

    Returns:
        The new version's folder.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ, or the gate fails. If a server in `wait_for`
            does not follow, the version stays.
    """
    return publish_and_report(given).version


def publish_and_report(given: PublishArguments) -> PublishReport:
    reference, checks, tags = given.reference, given.checks, given.tags
    opened = open_saved_model(given.model, tags)
    source, base = opened.folder, as_path(given.export_base)
    if contains(source, base):
        raise InputError(f"{base} lies inside the model {source}. Publish to another folder.")
    check_export_base(base)
    labels = None
    if given.model_config is not None:
        labels = Labels(base, given, may_add=given.label is not None)
        if given.label and not labels.entry.is_new_file:
            labels.replicas.require_reachable()
    originals = (source,) if reference is None else (source, as_path(reference))
    if contains(source, originals[-1]) and contains(originals[-1], source):
        reference = None
    with staging_folder(base, source) as staging:
        # The copy is what gets checked: the source may change, or be half written.
        copy_folder(source, staged := os.path.join(staging, "model"), _files_to_publish(source))
        clean_copied_report(staged)
        checked = Checker(reference, checks, tags).check(staged, source) if checks else None
        record = VersionRecord(
            source=canonical_path(source),
            step=step_of(staged),
            reduced_precision=reduced_precision_of(opened.meta_graph),
        )
        landing = Landing(
            base, checks, source, given.keep, given.warmup, tags, originals, labels, given.label
        )
        return landing.publish(staged, checked, record)


def _files_to_publish(source: str) -> list[str]:
    own = own_files(source)
    if stray := sorted(set(list_files(source)) - set(own)):
        more = len(stray) - _LISTED_FILES
        log.warning(
            "These files are not published, since the model does not use them: %s%s. To publish "
            "a file with the model, put it in assets.extra.",
            ", ".join(stray[:_LISTED_FILES]),
            f" and {more:,} more" if more > 0 else "",
        )
    return own
