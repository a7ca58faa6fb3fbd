"""What a path depends on through symbolic links, so that no delete leaves it dangling."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import PurePath

from finalizer.base.walk import walk
from finalizer.storage.files import PathLike, is_local


def places_behind(path: str) -> list[str]:
    """`path`, and every step of every link on the way to it and to the files in it."""
    if not is_local(path):
        return [path]
    links_below = functools.cache(_links_below)
    start = os.path.join(os.getcwd(), path)
    return _steps_to(walk([start], lambda each: links_below(os.path.realpath(each))))


def places_linked_from(path: str) -> list[str]:
    """Every step of `path` if it is a link, and else of each link below it."""
    return _steps_to([path] if os.path.islink(path) else _links_below(path))


def holds(path: str, place: str) -> bool:
    """Whether deleting `path` would delete `place`, which `places_behind` gave."""
    return PurePath(place).is_relative_to(_unfollowed(path) if is_local(path) else path)


def _links_below(folder: str) -> list[str]:
    below = (os.path.join(at, name) for at, dirs, files in os.walk(folder) for name in dirs + files)
    return list(filter(os.path.islink, below))


def _steps_to(paths: Iterable[str]) -> list[str]:
    def steps(path: str) -> Iterable[str]:
        whole = PurePath(os.getcwd(), path)  # abspath would cancel `link/..` without following it.
        return map(_unfollowed, (whole, *whole.parents))

    def follow(link: str) -> Iterable[str]:
        return steps(os.path.join(os.path.dirname(link), os.readlink(link)))

    starts = (place for path in paths for place in steps(path))
    return list(walk(starts, follow, stop=lambda place: not os.path.islink(place)))


def _unfollowed(path: PathLike) -> str:
    """The real place of the entry itself, even if that is a link."""
    parent, name = os.path.split(PurePath(path))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))
