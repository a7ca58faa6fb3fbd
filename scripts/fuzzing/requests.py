"""The requests that a server would pass to a program, whatever its signature says."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .canvas import USUAL_SIZES, Canvas, Input

_WORDS = np.array([b"", b"a", b"b", b"cat", b"dog", b"\xff"], object)
_CHANGED_INPUTS = 2  # Of each kind of request that changes a single input.


@dataclass(frozen=True)
class Request:
    """`outside` names an input of another rank or width than the signature's."""

    kind: str
    arrays: dict[str, np.ndarray]
    outside: str = ""


def values(given: Input, sizes: dict[str, int], seed: int, shape: tuple | None = None):
    draw = np.random.default_rng([seed, *given.name.encode()])
    shape = [sizes.get(axis, axis) for axis in given.axes] if shape is None else shape
    if given.dtype == "float32":
        return np.asarray(draw.normal(size=shape), "float32")
    if given.dtype == "string":
        return np.asarray(draw.choice(_WORDS, shape), object)
    if given.dtype == "bool":
        flags = np.asarray(draw.random(shape) < 0.7)
        flags[(..., slice(1))[: flags.ndim + 1]] |= flags.ndim > 0  # A mask leaves one position.
        return flags
    count = max(1, sizes.get(given.count, given.count))
    return np.asarray(draw.integers(0, count, shape), given.dtype)


def requests_for(canvas: Canvas, seed: int) -> Iterator[Request]:
    """The first is the ordinary one, of which those with changed values are copies."""
    draw, inputs, usual = random.Random(seed), list(canvas.inputs), USUAL_SIZES | canvas.declared
    names = sorted({axis for each in inputs for axis in each.axes if isinstance(axis, str)})

    def arrays(**sizes: int) -> dict[str, np.ndarray]:
        return {each.name: values(each, usual | sizes, seed) for each in inputs}

    def some(test) -> list[Input]:
        fitting = list(filter(test, inputs))
        return draw.sample(fitting, min(len(fitting), _CHANGED_INPUTS))

    def reshaped(given: Input, axis: int, size: int, base: dict) -> dict[str, np.ndarray]:
        shape = list(base[given.name].shape)
        shape[axis] = size
        return base | {given.name: values(given, usual, seed, tuple(shape))}

    yield Request("ordinary", ordinary := arrays())
    single, several = arrays(batch=1), arrays(batch=4)
    yield from (Request("other sizes", each) for each in (single, several))
    for _ in range(3):
        sizes = {name: draw.choice([1, 2, 3, 5, 7, 12]) for name in names if name != "users"}
        yield Request("other sizes", arrays(**sizes))
    for name in names:
        yield Request("other sizes", arrays(**{name: draw.choice([usual[name] * 2, 70])}))
        yield Request("empty", arrays(**{name: 0}))
    for given in some(lambda each: each.axes):
        for axis, name in enumerate(given.axes):
            size = several[given.name].shape[axis]
            if isinstance(name, str):
                yield Request("broadcasting", reshaped(given, axis, 1, several))
                yield Request("broadcasting", reshaped(given, axis, 3, arrays(**{name: 1})))
                yield Request("ill-sized", reshaped(given, axis, size + 1, several))
                yield Request("ill-sized", reshaped(given, axis, 0, several))
            else:
                wrong = reshaped(given, axis, draw.choice([0, 1, size + 1, 2 * size]), several)
                yield Request("ill-sized", wrong, given.name)
        if given.axes[0] == "users":
            yield Request("ill-sized", reshaped(given, 0, 2, arrays(batch=0)))
        value = several[given.name]
        for other in (value[None], value[..., None], value[0, ...]):
            yield Request("ill-sized", several | {given.name: other}, given.name)
    columns = [each.name for each in inputs if each.is_column]
    for base in (single, several) if columns else ():
        for chosen in (columns, [draw.choice(columns)]):
            yield Request("vector", base | {name: base[name][:, 0] for name in chosen})
    floats = [each.name for each in inputs if each.dtype == "float32"]
    if floats:
        constant = {name: np.full_like(ordinary[name], draw.choice([0, -1, 3])) for name in floats}
        yield Request("constant", ordinary | constant)
        many = arrays(batch=12)
        whole = {name: np.floor(np.abs(many[name]) * 40) % 10 for name in floats}
        yield Request("round numbers", many | whole)
    for given in some(lambda each: each.dtype == "float32"):
        for bad in (np.nan, np.inf, -np.inf):
            yield Request("non-finite", _with_one(ordinary, given, bad, draw))
    for given in some(lambda each: each.dtype.startswith("int")):
        count = usual.get(given.count, given.count)
        for bad in (-1, count, count + 1000):
            yield Request("out of range", _with_one(ordinary, given, bad, draw))
        if (empty := arrays(batch=0))[given.name].size:
            yield Request("out of range", _with_one(empty, given, count, draw))
    yield from _padded(inputs, arrays(batch=6), draw)
    for count in (1, 3) if len(inputs) > 1 else ():
        many, picks = arrays(batch=8), [draw.randrange(count) for _ in range(8)]
        same = [each.name for each in inputs if each.axes[:1] == ("batch",)]
        same = same[: -1 if draw.random() < 0.5 else None]
        yield Request("repeated rows", many | {name: many[name][picks] for name in same})


def _padded(inputs: list[Input], arrays: dict, draw: random.Random) -> Iterator[Request]:
    """Masks, ids and features are 0 at the padded positions, but for one bad value or many."""
    sequences = [each for each in inputs if each.axes[:2] == ("batch", "length")]
    for kind in ("right", "left", "holes", "no position", "bad value", "huge") if sequences else ():
        rows, length = arrays[sequences[0].name].shape[:2]
        is_real = np.arange(length) < np.array([[draw.randint(1, 3)] for _ in range(rows)])
        is_real = is_real[:, ::-1] if kind == "left" else is_real
        is_real = (
            np.array([draw.sample(list(r), length) for r in is_real])
            if kind == "holes"
            else is_real
        )
        is_real[1] &= kind != "no position"
        changed = {}
        for given in sequences:
            value = changed[given.name] = arrays[given.name].copy()
            is_float, is_mask = given.dtype == "float32", given.count == 2
            if is_mask and not is_float and given.dtype != "string":
                value[is_real], value[~is_real] = 1, 0
            elif kind == "huge" and is_float:
                value[~is_real] *= draw.choice([1e3, 1e6])
            elif kind == "bad value" and given.dtype != "string":
                value[0, -1] = draw.choice([np.nan, np.inf]) if is_float else 1000
            elif given.dtype != "string":
                value[~is_real] = 0
        yield Request("padded", arrays | changed)


def _with_one(arrays: dict, given: Input, value: float, draw: random.Random) -> dict:
    changed = arrays[given.name].copy()
    changed.flat[draw.randrange(changed.size)] = value
    return arrays | {given.name: changed}


def nudged(request: Request) -> dict[str, np.ndarray]:
    """With other last bits, to show how far rounding alone moves the answer."""
    draw = np.random.default_rng(0)
    return {
        name: value * (1 + draw.choice([-2, -1, 1, 2], value.shape) * 2.0**-23).astype("float32")
        if value.dtype == "float32"
        else value
        for name, value in request.arrays.items()
    }
