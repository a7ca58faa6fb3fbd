"""What the check learns about one signature by running the reference."""

from __future__ import annotations

from dataclasses import dataclass, field

from finalizer.check.answers import Answer, AnswerStore
from finalizer.check.compare.arrays import Scale
from finalizer.check.coverage import gaps
from finalizer.check.reference.ancestry import Ancestry
from finalizer.runtime.effects import PYTHON_OPS
from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Arrays


@dataclass
class SignatureProbe:
    """What the check knows about one signature of the reference."""

    signature: Signature
    ops: frozenset[str]
    ancestry: dict[str, Ancestry]  # By output.
    writes_state: bool
    inputs: str = "generated"
    given: int = 0  # How many of the first requests are the user's.
    requests: list[Arrays] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: str = ""  # Why there are no requests.
    lacks_state: bool = False  # A variable or table is missing in a session.
    random: set[str] = field(default_factory=set)
    random_shapes: set[str] = field(default_factory=set)
    always_varies: set[str] = field(default_factory=set)
    has_random_state: bool = False  # Chance reaches a variable.
    samples: list[Answer] = field(default_factory=list)  # More answers to the smallest request.
    # By output: the forms of request on which it varies, though no random op reaches it.
    unsteady: dict[str, set[object]] = field(default_factory=dict)
    rounding: dict[str, dict[int, float]] = field(default_factory=dict)  # By output, id(request).
    store: AnswerStore = field(default_factory=AnswerStore)  # Every kept answer goes through it.
    scales: dict[tuple[str, int | None], Scale] = field(default_factory=dict)
    twin_of: str | None = None
    other_ranges: set[int] = field(default_factory=set)  # id(request), for unusual floats.
    coverage: gaps.Coverage = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.signature.name

    def scale(self, output: str, request: Arrays | None = None) -> Scale:
        """A request in another range of floats has its own, so that it loosens no other's."""

        def group(each: Arrays | None) -> int | None:
            return id(each) if id(each) in self.other_ranges else None

        if (key := (output, group(request))) not in self.scales:
            pairs = zip(self.requests, self.answers, strict=True)
            self.scales[key] = Scale(a[output] for each, a in pairs if group(each) == key[1])
        return self.scales[key]

    @property
    def unservable(self) -> str:
        """Why no server can run this signature, if none can."""
        if self.ops & PYTHON_OPS:
            return "It calls Python code (tf.py_function), which a server cannot run."
        return "" if self.signature.is_dense else "Predict cannot carry sparse or ragged tensors."


def batch_size(request: Arrays) -> int | None:
    """The first dimension that all inputs share, if they do."""
    sizes = {value.shape[0] if value.ndim else None for value in request.values()}
    return sizes.pop() if len(sizes) == 1 else None


def same_requests(one: list[Arrays], other: list[Arrays]) -> bool:
    """Whether both hold the same values, under whatever names."""
    first, second = ([v for request in side for v in request.values()] for side in (one, other))
    return len(first) == len(second) and all(
        a.shape == b.shape and ((a == b) | (a != a)).all()
        for a, b in zip(first, second, strict=True)
    )


def tells_of_missing_state(error: str) -> bool:
    return any(
        words in error for words in ("uninitialized", "not initialized", "not find variable")
    )
