"""What may be assumed about an op, and about a value."""

from __future__ import annotations

import math

from jaxlib.mlir import ir

from finalizer.rewrite.stablehlo.program import (
    Op,
    Value,
    functions_reached,
    is_token,
    name_of,
    within,
)

SMALL_BYTES = 4096
CONTROL_FLOW = frozenset({"while", "case", "if"})
# XLA gives these no pass over memory of their own.
VIEWS = frozenset({"reshape", "broadcast_in_dim", "broadcast", "transpose", "slice"})
LITERALS = frozenset({"constant", "iota"})
TRANSCENDENTAL = frozenset(
    {"exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "power", "atan2"}
    | {"sine", "cosine", "tan", "tanh", "sqrt", "rsqrt", "cbrt"}
)
UNFUSED = frozenset(
    {"dot_general", "dot", "convolution", "reduce", "reduce_window", "sort", "scatter", "fft"}
    | {"select_and_scatter", "cholesky", "triangular_solve", "composite"}
)
# An allow-list: their results follow from their operands, on every platform, and they cannot fail.
_PURE = (
    CONTROL_FLOW
    | VIEWS
    | LITERALS
    | TRANSCENDENTAL
    | UNFUSED
    | {"abs", "add", "subtract", "multiply", "divide", "remainder", "negate", "sign", "clamp"}
    | {"maximum", "minimum", "ceil", "floor", "round_nearest_afz", "round_nearest_even"}
    | {"and", "or", "xor", "not", "popcnt", "count_leading_zeros", "compare", "select"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "is_finite"}
    | {"convert", "bitcast_convert", "reduce_precision", "complex", "real", "imag"}
    | {"concatenate", "pad", "reverse", "gather", "dynamic_slice", "dynamic_update_slice"}
    | {"batch_norm_inference", "optimization_barrier"}
)
# Pure too, but they are resolved only once a request's shapes are known.
_SHAPE_DEPENDENT = frozenset(
    {"get_dimension_size", "real_dynamic_slice"}
    | {f"dynamic_{op}" for op in ("broadcast_in_dim", "reshape", "iota", "pad", "gather", "conv")}
)
_STRUCTURE = frozenset({"return", "func.return", "func.func"})
_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"complex<f{bits}>": f"complex{2 * bits}" for bits in (32, 64)},
}
_OTHER_LENGTH = 32  # As in the cost model: for a free size that is not the batch's.


def why_not_movable(op: Op, functions: dict[str, Op]) -> str | None:
    """The reason, if running the op ahead of time and on the CPU is not known to be the same."""
    for each in _run_by(op, functions):
        if (name := name_of(each)) == "custom_call":
            target = each.attributes["call_target_name"].value
            return f"{target} is a custom call, which may depend on the server or have side effects"
        if name.startswith("rng"):
            return "it draws random numbers, which may differ by platform or from call to call"
        if any(map(is_token, [*each.operands, *each.results])):
            return "it has side effects"
        if name not in _PURE and name not in _STRUCTURE:
            return f"{name} is not known to be free of side effects"
    return None


def is_removable(op: Op, functions: dict[str, Op]) -> bool:
    """Whether nothing is lost with the op, if its results are unused."""
    return name_of(op) not in _STRUCTURE and all(
        (name := name_of(each)) in _PURE or name in _SHAPE_DEPENDENT or name in _STRUCTURE
        for each in _run_by(op, functions)
    )


def _run_by(op: Op, functions: dict[str, Op]) -> list[Op]:
    inner = within(op)
    composites = [each for each in inner if name_of(each) == "composite"]
    called = functions_reached(functions, composites)
    return inner + [each for name in called for each in within(functions[name])]


def is_static(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape


def stored_dtype(value: Value) -> str | None:
    """NumPy's name for the value's dtype, if a checkpoint can hold the value."""
    return _DTYPES.get(str(value.type.element_type)) if elements(value) else None


def elements(value: Value, rows: int = 1) -> int:
    if not isinstance(kind := value.type, ir.RankedTensorType):
        return 0
    known = [size for size in kind.shape if size >= 0]
    free = kind.rank - len(known)
    return math.prod(known) * (rows * _OTHER_LENGTH ** (free - 1) if free else 1)


def size_of(value: Value, rows: int = 1) -> int:
    """In bytes."""
    if not (count := elements(value, rows)):
        return 0
    item, parts = value.type.element_type, 1
    if isinstance(item, ir.ComplexType):
        item, parts = item.element_type, 2
    return count * parts * max(1, getattr(item, "width", 8) // 8)


def weight_bytes(op: Op) -> int:
    """The size of a constant that is large enough to count as a weight, or 0."""
    if name_of(op) != "constant" or getattr(op.attributes["value"], "is_splat", False):
        return 0
    return size if (size := size_of(op.results[0])) > SMALL_BYTES else 0
