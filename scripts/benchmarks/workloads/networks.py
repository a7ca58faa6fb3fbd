"""The public networks as workloads. They have no expert's version."""

import functools
from pathlib import Path

import numpy as np

from finalizer.runtime.meta_graph import signatures_of
from finalizer.storage.saved_model import open_saved_model

from .public_models import public_model
from .workload import Workload

_TOKENS = 64
_NAMES = (
    *("minilm", "distilbert-sst2", "distilgpt2"),
    *("resnet50", "efficientnet-b0", "mobilenet-v3", "convnext-tiny"),
)


def _network(name: str, _: Path) -> Workload:
    folder = public_model(name)
    ports = signatures_of(open_saved_model(folder).meta_graph)["serving_default"].inputs

    def request(rows: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng(rows)
        if "input_ids" not in ports:
            ((key, port),) = ports.items()
            return {key: random.uniform(0, 255, (rows, *port.shape[1:])).astype("float32")}
        ids = random.integers(1000, 30_000, (rows, _TOKENS), "int32")
        tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return {key: tokens.get(key, np.zeros_like(ids)) for key in ports}

    return Workload(folder, None, request, batch=4)


WORKLOADS = {name: functools.partial(_network, name) for name in _NAMES}
