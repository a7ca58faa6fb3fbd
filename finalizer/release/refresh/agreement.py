"""Refuses replacements after which the members of an id space disagree in length or order.

The check could not tell, since its reference has the same replacements.
"""

from __future__ import annotations

import itertools
import re
from functools import cached_property

import numpy as np

from finalizer.graph import ops
from finalizer.release.refresh.change import Change, Conflict, SizeFixedError
from finalizer.release.refresh.id_spaces import ids
from finalizer.release.refresh.id_spaces.members import (
    RESERVED_ROWS,
    Entries,
    Member,
    Space,
    fingerprints,
    shared_entries,
    shown,
)
from finalizer.runtime.session import Array

_SPECIAL_WORD = re.compile(r"'(\[.*\]|<.*>|_.*_|unk|unknown|oov|pad|)'", re.I)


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


class _Versions:
    """A member's old and new entries. Ids are those of its space."""

    def __init__(self, change: Change, member: Member, start: int) -> None:
        self.member, self.start = member, start
        self.is_replaced = change.is_replaced(member)
        self.old = member.entries(change.before)
        self.new = member.entries(change.after) if self.is_replaced else self.old

    @cached_property
    def _keys(self) -> tuple[Entries, Entries]:
        old, new = (
            Entries(e.ids + self.start, fingerprints(e.values)) for e in (self.old, self.new)
        )
        return old, new

    @cached_property
    def went(self) -> tuple[Array, Array]:
        """The old and the new id of each entry that can be recognised."""
        values = self.old.values
        # Single numbers, counts and flags turn up again by chance.
        is_vector = values.dtype.kind == "f" and values[:1].size > 1 and (values[:64] % 1).any()
        if not self.member.has_words and not (is_vector and self.member.kind == "rows"):
            return np.empty(0, int), np.empty(0, int)
        return shared_entries(*self._keys)

    @cached_property
    def moves(self) -> tuple[Array, Array]:
        old, new = self.went
        return old[old != new], new[old != new]

    @cached_property
    def taken_over(self) -> Array:
        """The ids that had a word, and have only others now."""
        if not self.member.has_words:
            return np.empty(0, int)
        old, new = self._keys
        mixed = [each.values ^ (each.ids * 0x9E3779B97F4A7C1) for each in (old, new)]
        return np.setdiff1d(np.intersect1d(old.ids, new.ids), old.ids[np.isin(*mixed)])

    def holds(self, wanted: Array) -> Array:
        return np.isin(wanted, self.old.ids + self.start)

    def stayed(self, old: Array, new: Array) -> Array:
        """For these moves, whether the member keeps at the new id what was there, to ill effect."""
        before, after = self._keys
        known = self.holds(old) & self.holds(new) & np.isin(new, after.ids)
        own, there, now = (
            each.values[np.searchsorted(each.ids, at[known])]
            for each, at in ((before, old), (before, new), (after, new))
        )
        result = np.zeros(len(old), bool)
        result[known] = (own != there) if (now == there).all() else False
        return result

    def entry(self, position: int, *, is_new: bool = False) -> str:
        entries = self.new if is_new else self.old
        if not self.member.has_words:
            return "a row"
        return shown(entries.values[np.searchsorted(entries.ids, position - self.start)])

    def tell_move(self, old: int, new: int) -> str:
        where = f"from id {old - self.start} to {new - self.start}"
        return f"{self.member.name} moves {self.entry(old)} {where}"

    def tell_takeover(self, position: int) -> str:
        return (
            f"{self.member.name} gives id {position - self.start} to "
            f"{self.entry(position, is_new=True)}, in place of {self.entry(position)}"
        )


def refuse_other_orders(change: Change, space: Space) -> None:
    members = [*space.members, *space.dependents]
    if not space.has_ids and all(map(change.is_replaced, members)):
        return  # Such as a hidden layer's units.
    if len(members) < 2 or change.came_together(*members):
        return
    every = [_Versions(change, *each) for each in space.members.items()]
    leaders = sorted((v for v in every if v.is_replaced), key=lambda v: not v.member.has_words)
    for leader in leaders:
        for other in every:
            if other is not leader and not change.came_together(leader.member, other.member):
                _refuse_disorder(leader, other)
        for member in space.dependents:
            if not change.is_replaced(member):
                _refuse_staying(leader, member, None)
        _refuse_moved_constants(change, space, leader)
    kept = [each for each in members if each.kind == "rows" and not change.is_replaced(each)]
    for member in change.resized_in(space) if kept else ():
        if change.catalogue.buckets_after(space, member):
            raise Conflict(
                f"the out-of-vocabulary buckets come after the last id of {member.name}, so they "
                f"would move to other rows of {kept[0].name}. {kept[0].how_to_replace}"
            )


