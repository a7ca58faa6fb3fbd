"""What a user can ask of a rewrite."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from finalizer.base.arguments import Accepted, Names, above_zero, as_names, one_of
from finalizer.base.errors import InputError
from finalizer.base.options import Options, option
from finalizer.base.units import parse_size

_FREE_GROWTH_BYTES = 256 << 20
_GROWTH_PER_WEIGHT_BYTE = 3


class PlanOptions(Options):
    """Those that need no check, and so apply to `inspect` too."""

    exact: bool = option("Make no rewrite that changes floating-point rounding.", default=False)
    force: Names = option(
        "Cache these tensors, whatever their size or cost. Give names as inspect prints them, or "
        "patterns such as 'tower/*'.",
        default=(),
        convert=as_names,
        metavar="NAME",
        repeats=True,
    )
    forbid: Names = option(
        "Never cache these tensors. For a variable, cache nothing that is computed from it.",
        default=(),
        convert=as_names,
        metavar="NAME",
        repeats=True,
    )
    max_growth_bytes: int | None = option(
        "How much the weights may grow. By default, 256MiB plus 3 times their size.",
        default=None,
        accepts=Accepted(
            "a number of bytes, 0 or more",
            lambda size: isinstance(size, int | float) and 0 <= size < 2**63,
        ),
        in_command="Write it like 500MB.",
        flag="--max-growth",
        metavar="SIZE",
        parse=lambda text, _: parse_size(text),
    )

    def budget(self, weight_bytes: int) -> int:
        """How many bytes the weights may grow by."""
        if self.max_growth_bytes is not None:
            return int(self.max_growth_bytes)
        return _FREE_GROWTH_BYTES + _GROWTH_PER_WEIGHT_BYTE * weight_bytes


class RewriteChoices(PlanOptions):
    """Adds those that are settled by measuring candidates on the user's requests."""

    tables: str | None = option(
        "Quantise embedding tables to float16 or int8. Needs `inputs` and a threshold.",
        default=None,
        accepts=one_of("float16", "int8"),
        metavar="float16|int8",
    )
    products: str | None = option(
        "Run large matmuls in bfloat16, if that is measured to be faster on this CPU. Needs "
        "`inputs` and a threshold.",
        default=None,
        accepts=one_of("bfloat16"),
        metavar="bfloat16",
    )
    top_k: str | None = option(
        "Search an index in place of scoring every stored item. Needs `inputs` and a threshold on "
        "the overlap of the results, which is their recall.",
        default=None,
        accepts=one_of("approximate"),
        metavar="approximate",
    )
    within: Mapping[str, Any] | None = option(
        "How far `tables`, `products` and `top_k` may change the answers to `inputs`: the "
        'thresholds and `kinds` of `compare`, as in {"min_cosine": 0.999}.',
        default=None,
        accepts=Accepted('a dict, as in {"max_drift": 0.01}', lambda v: isinstance(v, Mapping)),
        flag=None,
    )
    tune: bool = option(
        "Time the model on `inputs` with and without each rewrite whose gain is uncertain, and "
        "keep the fastest version that passes the check.",
        default=False,
        accepts=Accepted(
            "True or False, with any time limit as tune_seconds", lambda v: isinstance(v, bool)
        ),
    )
    tune_seconds: float = option(
        "The time limit of `tune`. A trial that has begun is finished.",
        default=120,
        accepts=above_zero(),
        metavar="SECONDS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exact and self.is_lossy:
            raise InputError(f"--exact forbids what {self.lossy_option} gives up. Drop one.")
        limits = map((self.within or {}).get, ("min_overlap", "min_agreement"))
        if self.top_k and all(each is None for each in limits):
            raise InputError(
                f"{self.lossy_option} misses some of the best items, so say what share it must "
                'find: --min-overlap 0.95, or in Python within={"min_overlap": 0.95}.'
            )

    @property
    def is_lossy(self) -> bool:
        return bool(self.lossy_option)

    @property
    def lossy_option(self) -> str:
        """The first that is given of those that change the answers, as a message names it."""
        names = ("top_k", "tables", "products")
        return next((str(self.OPTIONS[name]) for name in names if getattr(self, name)), "")


class RewriteOptions(RewriteChoices):
    """`declared` are the checkpoint keys of the tensors that the user's own code cached.

    `request_shapes` has the shape of each input tensor in the requests to price, smallest first.
    `request_rows` numbers its rows in each of the user's requests, with one number for equal rows.
    """

    declared: tuple[str, ...] = ()
    request_shapes: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    request_rows: tuple[Mapping[str, tuple[int, ...]], ...] = ()
