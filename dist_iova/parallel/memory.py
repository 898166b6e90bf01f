"""How much memory a worker has, and how much it has used."""

import re
import socket
from pathlib import Path

import psutil
import torch

from dist_iova.parallel.group import Group

GIB = 2**30
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def capacity(device: torch.device, workers_here: int) -> int:
    """A worker's GPU memory, or its part of the machine's or the container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]) // workers_here


def least_capacity(group: Group) -> int:
    host = socket.gethostname()
    return min(group.all_gather_object(capacity(group.device, group.all_gather_object(host).count(host))))


def peak(device: torch.device) -> int:
    """Of the GPU's tensors, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss
