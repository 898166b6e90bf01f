"""The limits of containers and of Slurm, read from a made-up cgroup tree."""

import os
from types import SimpleNamespace

import psutil
import pytest

from dist_iova.parallel import resources

GIB = 2**30
V2 = {
    "job/cpu.max": "250000 100000",
    "job/memory.max": 8 * GIB,
    "job/memory.current": 7 * GIB,
    "job/memory.stat": f"anon 1\nfile 9\ninactive_file {2 * GIB}\nactive_file {GIB}\n",
    "job/step/cpu.max": "max 100000",
    "job/step/memory.max": "max",
    "job/step/memory.current": GIB,
    "job/step/memory.stat": "",
}
V1_IN_A_CONTAINER = {
    "cpu/cpu.cfs_quota_us": 300000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 8 * GIB,
    "memory/memory.usage_in_bytes": 7 * GIB,
    "memory/memory.stat": f"inactive_file 5\nactive_file 5\ntotal_inactive_file {3 * GIB}\ntotal_active_file 0\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "slurm", "cpus", "free_gib"),
    [
        ("0::/", {}, {}, 64, 100),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, {"MEM_PER_NODE": 0}, 64, 100),
        ("0::/job/step", V2, {}, 3, 4),
        ("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/", V1_IN_A_CONTAINER, {}, 3, 4),
        ("0::/", {}, {"CPUS_ON_NODE": 4, "MEM_PER_NODE": 10240}, 4, 8),
        ("0::/", {}, {"CPUS_ON_NODE": 4, "MEM_PER_CPU": 2048}, 4, 6),
    ],
)
def test_the_tightest_limit_holds(membership, files, slurm, cpus, free_gib, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB, available=100 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=3 * GIB, shared=2 * GIB))
    for name in "CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU":
        monkeypatch.setenv(f"SLURM_{name}", str(slurm.get(name, "")))
    assert resources.cpus() == cpus
    assert resources.free_memory(2) == GIB + free_gib * GIB // 2
