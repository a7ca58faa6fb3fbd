"""The demo's steps in order, and its report. Every figure is measured on this run."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.base.progress import log
from finalizer.base.reports import Report
from finalizer.base.timing import interleaved
from finalizer.check.report import VerifyReport
from finalizer.demo import task
from finalizer.release.verify import verify
from finalizer.serving.servers import Server, choose_servers
from finalizer.storage.checkpoint_state import read_cached_keys
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.files import PathLike, as_path, is_local, staging_folder
from finalizer.storage.versioning.version_record import REPORT_FILE
from finalizer.training.estimator.availability import HAS_ESTIMATOR

_USER = 7
_TIMED_SECONDS = 1.0


@dataclass(frozen=True)
class Recommendation:
    """The served answer for one user, beside the ratings that the data was made from."""

    user: int
    items: list[int]
    predicted_ratings: list[float]
    true_ratings: list[float]
    average_true_rating: float


@dataclass(frozen=True)
class DemoReport(Report):
    """`out` is None if the files were temporary. The other paths are relative to it."""

    api: str
    tensorflow: str
    out: str | None
    losses: list[float]
    checkpoint: str
    checkpoint_cached: list[str]
    version: str
    plain: str
    cached: list[str]
    dropped: list[str]
    check: VerifyReport
    recommendation: Recommendation
    before_ms: float
    after_ms: float


def run_demo(out: PathLike | None = None, server: str = "auto") -> DemoReport:
    """Works in the new or empty folder `out`, or else in a temporary one."""
    if HAS_ESTIMATOR:
        from finalizer.demo.with_estimator import API, train_and_export
    else:
        from finalizer.demo.with_keras import API, train_and_export

    (chosen,) = choose_servers(server)
    with _workplace(out) as folder:
        ratings = task.Ratings()
        log.info("Training and exporting", extra={"is_demo_step": True})
        trained = train_and_export(ratings, folder, chosen.kind)
        log.info("Serving and timing both exports", extra={"is_demo_step": True})
        checked = verify(trained.version, trained.plain, server=chosen.kind)
        before_ms, after_ms, answer = _ask(chosen, trained.plain, trained.version)
        with open(os.path.join(trained.version, REPORT_FILE), encoding="utf-8") as file:
            changes = json.load(file)
        checked.model = os.path.relpath(trained.version, folder)
        checked.reference = os.path.relpath(trained.plain, folder)
        return DemoReport(
            api=API,
            tensorflow=tf.__version__,
            out=None if out is None else folder,
            losses=trained.losses,
            checkpoint=os.path.relpath(trained.checkpoint, folder),
            checkpoint_cached=_cached_in(trained.checkpoint) if HAS_ESTIMATOR else [],
            version=checked.model,
            plain=checked.reference,
            cached=[*changes["declared"], *(each["name"] for each in changes["cached"])],
            dropped=changes["dropped"],
            check=checked,
            recommendation=_recommendation(ratings, answer),
            before_ms=before_ms,
            after_ms=after_ms,
        )


@contextlib.contextmanager
def _workplace(out: PathLike | None) -> Iterator[str]:
    if out is None:
        with tempfile.TemporaryDirectory(prefix="finalizer-demo-") as scratch:
            yield scratch
        return
    folder = as_path(out)
    if not is_local(folder):
        raise InputError(f"{folder} is not on this machine. Give --out a local folder.")
    with staging_folder(folder) as staging:
        if os.listdir(folder) != [os.path.basename(staging)]:
            raise InputError(
                f"{folder} is not empty, and the demo overwrites nothing. "
                "Give --out a new or empty folder."
            )
        yield folder


def _ask(server: Server, plain: str, finalized: str) -> tuple[float, float, Any]:
    """The milliseconds of a warm gRPC request for one user to each model, and the answer."""
    request = {"user": np.array([_USER], np.int64)}
    with server.serve(plain) as before, server.serve(finalized) as after:
        calls = {"before": lambda: before.predict(request), "after": lambda: after.predict(request)}
        seconds = interleaved(calls, _TIMED_SECONDS).typical()
        return 1000 * seconds["before"], 1000 * seconds["after"], after.predict(request)


def _cached_in(checkpoint: str) -> list[str]:
    return list(read_cached_keys(CheckpointReader(checkpoint)).precompute)


def _recommendation(ratings: task.Ratings, answer: Any) -> Recommendation:
    items = answer["items"][0]
    return Recommendation(
        user=_USER,
        items=items.tolist(),
        predicted_ratings=answer["scores"][0].tolist(),
        true_ratings=ratings.true(_USER, items).tolist(),
        average_true_rating=float(ratings.true(_USER, np.arange(task.ITEMS)).mean()),
    )
