"""Runs a SavedModel in a session, the way TF Serving's loader does."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from finalizer.runtime.meta_graph import all_nodes, assets_of, init_op_of, signatures_of
from finalizer.runtime.private import run_unchecked

Array = NDArray[Any]
Arrays = dict[str, Array]


def variables_prefix(folder: str) -> str:
    return os.path.join(folder, "variables", "variables")


def asset_paths(folder: str, meta_graph: Any) -> dict[str, str]:
    """The path that a loader feeds to each asset's tensor."""
    assets = assets_of(meta_graph)
    return {tensor: os.path.join(folder, "assets", name) for tensor, name in assets.items()}


def _calls_configured(graph_def: Any, config: Any) -> Any:
    """A call has Grappler optimise its function, unless a config of its own says not to."""
    if config.graph_options.rewrite_options.disable_meta_optimizer and graph_def.library.function:
        graph_def = copy.deepcopy(graph_def)
        for node in (each for each in all_nodes(graph_def) if "config_proto" in each.attr):
            node.attr["config_proto"].s = config.SerializeToString()
    return graph_def


class SessionModel(contextlib.AbstractContextManager["SessionModel"]):
    """A loaded model. Safe to run from several threads. Failures are `tf.errors.OpError`."""

    def __init__(self, folder: str, meta_graph: Any, config: Any = None) -> None:
        self.meta_graph = meta_graph
        self.signatures = signatures_of(meta_graph)
        self._graph = tf.Graph()
        if config is None:
            # As in TF Serving on a CPU. Python's default would turn soft placement on.
            config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        with self._graph.as_default():
            tf.graph_util.import_graph_def(_calls_configured(meta_graph.graph_def, config), name="")
        self._session = tf.compat.v1.Session(graph=self._graph, config=config)
        try:
            self._initialize(folder)
        except BaseException:
            self.close()
            raise

    def _initialize(self, folder: str) -> None:
        assets = asset_paths(folder, self.meta_graph)
        saver, prefix = self.meta_graph.saver_def, variables_prefix(folder)
        if saver.restore_op_name and tf.io.gfile.exists(f"{prefix}.index"):
            self._session.run(saver.restore_op_name, {**assets, saver.filename_tensor_name: prefix})
        if init_op := init_op_of(self.meta_graph):
            self._session.run(init_op, assets)

    def run(
        self,
        signature: str,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        *,
        timeout: float | None = None,
    ) -> Arrays:
        """Feeds `inputs` as they are: like a server, it casts nothing and checks no shape.

        Strings are object arrays of bytes. An omitted input takes the signature's default.
        """
        options = None
        if timeout is not None:
            options = tf.compat.v1.RunOptions(timeout_in_ms=max(1, int(timeout * 1000)))
        return self._run(signature, inputs, outputs, options)

    def execute(self, signature: str, inputs: Mapping[str, Array], nodes: Iterable[str]) -> None:
        """Runs these nodes on a signature's inputs, for their effects."""
        self._run(signature, inputs, [], None, targets=nodes)

    def profile(self, signature: str, inputs: Mapping[str, Array]) -> list[tuple[str, str, float]]:
        """The name and op of each node that one request executes, and the seconds that it took."""
        options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE)
        metadata = tf.compat.v1.RunMetadata()
        self._run(signature, inputs, None, options, metadata)
        return [
            (
                node.node_name,
                node.timeline_label.partition(" = ")[2].partition("(")[0],
                (node.op_end_rel_nanos - node.op_start_rel_nanos) / 1e9,
            )
            for device in metadata.step_stats.dev_stats
            for node in device.node_stats
        ]

    def _run(
        self,
        signature: str,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        options: Any,
        metadata: Any = None,
        targets: Iterable[str] = (),
    ) -> Arrays:
        ports, tensor = self.signatures[signature], self._graph.get_tensor_by_name
        defaults = {
            key: tf.make_ndarray(value)
            for key, value in ports.definition.defaults.items()
            if key not in inputs
        }
        feeds = {
            tensor(ports.inputs[key].tensor): np.asarray(value)
            for key, value in {**defaults, **inputs}.items()
        }
        keys = list(ports.outputs if outputs is None else outputs)
        fetches = [tensor(ports.outputs[key].tensor) for key in keys]
        nodes = [self._graph.get_operation_by_name(name) for name in targets]
        values = run_unchecked(self._session, feeds, fetches, options, metadata, nodes)
        return {key: as_array(value) for key, value in zip(keys, values, strict=True)}

    def close(self) -> None:
        self._session.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def as_array(value: Any) -> Array:
    """An array for a value from TensorFlow. NumPy's own bytes type would drop trailing NULs."""
    return np.array(value, dtype=object) if isinstance(value, bytes) else np.asarray(value)


def without_grappler() -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def plain_config() -> tf.compat.v1.ConfigProto:
    """For graphs that run once on the CPU: optimising them would cost more than it saves."""
    config = without_grappler()
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def server_environment(onednn: bool | None) -> dict[str, str]:
    """The variables that keep a server on the CPU, with oneDNN on, off or left to its default."""
    setting = {} if onednn is None else {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
    return {"CUDA_VISIBLE_DEVICES": "-1", **setting}


def error_text(error: Exception) -> str:
    """The cause in a TensorFlow error, without the stack traces that it carries."""
    text = str(getattr(error, "message", error)).partition("Original stack trace")[0]
    lines = [line.strip() for line in text.splitlines() if not line.startswith((" ", "\t"))]
    noise = ("Graph execution error", "Detected at node", "Node: ")
    return " ".join(line for line in lines if line and not line.startswith(noise)) or text.strip()
