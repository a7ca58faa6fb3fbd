"""A version's warmup requests. They hold none of the user's values, unless that was asked for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import tensorflow as tf

from finalizer.base.progress import log
from finalizer.inputs.synthetic.draws import KINDS, Kind
from finalizer.inputs.synthetic.requests import Layout, RequestMaker, RequestSource
from finalizer.release.options.shared import Warmup
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.serving.protocol.warmup import WARMUP_FILE, write_warmup
from finalizer.storage.saved_model import Tags, open_saved_model

Requests = Sequence[tuple[str, Arrays]]
_OTHER_LAYOUTS, _TIMEOUT_SECONDS = 60, 120.0


def add_warmup(
    staged: str, verified: Requests, warmup: Warmup, *, are_real: bool, tags: Tags = None
) -> str:
    """Returns "written", "the model's own" or "none". Generated requests replace no file."""
    has_own = os.path.exists(os.path.join(staged, WARMUP_FILE))
    if verified and (warmup == "real" or (warmup and not has_own)):
        is_private = are_real and warmup != "real"
        if write_warmup(staged, _stand_ins(staged, verified, tags) if is_private else verified):
            return "written"
    return "the model's own" if has_own else "none"


def _stand_ins(staged: str, real: Requests, tags: Tags) -> Requests:
    """Each was answered in a session, since a warmup request that fails stops a server's load."""
    model, found = open_saved_model(staged, tags), []
    source = RequestSource(model)
    with model.load() as session:
        for name in dict.fromkeys(name for name, _ in real):
            signature = session.signatures[name]
            forms = [{k: v.shape for k, v in each.items()} for of, each in real if of == name]
            made = [
                request
                for shapes in (each for i, each in enumerate(forms) if each not in forms[:i])
                for request in islice(_accepted(session, name, _like(source, signature, shapes)), 1)
            ]
            if not made:
                makers = chain.from_iterable(islice(source.candidates(signature), _OTHER_LAYOUTS))
                made += islice(_accepted(session, name, (each.first() for each in makers)), 1)
            if not made:
                log.warning(
                    "Signature %r accepts no generated request, so it is not warmed up. To store "
                    'your own requests in the version, pass --real-warmup (warmup="real").',
                    name,
                )
            found += [(name, request) for request in made]
    return found


def _like(
    source: RequestSource, signature: Signature, shapes: dict[str, tuple[int, ...]]
) -> Iterator[Arrays]:
    for kind in KINDS:
        request = _ShapedMaker(source, signature, kind, shapes).first()
        yield {key: request[key] for key in shapes}


def _accepted(session: SessionModel, name: str, requests: Iterator[Arrays]) -> Iterator[Arrays]:
    for request in requests:
        try:
            session.run(name, request, timeout=_TIMEOUT_SECONDS)
        except tf.errors.OpError:
            continue
        yield request


class _ShapedMaker(RequestMaker):
    """It is told shapes, and never sees a value."""

    def __init__(
        self,
        source: RequestSource,
        signature: Signature,
        kind: Kind,
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        batch = min((shape[0] for shape in shapes.values() if shape), default=1)
        super().__init__(source, signature, Layout(max(batch, 1), 3, None), kind)
        self._shapes = shapes

    def shape(self, key: str, batch: int, fill: int | None = None) -> tuple[int, ...]:
        return self._shapes[key] if key in self._shapes else super().shape(key, batch, fill)
