"""Answers requests in a child process with stock TensorFlow alone, so that a crash is a finding."""

import contextlib
import itertools
import multiprocessing
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

_SECONDS_PER_MODEL = 120
_DEVICE = "/job:localhost/replica:0/task:0/device:{}:0"


class Refusal(NamedTuple):
    code: str
    message: str


GRAPPLER = ("everywhere", "in calls", "nowhere")  # Where it runs. A server has the first.
CRASH = Refusal("crash", "the process ended")
Answer = dict[str, np.ndarray] | Refusal


def is_crash(answer: Answer) -> bool:
    return isinstance(answer, Refusal) and answer == CRASH


class Runner:
    def __init__(self, onednn: bool) -> None:
        self.onednn, context = onednn, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS=str(int(onednn))), theirs:
            self._process = context.Process(target=_keep_serving, args=(theirs,))
            self._process.start()

    def close(self) -> None:
        self._pipe.close()
        self._process.join()

    def answers(
        self, folder: Path, requests: list[dict], grappler: str = GRAPPLER[0]
    ) -> list[Answer]:
        """Memory that a request corrupts may end the process later. The last request gets that."""
        found: list[Answer] = []
        while len(found) < len(requests):
            found += self._run(_answers, str(folder), requests[len(found) :], grappler)
        return found[: len(requests) - 1] + found[-1:]

    def cpu_ops_on_a_gpu(self, folder: Path) -> set[str]:
        return set(self._run(_cpu_ops_on_a_gpu, str(folder)))

    def _run(self, job, *arguments) -> Iterator:
        self._pipe.send((job, arguments))
        while (reply := self._pipe.recv()) is not None:
            if isinstance(reply, Exception):
                raise reply
            yield reply
            if is_crash(reply):
                return


def _keep_serving(pipe) -> None:
    """Imports TensorFlow once, and forks a new worker after each crash."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import tensorflow  # noqa: F401

    while True:
        if not os.fork():
            _serve(pipe)
            os._exit(0)
        if not os.wait()[1]:
            return
        pipe.send(CRASH)


def _serve(pipe) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, arguments = pipe.recv()
            signal.alarm(_SECONDS_PER_MODEL)  # A model that hangs counts as a crash.
            try:
                for reply in job(*arguments):
                    pipe.send(reply)
                pipe.send(None)
            except Exception as error:
                pipe.send(RuntimeError(f"{arguments[0]}: {error!r}"))
            signal.alarm(0)


def _meta_graph(folder: str):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes()).meta_graphs[0]


def _answers(folder: str, requests: list[dict], grappler: str) -> Iterator[Answer]:
    """As TF Serving runs a model: no soft placement, and no check of shapes."""
    import tensorflow as tf

    meta_graph, config = _meta_graph(folder), tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = grappler != "everywhere"
    bodies = [each.node_def for each in meta_graph.graph_def.library.function]
    for node in (
        itertools.chain(meta_graph.graph_def.node, *bodies) if grappler == "nowhere" else ()
    ):
        if "config_proto" in node.attr:  # A call optimises its function by a config of its own.
            node.attr["config_proto"].s = config.SerializeToString()
    signature, saver = meta_graph.signature_def["serving_default"], meta_graph.saver_def
    with tf.Graph().as_default() as graph, tf.compat.v1.Session(config=config) as session:
        tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
        session._extend_graph()
        if saver.restore_op_name:
            prefix = {saver.filename_tensor_name: f"{folder}/variables/variables"}
            session.run(saver.restore_op_name, prefix)

        def port(info):
            return graph.get_tensor_by_name(info.name)._as_tf_output()

        fetches = {key: port(info) for key, info in signature.outputs.items()}
        for request in requests:
            feeds = {port(signature.inputs[key]): np.asarray(x) for key, x in request.items()}
            try:
                found = session._call_tf_sessionrun(None, feeds, [*fetches.values()], [], None)
                yield dict(zip(fetches, map(np.asarray, found), strict=True))
            except tf.errors.OpError as error:
                yield Refusal(type(error).__name__, error.message)


def _cpu_ops_on_a_gpu(folder: str) -> Iterator[str]:
    """The oneDNN ops that Grappler makes of the graph as placed on a GPU. It needs no real one."""
    import tensorflow as tf
    from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
    from tensorflow.python.grappler import cluster, tf_optimizer

    meta_graph = _meta_graph(folder)
    for node in meta_graph.graph_def.node:
        node.device = _DEVICE.format("GPU")
    outputs = meta_graph.signature_def["serving_default"].outputs.values()
    meta_graph.collection_def["train_op"].node_list.value[:] = [each.name for each in outputs]
    properties = {"environment": {"architecture": "8"}}
    devices = [
        NamedDevice(name=_DEVICE.format(kind), properties={"type": kind, **properties})
        for kind in ("CPU", "GPU")
    ]
    optimised = tf_optimizer.OptimizeGraph(
        tf.compat.v1.ConfigProto(), meta_graph, cluster=cluster.Cluster(devices=devices)
    )
    yield from (n.op for n in optimised.node if n.op.startswith("_Mkl") and "GPU" in n.device)
