"""The CPUs and memory that this process may use, within the limits of its container or Slurm job."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpus() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for quota in _read("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        allowed, period = " ".join(quota).split()
        if allowed.isdigit():
            limits.append(math.ceil(int(allowed) / int(period)))
    return min(filter(None, [*limits, _slurm("CPUS_ON_NODE")]))


def free_memory(processes: int = 1) -> int:
    """The bytes that this process could hold: what it has, and its share of what is free among so many like it."""
    usage = psutil.Process().memory_info()
    held, free = usage.rss - getattr(usage, "shared", 0), [psutil.virtual_memory().available]
    v1 = ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"]
    for limit, used, stat in _read("memory", ["memory.max", "memory.current", "memory.stat"], v1):
        if limit.isdigit():
            # Cached files count as used, but are dropped on demand. In v1, the totals with subgroups come last.
            cached = dict(re.findall(r"^(?:total_)?((?:in)?active_file) (\d+)", stat, re.MULTILINE))
            free.append(int(limit) - int(used) + sum(map(int, cached.values())))
    # A site may enforce Slurm's limit without cgroups.
    if mib := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        free.append(mib * 2**20 - held * processes)
    return held + min(free) // processes


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0)


def _read(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[str]]:
    """Yields these files' contents in this process's cgroup and in each above it, since all their limits apply."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (_CGROUPS / controller, v1) if controllers else (_CGROUPS, v2)
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            with suppress(OSError):  # a container sees its own group as the root
                yield [(root / group / name).read_text().strip() for name in names]