def _refuse_disorder(leader: _Versions, other: _Versions) -> None:
    if not other.is_replaced:
        _refuse_staying(leader, other.member, other)
        return
    (old, new), (other_old, other_new) = leader.went, other.went
    _, ours, theirs = np.intersect1d(old, other_old, return_indices=True)
    wrong = ours[new[ours] != other_new[theirs]]
    if not wrong.size and other.member.kind != "ids":
        wrong = np.flatnonzero(old != new)[other.stayed(*leader.moves)]
    fix = "Give both in the same order."
    if (moved := wrong[old[wrong] != new[wrong]]).size:
        move = leader.tell_move(old[moved[0]], new[moved[0]])
        raise Conflict(f"{move}, and {other.member.name} does not move its entry with it. {fix}")
    if leader.member.has_words and other.member.has_words:
        were, are = (
            _words_at_equal_ids(a, b, other.start - leader.start)
            for a, b in ((leader.old, other.old), (leader.new, other.new))
        )
        if were[0].size and np.array_equal(*were) and not np.array_equal(*are):
            first = np.flatnonzero(are[0] != are[1])[0]
            raise Conflict(
                f"{leader.member.name} has {shown(are[0][first])} where {other.member.name} has "
                f"{shown(are[1][first])}, though the two matched before. {fix}"
            )


def _words_at_equal_ids(first: Entries, second: Entries, offset: int) -> tuple[Array, Array]:
    _, ours, theirs = np.intersect1d(first.ids, second.ids + offset, return_indices=True)
    return first.values[ours].reshape(-1), second.values[theirs].reshape(-1)


def _refuse_staying(leader: _Versions, member: Member, versions: _Versions | None) -> None:
    """`member` is not replaced. Without `versions`, any of its entries may go with any id."""
    (old, new), taken = leader.moves, leader.taken_over
    if versions and (old.size or taken.size):
        if member.kind != "ids" and len(np.unique(fingerprints(versions.old.values))) == 1:
            return
        concerned = versions.holds(old) | versions.holds(new)
        old, new, taken = old[concerned], new[concerned], taken[versions.holds(taken)]
    if old.size or taken.size:
        what = leader.tell_move(old[0], new[0]) if old.size else leader.tell_takeover(taken[0])
        raise Conflict(
            f"{what}, but {member.name} is still laid out by the old ids. {member.how_to_replace}"
            + (" Or keep each known entry on its line." if leader.member.has_words else "")
        )


def _refuse_moved_constants(change: Change, space: Space, leader: _Versions) -> None:
    """The graph may single out one word by its id, such as the one that stands for unknown ones."""
    graph, (old, new) = change.catalogue.graph, leader.moves
    for use in space.uses if old.size and leader.member.has_words else ():
        for tensor, (shift, _) in use.trail.items():
            tests = [user for user, _ in graph.uses(tensor) if user.op in ("Equal", "NotEqual")]
            named = [(user, each) for user in tests for each in user.inputs if each != tensor]
            if (maker := graph[tensor]).op in ops.FINDS:
                named.append((maker, maker.inputs[2]))
            for node, operand in named if shift is not None else ():
                value = ids.constant_behind(graph, operand)
                if value is None or value.dtype.kind not in "iuf":
                    continue
                start = space.places[use.target] + (shift or 0)
                for at in np.flatnonzero(np.isin(old, value + start)):
                    is_chosen = node.op not in ops.FINDS and old[at] != start
                    if is_chosen or _SPECIAL_WORD.fullmatch(leader.entry(old[at])):
                        raise SizeFixedError(
                            node,
                            f"takes the id {old[at] - start} as a constant, and "
                            f"{leader.tell_move(old[at], new[at])}",
                            "Keep that entry on its line, or export the model again.",
                        )
