"""How many CPUs this process has, which in a container or under `taskset` is not the host's."""

from __future__ import annotations

import math
import os
from pathlib import Path


def schedulable_cpus() -> int:
    """As TensorFlow and TF Serving count them for their defaults: by affinity, with no quota."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus(root: Path = Path("/")) -> int:
    """Those that it can keep busy: no more than the quota of its control group, or one above it."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
            words = " ".join(_read(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdecimal():
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min([schedulable_cpus(), *quotas])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
