"""Every pass, in the order that they run."""

from __future__ import annotations

from finalizer.base.errors import FinalizerError
from finalizer.rewrite.decisions import Numerics
from finalizer.rewrite.passes.canonical import (
    grouped_convolutions,
    idle_ops,
    reshapes,
    single_kernel,
    tensordot,
)
from finalizer.rewrite.passes.columns import (
    embeddings,
    indicators,
    joined_features,
    joined_lookups,
    partitions,
    shared_ids,
)
from finalizer.rewrite.passes.fold import (
    early_strides,
    id_tables,
    input_scales,
    low_rank,
    matrix_chains,
    scale_shift,
)
from finalizer.rewrite.passes.hoist import frames, functions, modules
from finalizer.rewrite.passes.lower import (
    activations,
    barriers,
    bfloat16_matmuls,
    empty_images,
    flat_matmuls,
    head_transposes,
    keep_nan,
    kernel_layout,
    layer_norms,
    padding,
    quantised_tables,
    residuals,
    single_pixels,
)
from finalizer.rewrite.passes.rates import (
    once_per_request,
    one_hot,
    only_read,
    open_repeats,
    shared_parts,
    siblings,
)
from finalizer.rewrite.report import Declined
from finalizer.rewrite.workspace import Workspace

PASSES = [
    functions.PASS,
    frames.PASS,
    modules.PASS,
    keep_nan.MARK,
    barriers.MARK,
    grouped_convolutions.PASS,  # Early, since its calls hide shapes from other rules.
    single_kernel.PASS,
    idle_ops.PASS,
    tensordot.PASS,
    partitions.PASS,
    embeddings.PASS,
    indicators.PASS,
    shared_ids.PASS,
    low_rank.PASS,
    matrix_chains.PASS,
    only_read.PASS,
    open_repeats.PASS,
    once_per_request.PASS,
    id_tables.PASS,
    scale_shift.PASS,  # While a product is whole, and again once it is flat.
    siblings.PASS,
    shared_parts.FIXED,
    shared_parts.REPEATED,
    one_hot.PASS,
    shared_parts.LOOKED_UP,
    joined_lookups.CONCATENATED,
    joined_lookups.SUMMED,
    joined_features.IDS,
    joined_features.NUMBERS,
    layer_norms.PASS,
    flat_matmuls.PASS,
    kernel_layout.PASS,
    single_pixels.PASS,
    scale_shift.PASS,
    input_scales.PASS,
    reshapes.PASS,
    activations.PASS,
    reshapes.PASS,
    early_strides.PASS,
    residuals.PASS,
    padding.PASS,
    kernel_layout.BATCHED,
    head_transposes.PASS,
    barriers.SUMS,
    barriers.RESHAPES,
    barriers.SWISH,
    keep_nan.PASS,
    empty_images.PASS,
    quantised_tables.PASS,
    bfloat16_matmuls.PASS,
]


class PassError(Exception):
    """A bug in a pass, which may have left the graph half edited. The message is the rule."""


def run_passes(workspace: Workspace) -> None:
    broken = workspace.decisions.broken
    workspace.declined += (Declined(rule, "the whole model", why) for rule, why in broken.items())
    workspace.declined += (
        Declined("rules that change rounding", name, "the check cannot run this signature")
        for name in sorted(workspace.decisions.unchecked)
    )
    for each in PASSES:
        is_allowed = each.numerics is Numerics.EXACT or not workspace.options.exact
        try:
            if is_allowed and each.name not in broken:
                each.apply(workspace)
        except (FinalizerError, MemoryError):
            raise
        except Exception as error:
            raise PassError(each.name) from error
