"""Sends unusual requests to a server that may crash on one, and is then started again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from finalizer.base.errors import CheckError, RequestError
from finalizer.base.progress import track
from finalizer.check.answers import AnswerStore
from finalizer.check.unusual.judging import Refusal, Reply
from finalizer.check.unusual.requests import Unusual
from finalizer.serving.client import Client
from finalizer.serving.servers import Server
from finalizer.storage.saved_model import SavedModel

_SECONDS = 60.0  # A loop that waits to converge never ends on NaN.
_MOST_CRASHES = 3  # Each costs a new server.


@dataclass(frozen=True)
class Serving:
    server: Server
    xla: bool

    def replies(
        self, model: SavedModel, requests: Sequence[Unusual], onednn: bool, grappler: bool
    ) -> dict[Unusual, Reply]:
        """After a few crashes, the rest get none. Raises CheckError if the model does not load."""
        found, store = dict[Unusual, Reply](), AnswerStore()
        tags = list(model.meta_graph.meta_info_def.tags)
        for _ in range(_MOST_CRASHES):
            if not (left := [each for each in requests if each not in found]):
                break
            sent = None
            try:
                with self.server.serve(
                    model.folder, tags, xla=self.xla, onednn=onednn, grappler=grappler, apart=True
                ) as client:
                    for sent in track(left, "Sending unusual requests"):
                        found[sent] = _reply(client, sent, store)
            except (CheckError, RequestError):
                if sent is None:
                    raise
                found[sent] = Refusal("", is_crash=True)
        return found


def _reply(client: Client, request: Unusual, store: AnswerStore) -> Reply:
    try:
        return store.keep(dict(client.predict(request.inputs, request.signature, timeout=_SECONDS)))
    except RequestError as error:
        if error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            raise
        return Refusal(" ".join(str(error).split()))
