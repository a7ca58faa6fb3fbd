"""What a path depends on through symbolic links, so that no delete leaves it dangling."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import PurePath

from finalizer.storage.files import is_local


def places_behind(path: str) -> Iterator[str]:
    """`path`, and every step of every link on the way to it and to the files in it."""
    if not is_local(path):
        yield path
        return
    # Not abspath, which would cancel `link/..` without following the link.
    pending, followed, searched = [os.path.join(os.getcwd(), path)], set[str](), set[str]()
    while pending:
        yield from _steps_to(current := pending.pop(), followed)
        if (real := os.path.realpath(current)) not in searched:
            searched.add(real)
            for parent, folders, files in os.walk(real):
                entries = (os.path.join(parent, name) for name in folders + files)
                pending += filter(os.path.islink, entries)


def places_linked_from(path: str) -> Iterator[str]:
    """Every step of `path` if it is a link, and else of each link below it."""
    below = os.walk(path) if not os.path.islink(path) else ()
    entries = (os.path.join(at, name) for at, folders, files in below for name in folders + files)
    for link in filter(os.path.islink, (path, *entries)):
        yield from _steps_to(os.path.join(os.getcwd(), link), set())


def holds(path: str, place: str) -> bool:
    """Whether deleting `path` would delete `place`, which `places_behind` gave."""
    return PurePath(place).is_relative_to(_unfollowed(path) if is_local(path) else path)


def _steps_to(path: str, followed: set[str]) -> Iterator[str]:
    for step in (path, *map(str, PurePath(path).parents)):
        yield (place := _unfollowed(step))
        if os.path.islink(place) and place not in followed:
            followed.add(place)
            yield from _steps_to(os.path.join(os.path.dirname(place), os.readlink(place)), followed)


def _unfollowed(path: str) -> str:
    """The real place of the entry itself, even if that is a link."""
    parent, name = os.path.split(PurePath(path))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))
