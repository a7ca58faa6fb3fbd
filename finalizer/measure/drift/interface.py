"""The changes to a signature that would break its callers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from finalizer.runtime.meta_graph import Signature
from finalizer.runtime.session import Array

Shape = tuple[int | None, ...] | None
_OWN_CALLS = ("tensorflow/serving/classify", "tensorflow/serving/regress")
# Behind these, an answer's size may depend on the weights, as a detector's number of boxes does.
_SIZED_BY_VALUES = (
    *("Where", "Unique", "NonMaxSuppression", "While", "Enter", "Switch", "If", "Case", "CTC"),
    *("DynamicPartition", "Ragged", "Sparse", "Bincount", "ListDiff", "StringSplit"),
)


def breaking_changes(model: Signature | None, reference: Signature) -> Iterator[str]:
    """A wider input shape and a new signature break nothing."""
    if model is None:
        yield "the signature is gone."
        return
    for side in ("input", "output"):
        yield from _port_changes(side, model, reference)
    new, old = model.definition, reference.definition
    for key in sorted(model.inputs.keys() - set(new.defaults)):
        if key not in reference.inputs:
            yield f"the input {key!r} is new."
        elif key in old.defaults:
            yield f"the input {key!r} has lost its default."
    for key in sorted(set(old.defaults) & set(new.defaults)):
        if old.defaults[key] != new.defaults[key]:
            yield f"the input {key!r} has a different default."
    if old.method_name in _OWN_CALLS and new.method_name != old.method_name:
        yield f"its method name is {new.method_name!r}, not {old.method_name!r}."


def _port_changes(side: str, model: Signature, reference: Signature) -> Iterator[str]:
    ports, before = getattr(model, f"{side}s"), getattr(reference, f"{side}s")
    for key, old in before.items():
        if (new := ports.get(key)) is None:
            yield f"the {side} {key!r} is gone."
        elif new.dtype != old.dtype:
            yield f"the {side} {key!r} is {new.dtype.name}, not {old.dtype.name}."
        elif _is_refused(old.shape, new.shape, is_input=side == "input"):
            yield f"the {side} {key!r} has the shape {list(new.shape)}, not {_text(old.shape)}."
    if len(before) == 1 and before.keys() < ports.keys():
        yield f"it has a second {side}, which breaks REST callers: there a single one has no name."


def _is_refused(old: Shape, new: Shape, *, is_input: bool) -> bool:
    """An input may not become narrower. An output that is declared less exactly may be the same."""
    if old is None or new is None:
        return is_input and new is not None
    return len(old) != len(new) or any(
        now is not None and now != was and (is_input or was is not None)
        for was, now in zip(old, new, strict=True)
    )


def _text(shape: Shape) -> str:
    return "any" if shape is None else str(list(shape))


def changed_shape(
    old: Sequence[tuple[int, ...]], new: Sequence[Array], ops: Collection[str]
) -> str | None:
    """What the answers show and the signature does not. `ops` are those behind the output."""
    may_vary = any(word in op for op in ops for word in _SIZED_BY_VALUES)
    for was, answer in zip(old, new, strict=True):
        if len(was) != answer.ndim or (was != answer.shape and not may_vary):
            return f"has the shape {list(answer.shape)}, not {list(was)}."
    return None if any(answer.size for answer in new) else "is empty in every answer."
