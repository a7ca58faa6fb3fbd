"""A model before and after its replacements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from finalizer.graph.ir import Node
from finalizer.release.refresh.evaluation import Evaluator
from finalizer.release.refresh.id_spaces.catalogue import Catalogue
from finalizer.release.refresh.id_spaces.members import Member, Space

_EXPORT_AGAIN = "Keep the size, or export the model again with the new one."


class Conflict(Exception):
    """The replacements do not fit the rest of the model. The text completes "Cannot ...: "."""


class SizeFixedError(Conflict):
    def __init__(self, node: Node, what: str, fix: str = _EXPORT_AGAIN) -> None:
        super().__init__(f"the op {node.label} ({node.op}) {what}. {fix}")


@dataclass(frozen=True)
class Change:
    """`origins` has each replaced checkpoint key and vocabulary, with the checkpoint it came from.

    That is "" for one that the user gave. Both evaluators' graphs have the same nodes.
    """

    catalogue: Catalogue
    after: Evaluator
    origins: Mapping[str, str]

    @property
    def before(self) -> Evaluator:
        return self.catalogue.evaluator

    def is_replaced(self, member: Member) -> bool:
        return not member.sources.isdisjoint(self.origins)

    def came_together(self, *members: Member) -> bool:
        """Whether one checkpoint gave them all, so that they agree as they did there."""
        found = {
            self.origins.get(source, "") for each in members for source in each.sources or [""]
        }
        return len(found) == 1 and found != {""}

    def ends(self, member: Member) -> tuple[int, int]:
        return member.end(self.before), member.end(self.after)

    def resized_in(self, space: Space) -> dict[Member, tuple[int, int]]:
        replaced = (each for each in space.members if self.is_replaced(each) and each.kind != "ids")
        ends = {each: self.ends(each) for each in replaced}
        return {each: (old, new) for each, (old, new) in ends.items() if old != new}
