"""Checks a model, adds warmup requests, and makes it the next version."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.check.options import CheckOptions
from finalizer.check.run import Checker
from finalizer.check.thresholds import Limit, Thresholds, require_check_for
from finalizer.check.tolerances import Tolerances
from finalizer.release.publishing.landing import Landing, PublishReport
from finalizer.release.stored_report import clean_copied_report
from finalizer.release.warmup import Warmup, check_warmup
from finalizer.runtime.meta_graph import reduced_precision_of
from finalizer.storage.checkpoint_state import canonical_path
from finalizer.storage.files import PathLike, as_path, copy_folder, list_files, staging_folder
from finalizer.storage.model_files import own_files
from finalizer.storage.saved_model import Tags, open_saved_model
from finalizer.storage.versioning.version_record import VersionRecord, step_of
from finalizer.storage.versioning.versions import check_export_base, contains

_LISTED_FILES = 5


def publish(
    model: PathLike,
    export_base: PathLike,
    *,
    reference: PathLike | None = None,
    inputs: Any = None,
    server: str = "auto",
    verify: bool = True,
    keep: int | None = None,
    tags: Tags = None,
    images: Iterable[str] | None = None,
    tolerances: Tolerances = None,
    batching: bool = False,
    warmup: Warmup = True,
    max_drift: Limit = None,
    min_cosine: Limit = None,
    min_agreement: Limit = None,
    min_overlap: Limit = None,
    kinds: Mapping[str, str] | None = None,
) -> str:
    """Checks a copy of a model, adds warmup requests, and makes it the next version.

    Args:
        model: A SavedModel's folder. It is never changed.
        export_base: The folder of numbered versions, which a server gets as `--model_base_path`.
        keep: Afterwards, delete all but this many of the newest versions that can load.
            None keeps all.
        warmup: True stores generated requests as the version's warmup file, in the shapes of
            `inputs`. "real" stores some of `inputs` themselves, and False none.
        verify: False skips the check, and so the warmup file too.
        reference, inputs, server, images, tolerances, tags, batching: As for `verify`.
        max_drift, min_cosine, min_agreement, min_overlap, kinds: A gate against the version in
            service, as for `compare`.

    Returns:
        The new version's folder.

    Raises:
        InputError: An argument, the model or the inputs cannot be used.
        CheckError: The check failed or could not be made, so no version appeared. It is a
            `MismatchError` if the answers differ, or the gate fails.
    """
    gate = Thresholds(max_drift, min_cosine, min_agreement, min_overlap, kinds)
    checks = CheckOptions(inputs, server, images, tolerances, batching, for_serving=True, gate=gate)
    return publish_and_report(
        model,
        export_base,
        checks,
        reference=reference,
        verify=verify,
        keep=keep,
        tags=tags,
        warmup=warmup,
    ).version


def publish_and_report(
    model: PathLike,
    export_base: PathLike,
    checks: CheckOptions,
    *,
    reference: PathLike | None,
    verify: bool,
    keep: int | None,
    tags: Tags,
    warmup: Warmup,
) -> PublishReport:
    opened = open_saved_model(model, tags)
    source, base = opened.folder, as_path(export_base)
    if contains(source, base):
        raise InputError(f"{base} lies inside the model {source}. Publish to another folder.")
    check_export_base(base, keep)
    require_check_for(checks.gate, verify)
    if not verify and (reference is not None or checks.inputs is not None):
        raise InputError("A reference and inputs are for the check. Drop them, or --no-verify.")
    check_warmup(warmup, checks.inputs)
    originals = (source,) if reference is None else (source, as_path(reference))
    if contains(source, originals[-1]) and contains(originals[-1], source):
        reference = None
    with staging_folder(base, source) as staging:
        # The copy is what gets checked: the source may change, or be half written.
        copy_folder(source, staged := os.path.join(staging, "model"), _files_to_publish(source))
        clean_copied_report(staged)
        checked = Checker(reference, checks, tags).check(staged, source) if verify else None
        record = VersionRecord(
            source=canonical_path(source),
            step=step_of(staged),
            reduced_precision=reduced_precision_of(opened.meta_graph),
        )
        landing = Landing(base, checks, source, keep, warmup, tags, originals)
        return landing.publish(staged, checked, record)


def _files_to_publish(source: str) -> list[str]:
    own = own_files(source)
    if stray := sorted(set(list_files(source)) - set(own)):
        more = len(stray) - _LISTED_FILES
        log.warning(
            "Not published, since the model does not use them: %s%s. Files in assets.extra are.",
            ", ".join(stray[:_LISTED_FILES]),
            f" and {more:,} more" if more > 0 else "",
        )
    return own
