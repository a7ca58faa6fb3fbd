"""What a pattern draws on: inputs, weights, the results of earlier patterns, and chance."""

import math
import random
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
# The sizes that a request chooses, as a signature may fix them.
USUAL_SIZES = {"batch": 3, "users": 1, "length": 6, "height": 8, "width": 8, "candidates": 4}


@dataclass(frozen=True)
class Input:
    """An axis is the name of a size that requests choose, or a number of features.

    Integers lie below `count`, which may be the name of a size.
    """

    name: str
    axes: tuple[str | int, ...]
    dtype: str
    count: int | str

    @property
    def is_column(self) -> bool:
        return self.axes[1:] == (1,)


class Canvas:
    """`declared` has the sizes that the signature fixes. `width` is that of a new layer."""

    def __init__(self, declared: dict[str, int], width: int) -> None:
        self.declared, self.width = declared, width
        self.inputs: dict[Input, tf.Tensor] = {}
        self.results: list[tf.Tensor] = []
        self.read: set[int] = set()
        self.has_steps = False  # Whether the last bit of an input may rightly change an answer.
        self.needs_onednn = self.avoids_onednn = False  # The second respells what needs it.
        self.random = random.Random(0)

    def pick(self, *options):
        return self.random.choice(options)

    def maybe(self, chance: float = 0.2) -> bool:
        return self.random.random() < chance

    def weight(self, *shape: int, positive: bool = False) -> tf.Tensor:
        values = np.random.default_rng(self.random.getrandbits(32)).normal(size=shape)
        values = np.abs(values) + 0.5 if positive else values / math.sqrt(math.prod(shape[:-1]))
        with tf.init_scope():
            return v1.Variable(values.astype("float32"), use_resource=True)

    def table(self, count: int, width: int) -> tf.Tensor:
        return self.weight(count, width) * math.sqrt(count)

    def input(
        self,
        *axes: str | int,
        dtype: str = "float32",
        count: int | str = 2,
        declared: dict[str, int] | None = None,
    ) -> tf.Tensor:
        sizes = self.declared | (declared or {})
        new = Input(f"input{len(self.inputs)}_", axes, dtype, count)
        shape = [sizes.get(axis) if isinstance(axis, str) else axis for axis in axes]
        with tf.init_scope():
            self.inputs[new] = v1.placeholder(dtype, shape, new.name)
        return self.inputs[new]

    def ids(self, count: int | str, *axes: str | int) -> tf.Tensor:
        return self.input("batch", *axes, dtype=self.pick("int32", "int64"), count=count)

    def rows(self) -> tf.Tensor:
        earlier = self._earlier(2, 3, 4)
        if earlier is None:
            return self._features("batch")
        middle = list(range(1, earlier.shape.rank - 1))
        return tf.reduce_mean(earlier, middle) if middle else earlier

    def sequence(self) -> tf.Tensor:
        if (earlier := self._earlier(3)) is not None:
            return earlier
        if self.maybe():
            return tf.gather(self.table(40, self.width), self.ids(40, "length"))
        return self._features("batch", "length")

    def _features(self, *axes: str) -> tf.Tensor:
        """Now and then a slice of an input, whose width no rule may then rely on."""
        if self.maybe(0.1):
            return self.input(*axes, self.width + 3)[..., self.pick(slice(3, None), slice(-3))]
        return self.input(*axes, self.width)

    def rows_or_sequence(self) -> tf.Tensor:
        return self.sequence() if self.maybe(0.4) else self.rows()

    def image(self) -> tf.Tensor:
        earlier = self._earlier(4)
        return self.input("batch", "height", "width", self.width) if earlier is None else earlier

    def _earlier(self, *ranks: int) -> tf.Tensor | None:
        fitting = [
            index
            for index, each in enumerate(self.results)
            if each.shape.rank in ranks and 1 < (each.shape[-1] or 0) <= 8 * self.width
        ]
        if not fitting or self.maybe(0.1):
            return None
        self.read.add(index := fitting[-1] if self.maybe(0.8) else self.pick(*fitting))
        return self.results[index]

    def size(self, x: tf.Tensor, axis: int) -> int | tf.Tensor:
        """As a constant where the signature fixes it and the author makes use of that."""
        return x.shape[axis] if x.shape[axis] and self.maybe(0.3) else tf.shape(x)[axis]

    def matmul(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        spelling = self.pick("matmul", "matmul", "einsum", "tensordot")
        if spelling == "einsum":
            return tf.einsum(self.pick("...i,io->...o", _EQUATIONS[x.shape.rank]), x, kernel)
        return tf.tensordot(x, kernel, 1) if spelling == "tensordot" else tf.matmul(x, kernel)

    def biased(self, x: tf.Tensor) -> tf.Tensor:
        bias = self.weight(x.shape[-1])
        return x + bias if self.maybe() else tf.nn.bias_add(x, bias)

    def dense(self, x: tf.Tensor, units: int | None = None) -> tf.Tensor:
        return self.biased(self.matmul(x, self.weight(x.shape[-1], units or self.width)))

    def activated(self, x: tf.Tensor) -> tf.Tensor:
        return self.pick(tf.nn.relu, tf.nn.relu, *_OTHER_ACTIVATIONS)(x)

    def layer(self, x: tf.Tensor, units: int | None = None) -> tf.Tensor:
        return self.activated(self.dense(x, units))

    def leaked(self, x: tf.Tensor) -> tf.Tensor:
        """A near miss, now and then: the intermediate value is an output too."""
        if self.maybe(0.1) and x.graph is next(iter(self.inputs.values())).graph:
            self.results += [] if x.op._get_control_flow_context() else [x]
        return x


_EQUATIONS = {2: "bi,io->bo", 3: "bti,io->bto", 4: "bhwi,io->bhwo"}
_OTHER_ACTIVATIONS = (tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.tanh, tf.sigmoid, tf.nn.silu)
