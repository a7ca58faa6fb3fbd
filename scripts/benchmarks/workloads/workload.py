"""What the latency benchmark needs to know about a model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    """SavedModels with the same `serving_default`: as its author and as an expert would export it.

    `request(n)` gives the inputs for n rows, and `rows` is the size of a typical request. No
    workload may get slower at 1 row or at `batch` rows.
    """

    plain: Path
    expert: Path | None
    request: Callable[[int], dict[str, np.ndarray]]
    rows: int = 1
    batch: int = 256
    frozen: Path | None = None
