"""Builds each variant of a workload on disk, once, so that other processes can time them."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import finalizer

from .workloads.workload import Workload

_CONVERSION_SECONDS = 300


@dataclass(frozen=True)
class Variants:
    """`requests` are by their number of rows, the typical one first."""

    folders: dict[str, Path]
    onnx: Path | None
    requests: dict[int, dict[str, np.ndarray]]

    @property
    def request(self) -> dict[str, np.ndarray]:
        return next(iter(self.requests.values()))

    @classmethod
    def load(cls, folder: Path) -> "Variants":
        return pickle.loads((folder / "variants.pickle").read_bytes())


def build_variants(build: Callable[[Path], Workload], folder: Path) -> Variants:
    """Keeps what an earlier run left in `folder`."""
    if not (record := folder / "variants.pickle").exists():
        folder.mkdir(parents=True)
        workload = build(folder)
        given = {"plain": workload.plain, "frozen": workload.frozen, "expert": workload.expert}
        folders = {name: path for name, path in given.items() if path}
        requests = {rows: workload.request(rows) for rows in (workload.rows, 1, workload.batch)}
        onnx = converted(workload.plain, folder / "model.onnx")
        variants = Variants(folders | {"finalized": folder / "finalized"}, onnx, requests)
        record.write_bytes(pickle.dumps(variants))
    variants = Variants.load(folder)
    if not variants.folders["finalized"].exists():
        report = finalizer.finalize(
            variants.folders["plain"], folder / "finalized", server="embedded"
        )
        if left_out := [note for note in report.notes if note.startswith("The check failed")]:
            raise RuntimeError(left_out[0])
    return variants


def converted(model: Path, destination: Path) -> Path | None:
    command = ["-m", "tf2onnx.convert", "--saved-model", model, "--output", destination]
    try:
        subprocess.run(
            [sys.executable, *command, "--opset", "18"],
            capture_output=True,
            check=True,
            timeout=_CONVERSION_SECONDS,
        )
    except subprocess.SubprocessError:
        return None
    return destination
