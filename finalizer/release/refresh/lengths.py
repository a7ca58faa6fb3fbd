"""Refuses replacements after which the members of an id space disagree in length."""

from __future__ import annotations

import itertools

from finalizer.release.refresh.change import Change, Conflict
from finalizer.release.refresh.id_spaces.members import Member
from finalizer.release.refresh.id_spaces.spaces import RESERVED_ROWS, Space


def refuse_other_lengths(change: Change, space: Space) -> None:
    resized = change.resized_in(space)
    for member in resized:
        if member.axis and member.kind == "rows" and not space.has_ids:
            raise Conflict(
                f"no id indexes axis {member.axis} of {member.name}, and only an axis that ids "
                "index can change its size. Give a value with the old size on that axis."
            )
    for pair in itertools.permutations(space.members, 2):
        holds_new_ids = pair[0].kind == "ids" and change.is_replaced(pair[0])
        if pair[1].kind != "ids" and (holds_new_ids or not resized.keys().isdisjoint(pair)):
            _refuse_misfit(change, space, *pair)


def _refuse_misfit(change: Change, space: Space, first: Member, second: Member) -> None:
    """Those that ended together must do so again, and one that lay inside another must still."""
    offset = space.members[first] - space.members[second]
    (was, now), (limit, new_limit) = change.ends(first), change.ends(second)
    buckets = change.catalogue.buckets_after(space, first)
    room, new_room = limit - was - offset, new_limit - now - offset
    if room < 0 or was + offset <= 0 or (first.kind == "ids" and second.kind == "vocabulary"):
        return
    buckets = buckets if buckets <= room else 0
    is_tight = room <= RESERVED_ROWS + buckets and first.kind != "ids"
    # A word without a row is a fault. A row without a word is one only if it can be picked.
    may_use_room = first.kind == "vocabulary" and second.kind == "rows" and limit == new_limit
    if may_use_room and not buckets and not space.rankings:
        is_tight = False
    if first.kind == "rows" and second.kind == "vocabulary" and was == now and not space.rankings:
        return
    if new_room < buckets or (is_tight and new_room != room):
        kept = next((each for each in (second, first) if not change.is_replaced(each)), None)
        ours = _length(first, now + buckets)
        ours += f", the last {buckets} for unknown words," if buckets else ""
        raise Conflict(
            f"{ours} and {_length(second, new_limit)}, but they share their ids. "
            + (kept.how_to_replace if kept else "Give both for the same set of ids.")
        )


def _length(member: Member, end: int) -> str:
    if member.kind == "ids":
        return f"{member.name} holds the id {end - 1}"
    return f"{member.name} has {end} {'rows' if member.kind == 'rows' else 'ids'}"
