"""Pictures and sounds: how large a model needs them, and files that its decoders read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from finalizer.graph.dataflow import Dataflow
from finalizer.graph.ir import Node
from finalizer.graph.ops import CONVOLUTIONS
from finalizer.runtime.session import Array
from finalizer.storage.checkpoints import new_session

_POOLS = ("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
_MIN_SIDE, MAX_SIDE = 64, 512
_SAMPLE_RATE = 16000


def smallest_side(flow: Dataflow) -> int:
    """The input size at which every window of every convolution and pool fits inside its input.

    Below it, a feature map is empty, or the edges of a kernel meet nothing but padding.
    It is a multiple of the strides, as networks that upsample again require.
    """
    # For each node: the input pixels between two of its own, and those that windows have cut off.
    geometry: dict[str, tuple[int, int]] = {}
    side = multiple = 1
    for node in flow.graph.order():
        stride, lost = max((geometry.get(t.node, (1, 0)) for t in node.inputs), default=(1, 0))
        if node.op in CONVOLUTIONS or node.op in _POOLS:
            window = _window(flow, node)
            side = max(side, lost + window * stride)
            lost += (window - 1) * stride if node.attr("padding") == "VALID" else 0
            stride *= max(node.attr("strides"))
            multiple = max(multiple, stride)
        geometry[node.name] = stride, lost
    return -(-side // multiple) * multiple


def _window(flow: Dataflow, node: Node) -> int:
    if node.op in _POOLS:
        return max(node.attr("ksize"))
    kernel = max(flow.shape(flow.value(str(node.inputs[1])))[:-2], default=1)
    return (max(kernel, 1) - 1) * max(node.attr("dilations")) + 1


def texture(random: np.random.Generator, shape: Sequence[int]) -> Array:
    """Normal values for [batch, height, width, channels], in patches of several sizes.

    Pooling averages white noise away, so every such image would get the same answer.
    """
    count, height, width, channels = shape
    total = random.normal(size=shape)
    for cells in (1, 4, 16):
        coarse = random.normal(size=(count, cells, cells, channels))
        total += coarse[:, np.arange(height) * cells // height][
            :, :, np.arange(width) * cells // width
        ]
    return total / 2


def encoded(
    decoders: Sequence[Node], count: int, side: int, random: np.random.Generator
) -> list[bytes]:
    """Files for these decoders. JPEG and PNG take turns where both would do."""
    ops = {node.op for node in decoders}
    # In a graph of its own, since a caller may be building one.
    with new_session() as session:
        if "DecodeWav" in ops:
            samples = max(_SAMPLE_RATE, *(node.attr("desired_samples") or 0 for node in decoders))
            contents = _sounds(random, count, samples)
            fed = tf.compat.v1.placeholder(tf.float32)
            files = [tf.audio.encode_wav(fed, _SAMPLE_RATE)]
        else:
            side = min(max(side, _MIN_SIDE), MAX_SIDE)
            contents = np.clip(128 + 64 * texture(random, (count, side, side, 3)), 0, 255)
            fed = tf.compat.v1.placeholder(tf.uint8)
            files = [tf.io.encode_jpeg(fed), tf.raw_ops.EncodePng(image=fed)]
            if ops & {"DecodeAndCropJpeg", "ExtractJpegShape"} or ops == {"DecodeJpeg"}:
                files = files[:1]
            elif ops == {"DecodePng"}:
                files = files[1:]
        return [session.run(files[i % len(files)], {fed: each}) for i, each in enumerate(contents)]


def _sounds(random: np.random.Generator, count: int, samples: int) -> Array:
    """A tone over some noise, on one channel."""
    seconds = np.arange(samples)[:, None] / _SAMPLE_RATE
    tones = np.sin(2 * np.pi * random.uniform(100, 4000, (count, 1, 1)) * seconds)
    return 0.5 * tones + random.uniform(-0.3, 0.3, tones.shape)
