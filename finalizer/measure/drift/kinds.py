"""What an output holds, judged from the reference's answers, and so how to measure its change."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from finalizer.base.errors import InputError
from finalizer.check.compare.arrays import is_inexact, widened
from finalizer.measure.drift import measures
from finalizer.runtime.session import Array, Arrays

RowMeasure = Callable[[Array, Array], Array]

_SCORE_NAME = re.compile("logit|score|prob|predict|logistic|dist|box", re.IGNORECASE)
_EMBEDDING_NAME = re.compile("emb|vector|encod|pool|hidden|feature|repr", re.IGNORECASE)
_RANKING_NAME = re.compile("top|rank|recommend|neighbo|candidate|item", re.IGNORECASE)
_EMBEDDING_WIDTH = 16


@dataclass(frozen=True)
class Kind:
    """`own` measures are its main ones. `derived` ones can be computed from it too.

    `has_no_classes` marks an embedding known by its name or by --kind: wide logits look like one.
    """

    name: str
    own: dict[str, RowMeasure]
    derived: dict[str, RowMeasure] = field(default_factory=dict)
    has_no_classes: bool = False


def as_rows(answer: Array, request: Arrays) -> Array:
    """[rows, positions, width]. A vector that is not as long as any input is a single row."""
    if answer.ndim == 1 and any(value.shape[:1] == answer.shape for value in request.values()):
        return answer[:, None, None]
    table = np.atleast_2d(answer)
    return table.reshape(len(table), int(np.prod(table.shape[1:-1])), table.shape[-1])


def kind_of(name: str, answers: Sequence[Array], ranks: bool, chosen: str | None) -> Kind:
    """`answers` are in rows, none empty. `ranks` says whether the signature has a top-k op."""
    kind = chosen or _guess(name, answers, ranks)
    if kind == "labels":
        derived: dict[str, Any] = {"overlap": measures.overlap} if _are_id_lists(answers) else {}
        return Kind(kind, {"agreement": measures.agreement}, derived)
    if kind == "top-k":
        first = _on(measures.agreement, lambda ids: ids[..., :1])
        return Kind(kind, {"overlap": measures.overlap}, {"agreement": first})
    if answers[0].dtype == object:
        raise InputError(f"{name!r} holds strings, so its kind is labels or top-k, not {kind}.")
    is_sure = kind == "embedding" and bool(chosen or _EMBEDDING_NAME.search(name))
    found = replace(_numeric_kind(kind, answers), has_no_classes=is_sure)
    if kind == "scores" and "logit" in name.lower() and all(a.shape[-1] == 1 for a in answers):
        found.derived["agreement"] = _on(measures.agreement, lambda logit: logit >= 0)
    return found


def _numeric_kind(kind: str, answers: Sequence[Array]) -> Kind:
    width = min(answer.shape[-1] for answer in answers)
    drift: RowMeasure = functools.partial(measures.drift, typical=measures.typical_size(answers))
    best = {"agreement": _on(measures.agreement, measures.best_class)}
    derived: dict[str, RowMeasure] = {}
    # Scores that come sorted belong to ids in another output: their places say nothing.
    has_places = width > 1 and not _are_sorted(answers)
    if has_places or (width == 1 and _are_shares(answers)):
        derived |= best
    if has_places and width >= 2 * measures.BEST_OF_SCORES:
        derived["overlap"] = _on(measures.overlap, measures.best_ids)
    if kind == "embedding":
        return Kind(kind, {"cosine": measures.cosine, "drift": drift}, derived)
    if width > 1:
        derived["cosine"] = measures.cosine
    if kind == "probabilities":
        derived.pop("agreement", None)
        return Kind(kind, {"drift": measures.moved_mass if width > 1 else drift, **best}, derived)
    return Kind(kind, {"drift": drift}, derived)


def _guess(name: str, answers: Sequence[Array], ranks: bool) -> str:
    if not is_inexact(answers[0]):
        is_ranking = (ranks or _RANKING_NAME.search(name)) and _are_id_lists(answers)
        return "top-k" if is_ranking else "labels"
    widths = {answer.shape[-1] for answer in answers}
    if min(widths) == 1 or (ranks and _are_sorted(answers)):
        return "scores"
    sums = (widened(answer).sum(axis=-1) for answer in answers)
    if _are_shares(answers) and all(np.allclose(each, 1, atol=0.02) for each in sums):
        return "probabilities"
    if _SCORE_NAME.search(name) or len(widths) > 1:
        return "scores"
    is_embedding = _EMBEDDING_NAME.search(name) or min(widths) >= _EMBEDDING_WIDTH
    return "embedding" if is_embedding else "scores"


def _on(measure: RowMeasure, part: Callable[[Array], Array]) -> RowMeasure:
    return lambda old, new: measure(part(old), part(new))


def _are_shares(answers: Sequence[Array]) -> bool:
    return all(((each.real >= 0) & (each.real <= 1)).all() for each in map(widened, answers))


def _are_sorted(answers: Sequence[Array]) -> bool:
    """Two classes are often in one order by chance."""
    rows = [widened(answer).real for answer in answers]
    return rows[0].shape[-1] > 2 and any(
        all(in_order(each[..., :-1], each[..., 1:]).all() for each in rows)
        for in_order in (np.greater_equal, np.less_equal)
    )


def _are_id_lists(answers: Sequence[Array]) -> bool:
    """Whether most rows hold no id twice. A catalogue may have a few items of one name."""
    if answers[0].dtype == bool or max(answer.shape[-1] for answer in answers) < 2:
        return False
    rows = [row for answer in answers for row in answer.reshape(-1, answer.shape[-1])[:100]]
    lists = list(map(measures.ids_in, rows))
    return sum(len(set(ids)) for ids in lists) >= 0.8 * sum(map(len, lists))
