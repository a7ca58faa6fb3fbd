"""The values of small integer tensors that are computed from constants and shapes."""

from finalizer.graph.ops.known import integers_in, slice_indices

__all__ = ["integers_in", "slice_indices"]
