"""Variables from another model are laid out by that model's vocabularies, so those come along."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from finalizer.base.errors import InputError
from finalizer.mapping.rules import Load
from finalizer.release.refresh.change import Change, Conflict
from finalizer.release.refresh.id_spaces import ids
from finalizer.release.refresh.id_spaces.catalogue import Catalogue, catalogue_of
from finalizer.release.refresh.id_spaces.members import (
    Entries,
    Member,
    Space,
    fingerprints,
    shared_entries,
    shown,
)
from finalizer.storage.checkpoints import CheckpointReader
from finalizer.storage.saved_model import is_saved_model, open_saved_model


@dataclass(frozen=True)
class Brought:
    """What `member` must hold, for the variable `table` that comes from the model in `folder`.

    `file` is that model's asset, if the vocabulary is one there.
    """

    member: Member
    entries: Entries
    table: str
    checkpoint: str
    folder: str
    file: str | None


def vocabularies_for(
    catalogue: Catalogue, loads: Mapping[str, Load], given: Collection[str]
) -> list[Brought]:
    """`given` are the checkpoint keys and vocabularies that the user replaces."""
    by_checkpoint, found = defaultdict(list), []
    for load in loads.values():
        by_checkpoint[load.checkpoint].append(load)
    for checkpoint, own in by_checkpoint.items():
        with _donor(checkpoint) as donor:
            if donor:
                _refuse_other_preprocessing(catalogue, donor, own)
            for load in own:
                for space, table in _indexed_by_words(catalogue, load.target):
                    brought = list(_brought(space, table, load, catalogue, donor))
                    found += brought
                    if not brought:
                        _refuse_unless_given(catalogue, space, table, load, given)
    return found


@contextlib.contextmanager
def _donor(checkpoint: str) -> Iterator[Catalogue | None]:
    """None for a bare checkpoint, and for a model that cannot be served as it is."""
    folder = os.path.dirname(os.path.dirname(checkpoint))
    with contextlib.ExitStack() as stack:
        donor = None
        if os.path.basename(checkpoint) == "variables" and is_saved_model(folder or "."):
            with contextlib.suppress(InputError, tf.errors.OpError):
                donor = stack.enter_context(catalogue_of(open_saved_model(folder or ".")))
        yield donor


def _indexed_by_words(catalogue: Catalogue, key: str) -> Iterator[tuple[Space, Member]]:
    for space in catalogue.spaces:
        if any(each.has_words for each in space.members):
            every = dict.fromkeys([*space.members, *space.dependents])
            yield from ((space, m) for m in every if key in m.sources and not m.has_words)


def _brought(
    space: Space, table: Member, load: Load, catalogue: Catalogue, donor: Catalogue | None
) -> Iterator[Brought]:
    if donor is None:
        return
    theirs = [
        (member, _offset(other, member, rows))
        for other, rows in _indexed_by_words(donor, load.source)
        for member in other.members
        if member.has_words and (rows.kind, rows.axis) == (table.kind, table.axis)
    ]
    for member in (each for each in space.members if each.has_words):
        ours, offset = member.entries(catalogue.evaluator), _offset(space, member, table)
        ranked = []
        for other, other_offset in theirs:
            entries = other.entries(donor.evaluator)
            if entries.values.dtype != ours.values.dtype:
                continue
            if offset is not None and other_offset is not None:
                entries = Entries(entries.ids + other_offset - offset, entries.values)
            shared = np.isin(fingerprints(entries.values), fingerprints(ours.values)).sum()
            if shared or other.kind == member.kind:
                rank = (shared, other.kind == member.kind, other.name == member.name)
                ranked.append((rank, other, entries))
        if ranked:
            _, other, entries = max(ranked, key=lambda each: each[0])
            folder = donor.model.source.folder
            files = (os.path.join(folder, "assets", name) for name in other.sources)
            file = next(filter(tf.io.gfile.exists, files), None)
            yield Brought(member, entries, table.name, load.checkpoint, folder, file)


def _offset(space: Space, member: Member, table: Member) -> int | None:
    """What to add to one of the member's ids, to get the table's row."""
    return space.members[member] - space.members[table] if table in space.members else None


def _refuse_unless_given(
    catalogue: Catalogue, space: Space, table: Member, load: Load, given: Collection[str]
) -> None:
    words = [each for each in space.members if each.has_words]
    if any(not each.sources.isdisjoint(given) for each in words):
        return
    new = CheckpointReader(load.checkpoint).read(load.source)
    if not np.array_equal(new, CheckpointReader(catalogue.model.prefix).read(load.target)):
        raise InputError(
            f"{table.name} has a row for each entry of {words[0].name}, and {load.checkpoint} "
            "does not say which vocabulary it was trained with. Load it from that training run's "
            "SavedModel, or give that vocabulary, even if it is unchanged. "
            + words[0].how_to_replace
        )


def refuse_other_words(change: Change, brought: Brought, is_given: bool) -> None:
    """A vocabulary that the user gave may rename entries. It may move none."""
    ours, theirs = brought.member.entries(change.after), brought.entries
    keys = [Entries(each.ids, fingerprints(each.values)) for each in (theirs, ours)]
    there, here = shared_entries(*keys)
    name, trained = brought.member.name, f"{brought.table} in {brought.folder} was trained with"
    fix = "Give the one that it was trained with." if is_given else brought.member.how_to_replace
    if change.is_replaced(brought.member) and not is_given:
        fix = f"Refresh {brought.folder} instead."
    for at in np.flatnonzero(there != here)[:1]:
        word = shown(theirs.values[np.searchsorted(theirs.ids, there[at])])
        raise Conflict(
            f"{trained} {word} at id {there[at]}, and {name} has it at {here[at]}. {fix}"
        )
    if not is_given and not same_entries(ours, theirs):
        raise Conflict(f"{trained} other entries than {name} has. {fix}")


def same_entries(first: Entries, second: Entries) -> bool:
    pairs = (
        zip(e.ids.tolist(), fingerprints(e.values).tolist(), strict=True) for e in (first, second)
    )
    return set(next(pairs)) == set(next(pairs))


def _refuse_other_preprocessing(catalogue: Catalogue, donor: Catalogue, loads: list[Load]) -> None:
    """What `adapt` learns, such as a mean or bucket boundaries, is exported as constants."""
    ours = _learned_constants(catalogue, {each.target for each in loads})
    theirs = _learned_constants(donor, {each.source for each in loads})
    for (label, op), values in ours.items():
        if (label, op) in theirs and values - theirs[label, op] and theirs[label, op] - values:
            raise InputError(
                f"The variables of {donor.model.source.folder} were trained on other "
                f"preprocessing: there the op {label} ({op}) has other constants. Refresh that "
                "model itself, or take only the variables that do not depend on this op."
            )


def _learned_constants(catalogue: Catalogue, keys: set[str]) -> dict[tuple[str, str], set[bytes]]:
    """Those that a request passes before it meets the variables, by the op that takes them."""
    graph, found = catalogue.graph, defaultdict(set)
    loaded = [name for name, each in catalogue.model.variables.items() if each.key in keys]
    after = ids.fed_by(graph, loaded) & catalogue.model.served()
    weights_only = after - ids.fed_by(graph, graph.fed)
    meetings = [n for n in after if any(t.node in weights_only for t in graph[n].inputs)]
    for node in map(graph.__getitem__, ids.feeding(graph, meetings) - after):
        values = [ids.constant_behind(graph, each) for each in node.inputs]
        floats = [v for v in values if v is not None and v.dtype.kind == "f" and v.ndim]
        if node.op == "Bucketize":
            floats.append(np.array(node.attr("boundaries")))
        if floats and node.op not in ("Identity", "Cast"):
            # Keras numbers the layers of one process, so the same layer may have another suffix.
            label = re.sub(r"_\d+\b", "", node.label)
            found[label, node.op].add(b"".join(each.tobytes() for each in floats))
    return found
