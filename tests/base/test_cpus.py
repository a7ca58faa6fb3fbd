import os

import pytest

from finalizer.base import cpus


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has an affinity")
def test_only_the_cpus_of_the_affinity_count():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert (cpus.schedulable_cpus(), cpus.usable_cpus()) == (1, 1)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "50000 100000"}, 1),
        (
            "2:cpu,cpuacct:/box",
            {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64),
    ],
)
def test_a_quota_lowers_the_count(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(cpus, "schedulable_cpus", lambda: 64)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.usable_cpus(tmp_path) == expected
