"""An id space: the members that have to agree on what each id stands for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from finalizer.graph.ir import Node, Tensor
from finalizer.release.refresh.id_spaces.ids import Step
from finalizer.release.refresh.id_spaces.members import Member

RESERVED_ROWS = 2  # What a table may have beyond its vocabulary, for padding and unknown words.


@dataclass(eq=False)
class Use:
    """`node` takes `ids` as positions in `target`, which is an axis or a lookup table."""

    node: Node
    target: Hashable
    ids: Tensor
    trail: dict[Tensor, Step]


@dataclass(eq=False)
class Space:
    """`places` says where each axis and other anchor starts, and `members` where each member does.

    `dependents` are laid out by something that is computed from the ids, such as a hash of them.
    `indirect` are the uses that do so. `rankings` are the tensors in which the model picks ids.
    """

    places: dict[Hashable, int]
    members: dict[Member, int]
    uses: list[Use]
    rankings: list[Tensor]
    indirect: list[Use] = field(default_factory=list)
    dependents: list[Member] = field(default_factory=list)

    @property
    def has_ids(self) -> bool:
        return bool(self.uses or self.rankings or any(each.has_words for each in self.members))
