"""The one graph traversal. It does not recurse, so depth is no limit."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Step = Callable[[Item], Iterable[Item]]


def walk(
    starts: Iterable[Item], step: Step[Item], stop: Callable[[Item], object] | None = None
) -> Iterator[Item]:
    """`starts` and all that `step` leads to, once each and the nearest first.

    An item for which `stop` holds is given too, but not followed. `step` sees an item only after
    the caller has.
    """
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:  # Grows while it is read.
        yield item
        for each in () if stop and stop(item) else step(item):
            if each not in seen:
                seen.add(each)
                found.append(each)


def post_order(
    starts: Iterable[Item], step: Step[Item], done: Container[Item] = ()
) -> Iterator[Item]:
    """The same items, each after all that it leads to. Those in `done` are left out unfollowed."""
    seen, path = set[Item](), [(list[Item](), iter(starts))]
    while path:
        item, following = path[-1]
        for each in following:
            if each not in seen and each not in done:
                seen.add(each)
                path.append(([each], iter(step(each))))
                break
        else:
            path.pop()
            yield from item
