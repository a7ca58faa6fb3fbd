"""Splits the user's requests into queries: half to tune an index on, and half to judge it."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.check.reference.variants import unpinned
from finalizer.inputs.read import read_inputs
from finalizer.measure.requests import Requests
from finalizer.runtime.session import Arrays, SessionModel
from finalizer.storage.saved_model import SavedModel

FEWEST_QUERIES, _MOST_QUERIES = 100, 2000
_MOST_CHECKED = 32  # Requests for each signature, and rows of each.
_SINGLE_CHECKED = 4  # Beside those, so that the server searches the index too.


class Queries(NamedTuple):
    """No query is in both `tuning` and `held_out`, whichever signature it is sent to.

    `checked` are a few of the requests, cut short: each row costs a score for every item.
    """

    tuning: Requests
    held_out: Requests
    checked: Requests


def split_queries(model: SavedModel, inputs: Any) -> Queries:
    """One row a request, since a large batch gets the exact search and would show no loss."""
    distinct, checked = dict[str, dict[object, Arrays]](), dict[str, list[Arrays]]()
    with unpinned(model).load() as session:
        for name, requests in read_inputs(inputs, session.signatures).items():
            for number, request in enumerate(requests):
                batched = _batched_inputs(session, name, request)
                count = len(request[batched[0]]) if batched else 1
                rows = [_rows(request, batched, each, each + 1) for each in range(count)]
                distinct.setdefault(name, {}).update(zip(map(_key, rows), rows, strict=True))
                if number % math.ceil(len(requests) / _MOST_CHECKED) == 0:
                    checked.setdefault(name, []).append(_rows(request, batched, 0, _MOST_CHECKED))
    if (most := max(map(len, distinct.values()), default=0)) < FEWEST_QUERIES:
        raise InputError(
            f"--top-k (top_k=) needs {FEWEST_QUERIES} distinct queries to measure recall, and the "
            f"inputs hold {most}. Give more with --inputs FILE (inputs=): 2,000 is plenty."
        )
    keys = list(dict.fromkeys(key for rows in distinct.values() for key in rows))
    random.Random(0).shuffle(keys)

    def half(chosen: list[object]) -> Requests:
        found = {name: [rows[k] for k in chosen if k in rows] for name, rows in distinct.items()}
        return {name: rows[: _MOST_QUERIES // 2] for name, rows in found.items() if rows}

    tuning = half(keys[::2])
    for name, rows in tuning.items():
        checked[name] += rows[:_SINGLE_CHECKED]
    return Queries(tuning, half(keys[1::2]), checked)


def _batched_inputs(session: SessionModel, name: str, request: Arrays) -> list[str]:
    """Empty unless the request is a batch: so many rows of these give as many of each output."""
    ports = session.signatures[name].inputs
    keys = [key for key in request if request[key].ndim and _is_open(ports[key].shape)]
    count = len(request[keys[0]]) if keys else 0
    keys = [key for key in keys if len(request[key]) == count]
    try:
        is_batch = count > 1 and all(
            output.shape[:1] == (rows,)
            for rows in (1, 2)
            for output in session.run(name, _rows(request, keys, 0, rows)).values()
        )
    except tf.errors.OpError:
        return []
    return keys if is_batch else []


def _rows(request: Arrays, batched: list[str], start: int, stop: int) -> Arrays:
    return request | {key: request[key][start:stop] for key in batched}


def _is_open(shape: tuple[int | None, ...] | None) -> bool:
    return not shape or shape[0] is None


def _key(request: Arrays) -> tuple[object, ...]:
    """Without its scalars, unless that is all it has: the same query with another k is no news."""
    arrays = {key: each for key, each in request.items() if each.ndim} or request
    return tuple(
        (key, each.shape, tuple(each.flat) if each.dtype == object else each.tobytes())
        for key, each in sorted(arrays.items())
    )
